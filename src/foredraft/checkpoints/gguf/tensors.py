"""Tensors from a GGUF file, under llama.cpp's names and with their rows in transformers' order."""

import math
from collections.abc import Mapping

import gguf
import numpy as np
from numpy.typing import NDArray

from foredraft.checkpoints.gguf.file import GgufFile
from foredraft.checkpoints.safetensors import FLOATS, Checkpoint, Entry, read_bytes
from foredraft.errors import ForedraftError
from foredraft.ops.dtype import DType, Tensor


class GgufCheckpoint(Checkpoint):
    _shape_remedy = "convert or download the model again"

    def __init__(self, model_name: str, file: GgufFile, interleaved: Mapping[str, int]) -> None:
        """`interleaved` gives the head_dim of each tensor whose rows the converter reordered for llama.cpp's RoPE."""
        self._model_name, self.paths, self._interleaved = model_name, file.paths, interleaved
        self._offset_norms = file.offset_norms
        self._entries = {name: _check_type(name, entry) for name, entry in file.tensors.items()}

    @property
    def widened(self) -> list[str]:
        matrices = (entry for entry in self._entries.values() if len(entry.shape) > 1)
        return sorted({entry.dtype for entry in matrices} - DType.__members__.keys())

    def dtype(self, name: str) -> DType:
        return FLOATS.get(self._entry(name).dtype, DType.F32)

    def storage(self, name: str) -> DType:
        return DType.__members__.get(self._entry(name).dtype, DType.Q8_0)

    def read_rows(self, name: str, first: int, count: int, *, stored: bool = False) -> Tensor:
        entry = self._entries[name]
        data = self._row_bytes(name, first, count)
        if entry.dtype in FLOATS:
            rows = data.view(FLOATS[entry.dtype].block).reshape(count, *entry.shape[1:])
            return rows.astype(np.float32) + 1 if name in self._offset_norms else rows
        data = data.reshape(count, *entry.shape[1:-1], -1)
        if stored and entry.dtype in DType.__members__:
            return data.view(DType[entry.dtype].block)
        return gguf.dequantize(data, gguf.GGMLQuantizationType[entry.dtype])

    def _row_bytes(self, name: str, first: int, count: int) -> NDArray[np.uint8]:
        entry = self._entries[name]
        block, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[entry.dtype]]
        width = math.prod(entry.shape[1:]) // block * block_bytes
        if (size := self._interleaved.get(name)) is None:
            return read_bytes(entry, first, count, width)
        # transformers rotates row i of a head with row i + head_dim / 2. llama.cpp's converter makes them neighbours.
        head, row = np.divmod(np.arange(first, first + count), size)
        stored = head * size + row % (size // 2) * 2 + row // (size // 2)
        low, high = int(stored.min()), int(stored.max())
        rows: NDArray[np.uint8] = read_bytes(entry, low, high + 1 - low, width)[stored - low]
        return rows


def _check_type(name: str, entry: Entry) -> Entry:
    """A drafter's `d2t` lists token ids, and `read_integers` checks it."""
    if name != "d2t" and entry.dtype not in FLOATS and not (len(entry.shape) > 1 and _can_dequantize(entry.dtype)):
        raise ForedraftError(f"The tensor {name} is in {entry.dtype}, which cannot be read; use a Q4_K_M or Q8_0 file.")
    return entry


def _can_dequantize(dtype: str) -> bool:
    kind = gguf.GGMLQuantizationType[dtype]
    try:
        gguf.dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
    except NotImplementedError:
        return False
    return True
