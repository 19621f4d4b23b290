"""What each layer of a model keeps of earlier tokens."""

import math
from dataclasses import dataclass, replace

from foredraft.errors import ForedraftError

KV_GROUP = 32
"""In the 8-bit KV cache, so many dimensions of a key or value share a scale."""


@dataclass(frozen=True)
class LayerCache:
    """The keys and values that an attention layer keeps for each token."""

    kv_heads: int
    head_dim: int
    window: int | None = None
    """How many of the latest tokens the layer sees, counting the row's own, if not all."""


@dataclass(frozen=True)
class RecurrentCache:
    """A recurrent layer keeps a record of each recent token's inputs, from which it can replay the token."""

    width: int
    """The floats in a record."""
    window: int
    """The number of records that its convolution reads."""
    state: tuple[int, int, int] | None = None
    """The heads, key dimensions and value dimensions of its recurrent state, if it has one."""


CacheSpec = tuple[LayerCache | RecurrentCache | None, ...]
"""A layer that reads the cache of another has None."""


def is_transient(layer: LayerCache | RecurrentCache | None) -> bool:
    """Whether the layer reads only recent slots. Those lie in transient pages, which are numbered apart."""
    return bool(layer and layer.window)


def reach(spec: CacheSpec) -> int:
    """The most slots that any transient layer reads for one token, or 0 if there is no such layer."""
    return max((layer.window or 0 for layer in spec if layer), default=0)


def state_shapes(spec: CacheSpec) -> list[tuple[int, int, int]]:
    return [layer.state for layer in spec if isinstance(layer, RecurrentCache) and layer.state]


def dense_state_bytes(spec: CacheSpec) -> int:
    """The size of one recurrent state over all layers, in fp32 with no padding."""
    return 4 * sum(map(math.prod, state_shapes(spec)))


def check_head_dim(spec: CacheSpec, most: int) -> None:
    """Refuse a model whose attention heads are wider than a back end's kernels take."""
    if any(isinstance(layer, LayerCache) and layer.head_dim > most for layer in spec):
        raise ForedraftError(f"The kernels take a head_dim of at most {most}; use device='reference'.")


def without_windows(spec: CacheSpec) -> CacheSpec:
    """The cache of a drafter that applies its windows itself, by choosing what its rows see."""
    return tuple(replace(layer, window=None) if isinstance(layer, LayerCache) else layer for layer in spec)
