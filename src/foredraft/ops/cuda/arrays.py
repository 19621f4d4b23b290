"""`Arrays` in PyTorch. A Python number becomes a kernel's argument, and never a tensor that would have to be copied."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from foredraft.ops.arrays import Array, Arrays
from foredraft.ops.cuda.packing import on_device, pack, unpack_on_host
from foredraft.ops.cuda.stream import Streams


class CudaArrays(Arrays):
    on_host = False

    def __init__(self, streams: Streams) -> None:
        self._streams = streams
        self._device = streams.device

    def upload(self, values: NDArray[Any]) -> Array:
        with self._streams.current.use() as stream:
            return on_device(np.asarray(values), stream)

    def read(self, values: Array) -> NDArray[Any]:
        with self._streams.current.use() as stream:
            [packed] = pack([values], stream)
            download = stream.download(packed.buffer)
        result: NDArray[Any] = unpack_on_host(packed.form, download.wait())
        return result

    def full(self, shape: tuple[int, ...], value: float) -> Array:
        dtype = torch.float32 if isinstance(value, float) else torch.bool if isinstance(value, bool) else torch.int64
        return torch.full(shape, value, dtype=dtype, device=self._device)

    def arange(self, count: int) -> Array:
        return torch.arange(count, device=self._device)

    def where(self, condition: Array, chosen: Array | float, other: Array | float) -> Array:
        return torch.where(condition, chosen, other)

    def minimum(self, values: Array, most: Array | float) -> Array:
        return values.clamp(max=most)

    def maximum(self, values: Array, least: Array | float) -> Array:
        return values.clamp(min=least)

    def max(self, values: Array, axis: int) -> Array:
        return values.amax(axis)

    def concat(self, parts: Sequence[Array], axis: int = 0) -> Array:
        return torch.cat(list(parts), axis)

    def argsort(self, values: Array) -> Array:
        return values.argsort(dim=-1, stable=True)

    def largest(self, values: Array, count: int) -> Array:
        return values.topk(count, sorted=False).indices

    def searchsorted(self, rising: Array, values: Array) -> Array:
        return torch.searchsorted(rising.contiguous(), values.contiguous(), right=True)

    def floats(self, values: Array) -> Array:
        return values.float()

    def exp(self, values: Array) -> Array:
        return values.exp()

    def log(self, values: Array) -> Array:
        return values.log()

    def tanh(self, values: Array) -> Array:
        return values.tanh()
