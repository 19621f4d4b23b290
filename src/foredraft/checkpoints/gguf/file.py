"""The metadata of a GGUF file, and where its tensors lie. Nothing stays mapped once they are known."""

import re
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGUFEndian, GGUFReader, GGUFValueType, ReaderField

from foredraft.checkpoints.files import gguf_parts
from foredraft.checkpoints.safetensors import Entry, damaged, read_start
from foredraft.errors import ForedraftError

_LENGTH = struct.Struct("<Q")
_ARRAY = struct.Struct("<IQ")


@dataclass(frozen=True)
class GgufFile:
    paths: list[Path]
    """Several, if the model is split."""
    metadata: dict[str, Any]
    tensors: dict[str, Entry]
    """Under llama.cpp's names, with shapes in PyTorch's order."""
    offset_norms: frozenset[str] = frozenset()
    """The norms to whose weights the converter has not added the 1 that llama.cpp's adds."""


def read_gguf(path: Path) -> GgufFile:
    paths = [path.with_name(name) for name in gguf_parts(path.name)]
    if missing := [part for part in paths if not part.is_file()]:
        raise ForedraftError(f"{missing[0]} is missing; download all {len(paths)} parts of the model into one folder.")
    parts = [_read_part(part) for part in paths]
    metadata = parts[0].metadata
    if (count := metadata.get("split.count") or 1) != len(paths):
        raise ForedraftError(f"{path} is one of {count} parts; keep their names, which end like -00001-of-00002.gguf.")
    return GgufFile(paths, metadata, {name: entry for part in parts for name, entry in part.tensors.items()})


def _read_part(path: Path) -> GgufFile:
    if not read_start(path).startswith(b"GGUF"):
        raise ForedraftError(f"{path} is not in the GGUF format, whatever its name says; download it again.")
    try:
        with np.errstate(over="raise"):
            reader = _Reader(path)
        metadata = {key: _value(field) for key, field in reader.fields.items()}
    except (ValueError, LookupError, ArithmeticError, RecursionError, struct.error) as error:
        if unknown := re.search(r"(\d+)\)? is not a valid GGMLQuantizationType", str(error)):
            raise ForedraftError(
                f"{path} has tensors of type {unknown[1]}, which the gguf library does not know; use a Q8_0 or Q4_0 "
                "file of the model."
            ) from error
        raise damaged(path) from error
    tensors = {
        tensor.name: Entry(path, tensor.tensor_type.name, tuple(tensor.shape.tolist()[::-1]), tensor.data_offset)
        for tensor in reader.tensors
    }
    return GgufFile([path], metadata, tensors)


def _value(field: ReaderField) -> Any:
    """A float32 is taken for the shortest decimal that it stands for: 0.7, not 0.699999988."""
    value = field.contents()
    return float(str(np.float32(value))) if field.types == [GGUFValueType.FLOAT32] else value


class _Reader(GGUFReader):
    """Takes an array in one go. The library maps each item apart: 18 seconds and 600 MB for Qwen's vocabulary."""

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> tuple[int, list[Any], list[int], list[GGUFValueType]]:
        if self.endianess != GGUFEndian.LITTLE:
            raise ForedraftError(f"{self.data.filename} is big-endian; use the usual, little-endian file.")
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        data = self.data.data
        item_type, count = _ARRAY.unpack_from(data, orig_offs)
        types, end = [GGUFValueType.ARRAY, GGUFValueType(item_type)], orig_offs + _ARRAY.size
        if item_type == GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        if item_type != GGUFValueType.STRING:
            numbers = np.frombuffer(data, self.gguf_scalar_to_np[types[1]], count, end)
            return _ARRAY.size + numbers.nbytes, [numbers], [0], types
        strings = []
        for _ in range(count):
            start = end + _LENGTH.size
            end = start + _LENGTH.unpack_from(data, end)[0]
            strings.append(data[start:end])
        return end - orig_offs, strings, list(range(count)), types
