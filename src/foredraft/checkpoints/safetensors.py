"""Tensors from safetensors files.

The library validates each file, and the bytes are then read plainly. Its own readers either load a whole tensor or map
the file, and mapped pages would count as resident memory beside the packed copies of the weights.
"""

import json
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from ml_dtypes import float8_e4m3fn
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from foredraft.errors import ForedraftError
from foredraft.ops.dtype import DType, Tensor

CHUNK_BYTES = 4 << 20
FLOATS = {dtype.name: dtype for dtype in DType if not dtype.quantized}
SCALE_SUFFIXES = (".row_scale", ".column_scale")
_INTEGERS = {"U8": np.uint8, "F8_E8M0": np.uint8, "I8": np.int8, "I32": np.int32, "I64": np.int64}
ELEMENTS = {
    **{name: dtype.block for name, dtype in FLOATS.items()},
    **{name: np.dtype(kind) for name, kind in _INTEGERS.items()},
    "F8_E4M3": np.dtype(float8_e4m3fn),
}
"""The NumPy type in which each type of safetensors is read."""
OTHER_SENSES = re.compile(r"(^|\.)(\w*(vision|audio|projector)\w*|visual)\.")
"""Finds the tensors of a multimodal model that its language model does not use."""


@dataclass(frozen=True)
class Entry:
    """Where a tensor lies in a file."""

    path: Path
    dtype: str
    shape: tuple[int, ...]
    offset: int


class Checkpoint:
    """The tensors of one model, by name. Every tensor that it returns is a new one, which the caller owns."""

    _shape_remedy = "use the config.json that was saved with these weights"

    def __init__(self, model_name: str, weights: Sequence[Path], settings: Sequence[Path] = ()) -> None:
        self._model_name = model_name
        self.paths = [*weights, *settings]
        """Every file that the tensors depend on."""
        self._entries = {text_name(name): entry for path in weights for name, entry in read_header(path).items()}

    @property
    def model_name(self) -> str:
        return self._model_name

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def names(self) -> set[str]:
        return set(self._entries)

    @property
    def widened(self) -> list[str]:
        """The kinds of quantised weights that have no kernels. They are quantised again, to 8 bits."""
        return []

    def shape(self, name: str) -> tuple[int, ...]:
        return self._entry(name).shape

    def dtype(self, name: str) -> DType:
        """The float type in which `read` and `read_chunks` return the tensor."""
        stored = self._entry(name).dtype
        if stored not in FLOATS:
            raise ForedraftError(f"{self._model_name} stores {name} as {stored}; use weights in BF16, F16 or F32.")
        return FLOATS[stored]

    def storage(self, name: str) -> DType:
        """The type of matrix that holds the tensor best, which is a quantised one if the file's is."""
        return self.dtype(name)

    def read(self, name: str, shape: Sequence[int]) -> Tensor:
        """The whole tensor, which must have this shape."""
        self.check(name, shape)
        return self.read_rows(name, 0, shape[0])

    def read_integers(self, name: str, size: int) -> NDArray[np.int64]:
        if (entry := self._entry(name)).dtype not in ("I32", "I64") or entry.shape != (size,):
            raise ForedraftError(f"{name} of {self._model_name} is not {size} integers; save the model again.")
        return read_entry(entry, 0, size).astype(np.int64)

    def read_chunks(self, name: str, shape: Sequence[int], *, stored: bool = False) -> Iterator[tuple[int, Tensor]]:
        """The tensor as runs of whole rows, each with the index of its first row and about `CHUNK_BYTES` long."""
        chunks = self._chunks(name, shape)
        return ((first, self.read_rows(name, first, count, stored=stored)) for first, count in chunks)

    def read_rows(self, name: str, first: int, count: int, *, stored: bool = False) -> Tensor:
        """Some entries of the first axis, unchecked.

        With `stored`, quantised weights stay as they are if a matrix of the type `storage` can take them.
        """
        return self._rows(name, first, count)

    def check(self, name: str, shape: Sequence[int]) -> None:
        self.dtype(name)
        entry = self._entries[name]
        if entry.shape != tuple(shape):
            raise ForedraftError(
                f"{self._model_name} has {name} of shape {list(entry.shape)} where its config implies {list(shape)}; "
                f"{self._shape_remedy}."
            )

    def _chunks(self, name: str, shape: Sequence[int]) -> list[tuple[int, int]]:
        """The first row and the number of rows of each chunk."""
        self.check(name, shape)
        step = max(1, CHUNK_BYTES // (math.prod(shape[1:]) * self.dtype(name).block.itemsize))
        return [(first, min(step, shape[0] - first)) for first in range(0, shape[0], step)]

    def _entry(self, name: str) -> Entry:
        if name not in self:
            raise lacks(self._model_name, name)
        return self._entries[name]

    def _rows(self, name: str, first: int, count: int) -> Tensor:
        return read_entry(self._entries[name], first, count)


class PackedCheckpoint(Checkpoint):
    """A trained drafter's tensors. A matrix that is stored as 8-bit values with row and column scales reads as bf16."""

    def names(self) -> set[str]:
        return {name for name in self._entries if not name.endswith(SCALE_SUFFIXES)}

    def dtype(self, name: str) -> DType:
        return DType.BF16 if self._entry(name).dtype == "I8" else super().dtype(name)

    def _rows(self, name: str, first: int, count: int) -> Tensor:
        values = super()._rows(name, first, count)
        if values.dtype != np.int8 or values.ndim != 2:
            return values
        sizes = self._entries[name].shape
        rows, columns = (self.read(name + scale, [size]) for scale, size in zip(SCALE_SUFFIXES, sizes, strict=True))
        scaled: Tensor = values * rows[first : first + count, None] * columns
        return scaled.astype(DType.BF16.block)


def text_name(name: str) -> str:
    """The name that a tensor of a multimodal model has when its language model is saved alone."""
    return name.replace("language_model.", "", 1)


def read_start(path: Path) -> bytes:
    """The first 8 bytes of a file of weights."""
    try:
        with path.open("rb") as file:
            start = file.read(8)
    except OSError as error:
        raise _unreadable(path, error) from error
    if start == b"version ":
        raise ForedraftError(f"{path} is a Git LFS pointer, not weights; run `git lfs pull` in its folder.")
    return start


def read_header(path: Path) -> dict[str, Entry]:
    start = read_start(path)
    try:
        with safe_open(path, framework="numpy"), path.open("rb") as file:
            file.seek(len(start))
            header = json.loads(file.read(int.from_bytes(start, "little")))
            data_start = file.tell()
    except SafetensorError as error:
        raise damaged(path) from error
    except OSError as error:
        raise _unreadable(path, error) from error
    return {
        name: Entry(path, fields["dtype"], tuple(fields["shape"]), data_start + fields["data_offsets"][0])
        for name, fields in header.items()
        if name != "__metadata__"
    }


def read_bytes(entry: Entry, first: int, count: int, row_bytes: int) -> NDArray[np.uint8]:
    """Read `count` rows of a tensor from row `first` on, as [count, row_bytes]."""
    data = np.empty(count * row_bytes, np.uint8)
    try:
        with entry.path.open("rb") as file:
            file.seek(entry.offset + first * row_bytes)
            if file.readinto(data.data) != data.nbytes:
                raise damaged(entry.path)
    except OSError as error:
        raise _unreadable(entry.path, error) from error
    return data.reshape(count, row_bytes)


def read_entry(entry: Entry, first: int, count: int) -> Tensor:
    """Some entries of a tensor's first axis."""
    dtype = ELEMENTS[entry.dtype]
    data = read_bytes(entry, first, count, math.prod(entry.shape[1:]) * dtype.itemsize)
    rows: Tensor = data.view(dtype).reshape(count, *entry.shape[1:])
    return rows


def read_whole(entry: Entry) -> Tensor:
    return read_entry(replace(entry, shape=(1, *entry.shape)), 0, 1).reshape(entry.shape)


def lacks(model_name: str, tensor: str) -> ForedraftError:
    return ForedraftError(f"{model_name} lacks the tensor {tensor}; download or save the whole model again.")


def damaged(path: Path) -> ForedraftError:
    # In the hub's cache the path is a link, and deleting only the link would bring the same bytes back.
    stored = path.resolve() if path.is_symlink() else "it"
    return ForedraftError(f"{path} is truncated or damaged; delete {stored} and download it again.")


def _unreadable(path: Path, error: OSError) -> ForedraftError:
    return ForedraftError(f"Cannot read {path}: {error.strerror or error}; check the file and its permissions.")
