"""A model's KV cache on the device."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch

from foredraft.ops.cache_spec import KV_GROUP, CacheSpec, LayerCache, RecurrentCache, is_transient, state_shapes
from foredraft.ops.cuda.kernels.move import move_slots
from foredraft.ops.rows import PAGE_SIZE
from foredraft.params import KVCacheDType


class Entries(NamedTuple):
    """What one layer keeps in its slots."""

    values: torch.Tensor
    """Keys and values [slots, 2, KV heads, head_dim], or a recurrent layer's records [slots, width]."""
    scales: torch.Tensor | None = None
    """[slots, 2, KV heads, groups], for keys and values in 8 bits."""


class CudaStore:
    """Layers of the same shape share their arrays, so that a few launches move a slot in all of them.

    It starts as zeros, because the passes that time a model read slots that were never written, and with NaN there
    every row would choose the same experts.
    """

    def __init__(
        self, spec: CacheSpec, pages: int, transient_pages: int, states: int, dtype: KVCacheDType, device: str
    ) -> None:
        self.spec = spec
        self.entries: dict[int, Entries] = {}
        self.states = {
            index: torch.zeros(states, heads, value_dim, key_dim, device=device)
            for index, layer in enumerate(spec)
            for heads, key_dim, value_dim in state_shapes((layer,))
        }
        self._stacks: dict[bool, list[torch.Tensor]] = {False: [], True: []}  # by whether they are transient
        alike = defaultdict(list)
        for index, layer in enumerate(spec):
            if layer:
                alike[layer].append(index)
        for layer, indices in alike.items():
            size = len(indices), (transient_pages if is_transient(layer) else pages) * PAGE_SIZE
            stacks = [torch.zeros(*size, *shape, dtype=kind, device=device) for shape, kind in _slot(layer, dtype)]
            self._stacks[is_transient(layer)] += stacks
            self.entries |= {index: Entries(*(stack[place] for stack in stacks)) for place, index in enumerate(indices)}

    def move(self, sources: torch.Tensor, destinations: torch.Tensor, *, transient: bool) -> None:
        for stack in self._stacks[transient]:
            move_slots(stack, sources.contiguous(), destinations.contiguous())


def page_bytes(spec: CacheSpec, dtype: KVCacheDType) -> int:
    arrays = (array for layer in spec if layer for array in _slot(layer, dtype))
    return PAGE_SIZE * sum(math.prod(shape) * kind.itemsize for shape, kind in arrays)


def _slot(layer: LayerCache | RecurrentCache, dtype: KVCacheDType) -> Sequence[tuple[tuple[int, ...], torch.dtype]]:
    """The shape and the type of what one slot holds in each of a layer's arrays."""
    if isinstance(layer, RecurrentCache):
        return [((layer.width,), torch.float32)]
    heads = 2, layer.kv_heads
    if dtype == "fp16":
        return [((*heads, layer.head_dim), torch.float16)]
    return [((*heads, layer.head_dim), torch.int8), ((*heads, -(-layer.head_dim // KV_GROUP)), torch.float16)]
