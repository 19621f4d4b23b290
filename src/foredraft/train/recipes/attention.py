"""Attention for all the blocks of a packed batch in one call. A block sees part of its lane, and all its own rows.

The blocks of a lane share its keys, but each has a few of its own. Its scores for those are computed first, and ride
along as further dimensions of its queries. Further keys that are unit vectors turn them back into scores, and further
values that are unit vectors give their weights:

    queries [q, q . own keys]    keys [[k, 0], [0, I]]    values [[v, 0], [0, I]]    result [attended, own weights]
"""

from typing import NamedTuple

import torch
from torch.nn import functional

from foredraft.ops.reference.ops import Pointwise

# Fused kernels need a head's width to be a multiple of 8, and a CPU's matmuls are far faster for multiples of 32 keys.
_WIDTH_MULTIPLE, _KEYS_MULTIPLE = 8, 32
_FASTER_UNFUSED = ("cpu",)  # There the fused kernel takes three times as long, and FlexAttention has no gradients.


class Heads(NamedTuple):
    queries: torch.Tensor
    """[lanes, kv heads, anchors, size, group, head_dim], times the scale of the scores."""
    keys: torch.Tensor
    values: torch.Tensor
    """[lanes, kv heads, length, head_dim], as are the keys: those of the context."""
    own_keys: torch.Tensor
    own_values: torch.Tensor
    """[lanes, kv heads, anchors, size, head_dim], as are the own keys: those of the blocks. A window may cut them."""
    seen: torch.Tensor
    """[lanes, anchors, size or 1, length]: whether a row sees a place of the context."""
    sinks: torch.Tensor | None = None
    """[kv heads, group]: a further score of each head, which rides along after the own scores and has no value."""


def attend(heads: Heads, pointwise: Pointwise) -> torch.Tensor:
    """The result has the shape of the queries."""
    queries, keys, mask = _operands(heads)
    values = _with_unit_vectors(heads.values, queries.shape[-1])
    if queries.device.type in _FASTER_UNFUSED:
        result = pointwise.fuse(_softmax)(queries @ keys.mT, mask) @ values
    else:
        result = functional.scaled_dot_product_attention(queries, keys, values, mask, scale=1)
    _, _, anchors, size, head_dim = heads.own_values.shape
    result = torch.unflatten(result, 2, (anchors, -1))
    attended, own_weights, _ = result.split([head_dim, size, result.shape[-1] - head_dim - size], -1)
    return torch.add(attended, own_weights @ heads.own_values).view(heads.queries.shape)


def attention_weights(heads: Heads) -> torch.Tensor:
    """Returns [lanes, kv heads, anchors, size, group, length + size]: for the context, and then for the block."""
    queries, keys, mask = _operands(heads)
    weights = torch.unflatten(_softmax(queries @ keys.mT, mask), 2, heads.queries.shape[2:5])
    return weights[..., : heads.keys.shape[2] + heads.own_keys.shape[3]]


def _operands(heads: Heads) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Returns queries [lanes, kv heads, rows, width], keys [lanes, kv heads, keys, width] and what their scores gain.

    The heads of a group are further rows, since the kernels that take a mask do not all take grouped queries.
    """
    _, _, _, size, group, head_dim = heads.queries.shape
    queries = heads.queries.flatten(3, 4)
    scores = queries @ heads.own_keys.mT
    if heads.sinks is not None:
        sinks = heads.sinks.to(scores.dtype).repeat(1, size)[:, None, :, None]
        scores = torch.cat([scores, sinks.expand(*scores.shape[:-1], 1)], -1)
    own = scores.shape[-1]
    queries = torch.cat([queries, functional.pad(scores, (0, -(head_dim + own) % _WIDTH_MULTIPLE))], -1).flatten(2, 3)
    keys, seen = _with_unit_vectors(heads.keys, queries.shape[-1]), functional.pad(heads.seen, (0, own), value=True)
    seen = functional.pad(seen, (0, keys.shape[2] - seen.shape[3]))
    mask = torch.where(seen, 0, -torch.inf).to(queries.dtype)[:, None, :, :, None].expand(-1, -1, -1, size, group, -1)
    return queries, keys, mask.flatten(2, 4)


def _with_unit_vectors(x: torch.Tensor, width: int) -> torch.Tensor:
    """Returns [[x, 0], [0, I]] of this width for each of the matrices x, followed by rows of padding."""
    length, added = x.shape[2], width - x.shape[3]
    units = torch.eye(added + -(length + added) % _KEYS_MULTIPLE, added, dtype=x.dtype, device=x.device)
    units = functional.pad(units, (x.shape[3], 0)).expand(*x.shape[:2], -1, -1)
    return torch.cat([functional.pad(x, (0, added)), units], 2)


def _softmax(scores: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    return (scores + mask).softmax(-1)
