"""One kernel for the steps between the QKV projection and attention: the heads' norms, RoPE and the KV cache write."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from foredraft.ops.cache_spec import KV_GROUP
from foredraft.ops.cuda.kernels import launch
from foredraft.ops.cuda.layout.buckets import capacity
from foredraft.ops.cuda.layout.records import FIELDS, POSITION, SCALE_GROUP, SLOT
from foredraft.ops.cuda.store import Entries
from foredraft.ops.protocol import AttentionOptions, Norm

_BLOCK = 1024  # A program takes as many heads as have this many dimensions together.
_LARGEST = tl.constexpr(torch.finfo(torch.float16).max)
_LARGEST_SCALE = tl.constexpr(515.5)  # 127 times a larger fp16 would overflow.


def block_dim(head_dim: int) -> int:
    return capacity(head_dim, KV_GROUP, 2)


def apply_rope_and_write_kv(
    projected: torch.Tensor,
    rope_table: torch.Tensor,
    norms: Sequence[Norm | None],
    cache: Entries,
    records: torch.Tensor,
    options: AttentionOptions,
) -> torch.Tensor:
    """Normalise and rotate the queries and keys, and write each row's keys and values to its slot of `cache`.

    `projected` is [rows, (heads + 2 * KV heads) * head_dim], where heads may be 0, or the KV heads if nothing is
    written. `norms` are those of the queries, keys and values. The result is the queries, fp16 [rows, heads, head_dim].
    """
    (rows, width), (kv_heads, head_dim), entries = projected.shape, cache.values.shape[2:], cache.values
    kv_heads, block = kv_heads * options.writes, block_dim(head_dim)
    heads, block_heads = width // head_dim - 2 * kv_heads, max(1, _BLOCK // block)
    queries = entries.new_empty((rows, max(1, heads), head_dim), dtype=torch.float16)
    _apply_rope_and_write_kv[(triton.cdiv(rows * width // head_dim, block_heads),)](
        projected, rope_table, *(norm.weight if norm else None for norm in norms), queries, *cache,
        records, rows, projected.stride(0), next((norm.eps for norm in norms if norm), 1.0),
        GROWTH=options.growth, GROWTH_PERIOD=options.growth_period, HEADS=heads, KV_HEADS=kv_heads, DIM=head_dim,
        PAIRS=rope_table.shape[1] // 2, BLOCK_DIM=block, BLOCK_HEADS=block_heads, **launch.options(entries.device),
    )  # fmt: skip
    return queries


@triton.jit(do_not_specialize=["rows"])
def _apply_rope_and_write_kv(
    projected, rope_table, query_weight, key_weight, value_weight, queries, cache, cache_scales, records, rows, stride,
    eps, GROWTH: tl.constexpr, GROWTH_PERIOD: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr,
    DIM: tl.constexpr, PAIRS: tl.constexpr, BLOCK_DIM: tl.constexpr, BLOCK_HEADS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    number = (tl.program_id(0) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS))[:, None]
    row, head = number // (HEADS + 2 * KV_HEADS), number % (HEADS + 2 * KV_HEADS)
    is_query, is_value = head < HEADS, head >= HEADS + KV_HEADS
    dims = tl.arange(0, BLOCK_DIM)[None, :]
    partners = tl.where(dims < PAIRS, dims + PAIRS, dims - PAIRS)  # RoPE turns each dimension with its partner.
    mask = (row < rows) & (dims < DIM)
    turns = mask & (dims < 2 * PAIRS) & ~is_value
    slot = tl.load(records + row * FIELDS + SLOT, row < rows, other=-1).to(tl.int64)
    launch.wait_for_inputs(PDL)

    source = projected + row * stride + head * DIM
    x, other = tl.load(source + dims, mask, other=0), tl.load(source + partners, turns, other=0)
    x, other = x.to(tl.float32), other.to(tl.float32)
    scale = tl.rsqrt(tl.sum(x * x, 1) / DIM + eps)[:, None]
    x, other = _normalized(x, other, scale, is_query, query_weight, dims, partners, DIM)
    x, other = _normalized(x, other, scale, ~(is_query | is_value), key_weight, dims, partners, DIM)
    x, other = _normalized(x, other, scale, is_value, value_weight, dims, partners, DIM)
    angles = rope_table + row * 2 * PAIRS + dims % PAIRS
    cos, sin = tl.load(angles, turns, other=1), tl.load(angles + PAIRS, turns, other=0)
    x = x * cos + tl.where(dims < PAIRS, -other, other) * sin
    if GROWTH != 0:
        periods = tl.load(records + row * FIELDS + POSITION, row < rows, other=0) // GROWTH_PERIOD
        x = tl.where(is_query, x * (1 + GROWTH * tl.log(1 + periods.to(tl.float32))), x)
    x = tl.clamp(x, -_LARGEST, _LARGEST, propagate_nan=tl.PropagateNan.ALL)

    tl.store(queries + (row * HEADS + head) * DIM + dims, x, mask & is_query)
    if KV_HEADS:
        entry, cached = slot * 2 * KV_HEADS + head - HEADS, ~is_query & (slot >= 0)
        if cache_scales is not None:
            x = _quantize(x, cache_scales, entry, cached, DIM)
        tl.store(cache + entry * DIM + dims, x, mask & cached)


@triton.jit
def _normalized(x, other, scale, chosen, weight, dims, partners, DIM: tl.constexpr):
    """Apply a norm, if there is one, to the `chosen` heads and to their partners."""
    if weight is not None:
        x = tl.where(chosen, x * scale * tl.load(weight + dims, dims < DIM, other=0), x)
        other = tl.where(chosen, other * scale * tl.load(weight + partners, dims < DIM, other=0), other)
    return x, other


@triton.jit
def _quantize(x, cache_scales, entry, cached, DIM: tl.constexpr):
    """Store a scale for each group of dimensions, and return the codes. A NaN makes its group's scale NaN."""
    GROUPS: tl.constexpr = (DIM + SCALE_GROUP - 1) // SCALE_GROUP
    groups = tl.reshape(x, [x.shape[0], x.shape[1] // SCALE_GROUP, SCALE_GROUP])
    scales = (tl.minimum(tl.max(tl.abs(groups), 2) / 127, _LARGEST_SCALE) + tl.sum(groups * 0, 2)).to(tl.float16)
    group = tl.arange(0, x.shape[1] // SCALE_GROUP)[None, :]
    tl.store(cache_scales + entry * GROUPS + group, scales, cached & (group < GROUPS))
    steps = tl.where(scales[:, :, None] > 0, groups / scales[:, :, None].to(tl.float32), 0)
    return tl.reshape(tl.floor(tl.clamp(steps, -127.0, 127.0) + 0.5), x.shape).to(tl.int8)
