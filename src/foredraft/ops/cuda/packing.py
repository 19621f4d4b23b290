"""Puts all the arrays of a nest of tuples into one buffer of bytes, so that one copy moves them."""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from foredraft.ops.cuda.stream import ALIGNMENT, Stream

_NAMES = "bool", "uint8", "int8", "int16", "int32", "int64", "uint32", "uint64", "float16", "float32", "float64"
_TORCH_DTYPES: dict[object, Any] = {np.dtype(name): getattr(torch, name) for name in _NAMES}
_NUMPY_DTYPES = {getattr(torch, name): np.dtype(name) for name in _NAMES}
_GAPS = [bytes(size) for size in range(ALIGNMENT)]

Leaves = tuple[tuple[tuple[int, ...], Any], ...]
"""The shape and the type of each array."""


class Form(NamedTuple):
    """All of a nest but the values in its arrays."""

    structure: Any
    """None for an array. Otherwise the type, followed by a plain value itself or by the structure of each entry."""
    leaves: Leaves


class Packed(NamedTuple):
    form: Form
    buffer: torch.Tensor


def to_bytes(nest: object) -> tuple[Form, bytes]:
    """Pack a nest of NumPy's arrays on the host."""
    form, arrays = _flatten(nest, np.ndarray)
    return form, b"".join([array.tobytes() + _GAPS[-array.nbytes % ALIGNMENT] for array in arrays])


def on_device(nest: object, stream: Stream) -> Any:
    """The nest with tensors in place of NumPy's arrays, in one upload."""
    form, data = to_bytes(nest)
    buffer = stream.allocate(len(data))
    stream.upload(data, buffer)
    return unpack(Packed(form, buffer))


def pack(nests: Sequence[object], stream: Stream, out: torch.Tensor | None = None) -> list[Packed]:
    """Copy nests of tensors, one after another, into `out` or a new buffer. It takes one launch."""
    forms, parts = [], []
    for nest in nests:
        form, tensors = _flatten(nest, torch.Tensor)
        forms.append(form)
        for tensor in tensors:
            if tensor.numel():
                parts.append(tensor.contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8))
            if gap := -tensor.nbytes % ALIGNMENT:
                parts.append(stream.zeros[:gap])
    sizes = [_starts(form.leaves)[-1] for form in forms]
    out = stream.allocate(sum(sizes)) if out is None else out
    if parts:
        torch.cat(parts, out=out)
    return list(map(Packed, forms, out.split_with_sizes(sizes)))


def unpack(packed: Packed) -> Any:
    """The nest, whose tensors are views of the buffer."""
    (structure, leaves), buffer = packed
    tensors = (
        buffer[start : start + math.prod(shape) * dtype.itemsize].view(_TORCH_DTYPES.get(dtype) or dtype).view(shape)
        for (shape, dtype), start in zip(leaves, _starts(leaves), strict=False)
    )
    return _rebuild(structure, tensors)


def unpack_on_host(form: Form, data: NDArray[np.uint8]) -> Any:
    """The nest in NumPy's arrays, from the host's copy of a buffer that `pack` filled."""
    places = zip(form.leaves, _starts(form.leaves), strict=False)
    arrays = (np.ndarray(shape, _NUMPY_DTYPES[dtype], data, start) for (shape, dtype), start in places)
    return _rebuild(form.structure, arrays)


def _flatten(nest: object, kind: type) -> tuple[Form, list[Any]]:
    arrays: list[Any] = []
    structure = _structure((nest,), kind, arrays)[1]
    return Form(structure, tuple([(array.shape, array.dtype) for array in arrays])), arrays


def _structure(nest: tuple[object, ...], kind: type, arrays: list[Any]) -> tuple[object, ...]:
    entries: list[object] = [type(nest)]
    for entry in nest:
        if isinstance(entry, kind):
            arrays.append(entry)
            entries.append(None)
        else:
            entries.append(_structure(entry, kind, arrays) if isinstance(entry, tuple) else (type(entry), entry))
    return tuple(entries)


def _rebuild(structure: Any, arrays: Iterator[Any]) -> Any:
    if structure is None:
        return next(arrays)
    kind, *entries = structure
    if not issubclass(kind, tuple):
        return entries[0]
    return tuple.__new__(kind, [_rebuild(entry, arrays) for entry in entries])


@lru_cache(1024)
def _starts(leaves: Leaves) -> list[int]:
    """The byte at which each array begins, and then the size of the buffer."""
    starts = [0]
    for shape, dtype in leaves:
        size = math.prod(shape) * dtype.itemsize
        starts.append(starts[-1] + size + -size % ALIGNMENT)
    return starts
