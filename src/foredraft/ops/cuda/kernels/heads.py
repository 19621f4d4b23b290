"""All that lies between the projections and attention, in one kernel: the heads' norms, RoPE and the cache write."""

import torch
import triton
import triton.language as tl

from foredraft.ops.cuda.kernels.records import FIELDS, WRITTEN
from foredraft.ops.protocol import Norm

_HEADS = 16  # in a program
_LARGEST = tl.constexpr(torch.finfo(torch.float16).max)


def apply_rope_and_write_kv(
    projected: torch.Tensor,
    rope_table: torch.Tensor,
    query_norm: Norm | None,
    key_norm: Norm | None,
    cache: torch.Tensor,
    records: torch.Tensor,
) -> torch.Tensor:
    """Each row is its queries, if any, its keys and its values. Returns the queries, in fp16 as the cache is."""
    (rows, width), (kv_heads, head_dim) = projected.shape, cache.shape[2:]
    heads = width // head_dim - 2 * kv_heads
    queries = cache.new_empty((rows, max(1, heads), head_dim))
    _apply_rope_and_write_kv[rows, triton.cdiv(width // head_dim, _HEADS)](
        projected,
        rope_table,
        query_norm.weight if query_norm else None,
        key_norm.weight if key_norm else None,
        queries,
        cache,
        records,
        QUERY_EPS=query_norm.eps if query_norm else 0,
        KEY_EPS=key_norm.eps if key_norm else 0,
        HEADS=heads,
        KV_HEADS=kv_heads,
        HALF=head_dim // 2,
        WIDE=triton.next_power_of_2(head_dim // 2),
        BLOCK=_HEADS,
    )
    return queries


@triton.jit
def _apply_rope_and_write_kv(
    projected, rope_table, query_weight, key_weight, queries, cache, records,
    QUERY_EPS: tl.constexpr, KEY_EPS: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr,
    HALF: tl.constexpr, WIDE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0)
    head, dims = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[:, None], tl.arange(0, WIDE)[None, :]
    is_query, is_value = head < HEADS, head >= HEADS + KV_HEADS
    filled = (head < HEADS + 2 * KV_HEADS) & (dims < HALF)
    source = projected + (row * (HEADS + 2 * KV_HEADS) + head) * 2 * HALF + dims
    low = tl.load(source, filled, other=0).to(tl.float32)
    high = tl.load(source + HALF, filled, other=0).to(tl.float32)
    if query_weight is not None:
        low, high = _rms_norm(low, high, is_query, query_weight, dims, QUERY_EPS, HALF)
    if key_weight is not None:
        low, high = _rms_norm(low, high, ~(is_query | is_value), key_weight, dims, KEY_EPS, HALF)

    angles = rope_table + row * 2 * HALF + dims
    cos, sin = tl.load(angles, dims < HALF, other=0), tl.load(angles + HALF, dims < HALF, other=0)
    first = _saturate(tl.where(is_value, low, low * cos - high * sin))
    second = _saturate(tl.where(is_value, high, high * cos + low * sin))

    query = queries + (row * HEADS + head) * 2 * HALF + dims
    tl.store(query, first, filled & is_query)
    tl.store(query + HALF, second, filled & is_query)
    slot = tl.load(records + row * FIELDS + WRITTEN).to(tl.int64)
    entry, kept = cache + (slot * 2 * KV_HEADS + head - HEADS) * 2 * HALF + dims, filled & ~is_query & (slot >= 0)
    tl.store(entry, first, kept)
    tl.store(entry + HALF, second, kept)


@triton.jit
def _rms_norm(low, high, chosen, weight, dims, EPS: tl.constexpr, HALF: tl.constexpr):
    scale = tl.rsqrt(tl.sum(low * low + high * high, 1) / (2 * HALF) + EPS)[:, None]
    first, second = tl.load(weight + dims, dims < HALF, other=0), tl.load(weight + HALF + dims, dims < HALF, other=0)
    return tl.where(chosen, low * scale * first, low), tl.where(chosen, high * scale * second, high)


@triton.jit
def _saturate(x):
    return tl.clamp(x, -_LARGEST, _LARGEST, propagate_nan=tl.PropagateNan.ALL).to(tl.float16)
