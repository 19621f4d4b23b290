"""One kernel for the steps between the QKV projection and attention: QK norm, RoPE and the KV cache write."""

import torch
import triton
import triton.language as tl

from foredraft.ops.cuda.kernels import pdl
from foredraft.ops.cuda.kernels.records import FIELDS, SLOT
from foredraft.ops.protocol import Norm

_BLOCK_HEADS = 16  # A program takes this many heads of one row.
_LARGEST = tl.constexpr(torch.finfo(torch.float16).max)


def apply_rope_and_write_kv(
    projected: torch.Tensor,
    rope_table: torch.Tensor,
    query_norm: Norm | None,
    key_norm: Norm | None,
    cache: torch.Tensor,
    records: torch.Tensor,
) -> torch.Tensor:
    """Normalise and rotate the queries and keys, and write each row's keys and values to its slot of `cache`.

    `projected` is [rows, (heads + 2 * KV heads) * head_dim], where heads may be 0. `rope_table` is [rows, head_dim],
    the cosines and then the sines. The result is the queries, [rows, heads, head_dim], in fp16 like the cache.
    """
    (rows, width), (kv_heads, head_dim) = projected.shape, cache.shape[2:]
    heads = width // head_dim - 2 * kv_heads
    queries = cache.new_empty((rows, max(1, heads), head_dim))
    _apply_rope_and_write_kv[rows, triton.cdiv(width // head_dim, _BLOCK_HEADS)](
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
        BLOCK_HALF=triton.next_power_of_2(head_dim // 2),
        BLOCK_HEADS=_BLOCK_HEADS,
        **pdl.options(cache.device),
    )
    return queries


@triton.jit
def _apply_rope_and_write_kv(
    projected, rope_table, query_weight, key_weight, queries, cache, records,
    QUERY_EPS: tl.constexpr, KEY_EPS: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr,
    HALF: tl.constexpr, BLOCK_HALF: tl.constexpr, BLOCK_HEADS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0)
    head, dims = (
        (tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS))[:, None],
        tl.arange(0, BLOCK_HALF)[None, :],
    )
    is_query, is_value = head < HEADS, head >= HEADS + KV_HEADS
    mask = (head < HEADS + 2 * KV_HEADS) & (dims < HALF)
    source = projected + (row * (HEADS + 2 * KV_HEADS) + head) * 2 * HALF + dims
    slot = tl.load(records + row * FIELDS + SLOT).to(tl.int64)
    pdl.wait_for_inputs(PDL)
    low = tl.load(source, mask, other=0).to(tl.float32)
    high = tl.load(source + HALF, mask, other=0).to(tl.float32)
    if query_weight is not None:
        low, high = _rms_norm(low, high, is_query, query_weight, dims, QUERY_EPS, HALF)
    if key_weight is not None:
        low, high = _rms_norm(low, high, ~(is_query | is_value), key_weight, dims, KEY_EPS, HALF)

    angles = rope_table + row * 2 * HALF + dims
    cos, sin = tl.load(angles, dims < HALF, other=0), tl.load(angles + HALF, dims < HALF, other=0)
    first = _saturate(tl.where(is_value, low, low * cos - high * sin))
    second = _saturate(tl.where(is_value, high, high * cos + low * sin))

    query = queries + (row * HEADS + head) * 2 * HALF + dims
    tl.store(query, first, mask & is_query)
    tl.store(query + HALF, second, mask & is_query)
    entry, cached = cache + (slot * 2 * KV_HEADS + head - HEADS) * 2 * HALF + dims, mask & ~is_query & (slot >= 0)
    tl.store(entry, first, cached)
    tl.store(entry + HALF, second, cached)


@triton.jit
def _rms_norm(low, high, chosen, weight, dims, EPS: tl.constexpr, HALF: tl.constexpr):
    """Normalise the `chosen` heads. `low` and `high` are the two halves of each head, which RoPE pairs."""
    scale = tl.rsqrt(tl.sum(low * low + high * high, 1) / (2 * HALF) + EPS)[:, None]
    first, second = tl.load(weight + dims, dims < HALF, other=0), tl.load(weight + HALF + dims, dims < HALF, other=0)
    return tl.where(chosen, low * scale * first, low), tl.where(chosen, high * scale * second, high)


@triton.jit
def _saturate(x):
    """Convert to fp16, so that a value beyond its range becomes the largest one and not infinity."""
    return tl.clamp(x, -_LARGEST, _LARGEST, propagate_nan=tl.PropagateNan.ALL).to(tl.float16)
