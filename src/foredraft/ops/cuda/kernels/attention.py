"""Paged tree attention in two kernels, as in cascade attention and flash-decoding.

`_attend_to_prefixes` takes the pieces of `layout.attention`, in which adjacent rows read their common prefix once.
`_attend_to_ancestors` then merges a row's pieces and continues through the keys that are the row's own: the last,
partial tile of the prefix and the draft tokens above it.

Both carry an online softmax through tiles and chunks that begin at fixed indices of the path, and a key that a row does
not see changes none of its bits. So a draft token gets exactly the bits that it would get in plain decoding.
"""

import math

import torch
import triton
import triton.language as tl

from foredraft.ops.cuda.kernels import launch
from foredraft.ops.cuda.kernels.dequantize import signed_byte
from foredraft.ops.cuda.kernels.heads import block_dim
from foredraft.ops.cuda.layout import records as columns
from foredraft.ops.cuda.layout.attention import TILE_KEYS, AttentionPlan
from foredraft.ops.cuda.layout.records import FIELDS, PAGE, SCALE_GROUP
from foredraft.ops.cuda.store import Entries

MAX_HEAD_DIM = 512
_NO_SCORE = tl.constexpr(-1e30)  # It is finite, so that a tile in which a query sees no key changes nothing.
_LOG2_E = tl.constexpr(math.log2(math.e))  # Scores are in powers of 2, which a GPU raises in one instruction.
_TILE_SIZE = 8192  # Neither a tile of queries nor one of keys has more dimensions than this in all.


def attend(
    queries: torch.Tensor,
    cache: Entries,
    plan: AttentionPlan,
    borders: torch.Tensor,
    sinks: torch.Tensor | None,
    scale: float,
    dtype: torch.dtype,
    *,
    windowed: bool,
) -> torch.Tensor:
    """softmax(q k^T * scale) v for each row, over the keys that its record names, as [rows, heads * head_dim].

    `queries` is fp16 [rows, heads, head_dim].
    """
    (rows, heads, head_dim), block, is_quantized = queries.shape, block_dim(queries.shape[2]), cache.scales is not None
    group, keys = heads // (kv_heads := cache.values.shape[2]), min(TILE_KEYS, _TILE_SIZE // block)
    partial_sums = queries.new_empty((plan.partials, heads, head_dim), dtype=torch.float32)
    partial_stats = partial_sums.new_empty((plan.partials, heads, 2))
    result = queries.new_empty((rows, heads * head_dim), dtype=dtype)
    common = queries, *cache, plan.records, plan.lists, borders, partial_sums, partial_stats
    constants = {"SCALE": scale * _LOG2_E.value, "KV_HEADS": kv_heads, "GROUP": group, "DIM": head_dim}
    constants |= {"BLOCK_DIM": block, "BLOCK_KEYS": keys} | launch.options(queries.device)
    constants |= launch.ALL_REGISTERS

    # Hopper takes 64 queries with another instruction, for which Triton would sum 8-bit keys in another order.
    tile = 16 if plan.group_rows * group <= 16 else min(keys, 32) if is_quantized else keys
    # That instruction also leaves the queries in shared memory. Without it, a large tile needs more warps' registers.
    is_roomy = launch.capability(queries.device) == (9, 0) and block <= 128 and not (is_quantized or windowed)
    _attend_to_prefixes[triton.cdiv(plan.group_rows * group, tile) * len(plan.pieces), kv_heads](
        *common, plan.pieces, len(plan.pieces), WINDOWED=windowed, BLOCK_QUERIES=tile, num_stages=2,
        num_warps=4 if is_roomy or tile * block <= 2048 else 8, **constants,
    )  # fmt: skip
    _attend_to_ancestors[rows, kv_heads * triton.cdiv(group, 16)](
        *common, sinks, result, BLOCK_QUERIES=16, num_stages=1, num_warps=4 if block <= 128 else 8, **constants
    )
    return result


@triton.jit(do_not_specialize=["piece_count"])
def _attend_to_prefixes(
    queries, cache, cache_scales, records, lists, borders, partial_sums, partial_stats, pieces, piece_count,
    WINDOWED: tl.constexpr, SCALE: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr, BLOCK_QUERIES: tl.constexpr, BLOCK_KEYS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Each program takes one piece, one KV head and a tile of queries, and stores the state of their softmax."""
    tiles, kv_head = tl.num_programs(0) // piece_count, tl.program_id(1)
    piece = pieces + tl.program_id(0) // tiles * columns.PIECE_FIELDS
    first_query = tl.program_id(0) % tiles * BLOCK_QUERIES
    launch.wait_for_inputs(PDL)
    if first_query >= tl.load(piece + columns.ROWS) * GROUP:
        return
    begin, end = tl.load(piece + columns.BEGIN) if WINDOWED else 0, tl.load(piece + columns.END)
    row, head, present = _queries_of(piece, first_query, kv_head, GROUP, BLOCK_QUERIES)
    starts = tl.load(records + row * FIELDS + columns.START, present, other=0)[:, None]
    ends = tl.load(records + row * FIELDS + columns.SHARED, present, other=0)[:, None]
    page_table = lists + tl.load(records + tl.load(piece + columns.FIRST_ROW) * FIELDS + columns.PAGE_TABLE)
    query = _load_heads(queries, row * KV_HEADS * GROUP + head, present, DIM, BLOCK_DIM)

    best, totals, weighted = _empty_softmax(BLOCK_QUERIES, BLOCK_DIM)
    merged = best, tl.max(totals, 1), weighted
    for chunk in range(tl.load(piece + columns.FIRST_CHUNK), tl.load(piece + columns.LAST_CHUNK) + 1):
        best, totals, weighted = _empty_softmax(BLOCK_QUERIES, BLOCK_DIM)
        low, high = tl.maximum(tl.load(borders + chunk), begin), tl.minimum(tl.load(borders + chunk + 1), end)
        for tile in range(low // BLOCK_KEYS, tl.cdiv(high, BLOCK_KEYS)):
            slots = tile * BLOCK_KEYS + tl.arange(0, BLOCK_KEYS)
            wanted, visible = slots < end, slots[None, :] < ends
            if WINDOWED:
                wanted, visible = wanted & (slots >= begin), visible & (slots[None, :] >= starts)
            keys, values = _load_kv(cache, cache_scales, page_table, slots, wanted, kv_head, KV_HEADS, DIM, BLOCK_DIM)
            best, totals, weighted = _update_softmax(query, keys, values, visible, best, totals, weighted, SCALE)
        merged = _merge(merged, (best, tl.max(totals, 1), weighted))

    # Reading the piece again takes fewer registers than keeping these numbers through the loop.
    row, head, present = _queries_of(piece, first_query, kv_head, GROUP, BLOCK_QUERIES)
    partial = tl.load(records + row * FIELDS + columns.FIRST_PARTIAL, present, other=0) + tl.load(piece + columns.INDEX)
    partial = partial * KV_HEADS * GROUP + head
    tl.store(partial_stats + 2 * partial, merged[0], present)
    tl.store(partial_stats + 2 * partial + 1, merged[1], present)
    _store_heads(partial_sums, partial, present, merged[2], DIM)


@triton.jit
def _queries_of(piece, first_query, kv_head, GROUP: tl.constexpr, BLOCK_QUERIES: tl.constexpr):
    """The row and the head of each query of a tile, and whether the piece has that query."""
    first_row, rows = tl.load(piece + columns.FIRST_ROW, volatile=True), tl.load(piece + columns.ROWS, volatile=True)
    numbers = tl.arange(0, BLOCK_QUERIES) + (first_row * GROUP + first_query)
    return numbers // GROUP, kv_head * GROUP + numbers % GROUP, numbers < (first_row + rows) * GROUP


@triton.jit
def _attend_to_ancestors(
    queries, cache, cache_scales, records, lists, borders, partial_sums, partial_stats, sinks, result,
    SCALE: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr, BLOCK_QUERIES: tl.constexpr, BLOCK_KEYS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Each program takes one row, one KV head and a tile of its queries. The result of a row of padding is zero."""
    row, kv_head = tl.program_id(0), tl.program_id(1) % KV_HEADS
    offsets = tl.program_id(1) // KV_HEADS * BLOCK_QUERIES + tl.arange(0, BLOCK_QUERIES)
    record, head, present = records + row * FIELDS, kv_head * GROUP + offsets, offsets < GROUP
    first_partial, partials = tl.load(record + columns.FIRST_PARTIAL), tl.load(record + columns.PARTIALS)
    shared, length = tl.load(record + columns.SHARED), tl.load(record + columns.LENGTH)
    launch.wait_for_inputs(PDL)

    best, totals, weighted = _empty_softmax(BLOCK_QUERIES, BLOCK_DIM)
    merged = best, tl.max(totals, 1), weighted
    for index in tl.range(first_partial, first_partial + partials - 1, num_stages=3):
        partial = index * KV_HEADS * GROUP + head
        merged = _merge(merged, _load_partial(partial_sums, partial_stats, partial, present, DIM, BLOCK_DIM))
    partial = (first_partial + partials - 1) * KV_HEADS * GROUP + head
    best, total, weighted = _load_partial(
        partial_sums, partial_stats, partial, present & (partials > 0), DIM, BLOCK_DIM
    )

    if shared < length:
        query = _load_heads(queries, row * KV_HEADS * GROUP + head, present, DIM, BLOCK_DIM)
        prefix, begin = tl.load(record + columns.PREFIX), tl.load(record + columns.START)
        page_table, ancestors = (
            lists + tl.load(record + columns.PAGE_TABLE),
            lists + tl.load(record + columns.ANCESTORS),
        )
        border = borders + tl.load(record + columns.CHUNK) + 1
        totals += total[:, None]
        for start in range(shared, length, BLOCK_KEYS):
            if start == tl.load(border):
                merged = _merge(merged, (best, tl.max(totals, 1), weighted))
                best, totals, weighted = _empty_softmax(BLOCK_QUERIES, BLOCK_DIM)
                border += 1
            indices = start + tl.arange(0, BLOCK_KEYS)
            seen, drafted = (indices >= begin) & (indices < length), indices >= prefix
            slots = tl.where(drafted, tl.load(ancestors + indices - prefix, drafted & seen, other=0), indices)
            keys, values = _load_kv(cache, cache_scales, page_table, slots, seen, kv_head, KV_HEADS, DIM, BLOCK_DIM)
            best, totals, weighted = _update_softmax(query, keys, values, seen[None, :], best, totals, weighted, SCALE)
        total = tl.max(totals, 1)

    merged = _merge(merged, (best, total, weighted))
    if sinks is not None:
        merged = _merge(
            merged,
            (tl.load(sinks + head, present, other=0) * _LOG2_E, tl.zeros_like(total) + 1, tl.zeros_like(weighted)),
        )
    _, total, weighted = merged
    mean = weighted / tl.maximum(total, 1.0)[:, None]  # The best key has weight 1, so only padding sums to less.
    _store_heads(result, row * KV_HEADS * GROUP + head, present, mean, DIM)


@triton.jit
def _empty_softmax(BLOCK_QUERIES: tl.constexpr, BLOCK_DIM: tl.constexpr):
    """The state of an online softmax before any key.

    For each query it is `best`, the highest score; `totals`, 8 copies of the sum of 2 ** (score - best); and
    `weighted`, the sum of 2 ** (score - best) * value.
    """
    best = tl.full([BLOCK_QUERIES], _NO_SCORE, tl.float32)
    return best, tl.full([BLOCK_QUERIES, 8], 0, tl.float32), tl.full([BLOCK_QUERIES, BLOCK_DIM], 0, tl.float32)


@triton.jit
def _update_softmax(query, keys, values, visible, best, totals, weighted, SCALE: tl.constexpr):
    """Add a tile of keys and values. The weights are summed as a product with ones, whose order no tile changes."""
    scores = tl.where(visible, tl.dot(query, tl.trans(keys)) * SCALE, -float("inf"))
    higher = tl.maximum(best, tl.max(scores, 1))
    rescale, weights = tl.exp2(best - higher)[:, None], tl.exp2(scores - higher[:, None]).to(tl.float16)
    ones = tl.full([keys.shape[0], 8], 1, tl.float16)
    return higher, tl.dot(weights, ones, totals * rescale), tl.dot(weights, values, weighted * rescale)


@triton.jit
def _merge(earlier, later):
    """Combine two states of (best, total, weighted). An empty one changes no bit of the other."""
    best = tl.maximum(earlier[0], later[0])
    old, new = tl.exp2(earlier[0] - best), tl.exp2(later[0] - best)
    return best, tl.fma(earlier[1], old, later[1] * new), tl.fma(earlier[2], old[:, None], later[2] * new[:, None])


@triton.jit
def _load_partial(partial_sums, partial_stats, partial, present, DIM: tl.constexpr, BLOCK_DIM: tl.constexpr):
    best = tl.load(partial_stats + 2 * partial, present, other=_NO_SCORE)
    total = tl.load(partial_stats + 2 * partial + 1, present, other=0)
    return best, total, _load_heads(partial_sums, partial, present, DIM, BLOCK_DIM)


@triton.jit
def _load_kv(
    cache, cache_scales, page_table, slots, wanted, kv_head,
    KV_HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK_DIM: tl.constexpr,
):  # fmt: skip
    """The keys and the values in a sequence's `slots`, each fp16 [slots, BLOCK_DIM].

    Slots that are not `wanted` are never read, because a NaN there would spoil the sum even with a weight of zero.
    """
    slots = slots.to(tl.uint32)
    located = tl.load(page_table + slots // PAGE, wanted, other=0).to(tl.uint32) * PAGE + slots % PAGE
    keys = (located * (2 * KV_HEADS) + kv_head).to(tl.int64)
    return (
        _load_entries(cache, cache_scales, keys, wanted, DIM, BLOCK_DIM),
        _load_entries(cache, cache_scales, keys + KV_HEADS, wanted, DIM, BLOCK_DIM),
    )


@triton.jit
def _load_entries(cache, cache_scales, entries, wanted, DIM: tl.constexpr, BLOCK_DIM: tl.constexpr):
    if cache_scales is None:
        return _load_heads(cache, entries, wanted, DIM, BLOCK_DIM)
    else:
        GROUPS: tl.constexpr = BLOCK_DIM // SCALE_GROUP
        codes = _load_heads(cache, entries, wanted, DIM, BLOCK_DIM).to(tl.int16)
        numbers = tl.reshape(signed_byte(codes ^ 0x80, 0), [entries.shape[0], GROUPS, SCALE_GROUP])
        scales = _load_heads(cache_scales, entries, wanted, (DIM + SCALE_GROUP - 1) // SCALE_GROUP, GROUPS)
        return tl.reshape(numbers * scales[:, :, None], [entries.shape[0], BLOCK_DIM])


@triton.jit
def _load_heads(array, heads, present, DIM: tl.constexpr, BLOCK_DIM: tl.constexpr):
    dims = tl.arange(0, BLOCK_DIM)[None, :]
    return tl.load(array + heads[:, None] * DIM + dims, present[:, None] & (dims < DIM), other=0)


@triton.jit
def _store_heads(array, heads, present, values, DIM: tl.constexpr):
    dims = tl.arange(0, values.shape[1])[None, :]
    tl.store(array + heads[:, None] * DIM + dims, values, present[:, None] & (dims < DIM))
