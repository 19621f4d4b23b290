"""Paged tree attention in two kernels, as in cascade attention and flash-decoding.

`_attend_to_prefixes` lets adjacent rows of one sequence read their common prefix once, and divides a long prefix into
splits that run in parallel. `_attend_to_ancestors` then merges a row's splits and continues through the keys that are
the row's own: the last, partial tile of the prefix and the draft tokens above it.

A program takes all the query heads of one KV head. Both kernels carry an online softmax through tiles that begin at
fixed key indices, with the same arithmetic. So unless a prefix is split, a draft token gets exactly the bits that it
would get in plain decoding.
"""

import torch
import triton
import triton.language as tl

from foredraft.ops.cuda.kernels import pdl
from foredraft.ops.cuda.kernels.records import (
    ANCESTORS,
    END,
    FIELDS,
    FIRST_ROW,
    INDEX,
    KV_LENGTH,
    PAGE,
    PAGE_TABLE,
    PREFIX_LENGTH,
    ROWS,
    SHARED_LENGTH,
    SPLIT_FIELDS,
    SPLIT_LENGTH,
)
from foredraft.ops.cuda.layout import Tiling

MAX_HEAD_DIM = 256
_BLOCK_QUERIES = 64  # A tile holds this many pairs of a row and a query head.
_NO_SCORE = tl.constexpr(-1e30)  # It is finite, so that a tile in which a query sees no key changes nothing.


def tiling(group: int, head_dim: int, *, split: bool) -> Tiling:
    """The tiling for a model with `group` query heads to each KV head."""
    return Tiling(rows=max(1, _BLOCK_QUERIES // group), keys=64 if head_dim <= 128 else 32, split=split)


def attend(
    queries: torch.Tensor,
    cache: torch.Tensor,
    records: torch.Tensor,
    splits: torch.Tensor,
    lists: torch.Tensor,
    tiles: Tiling,
    dtype: torch.dtype,
    scale: float,
) -> torch.Tensor:
    """Compute softmax(q k^T * scale) v for each row, over the keys that its record names.

    `queries` is fp16 [rows, heads, head_dim], and `cache` is one layer's fp16 [slots, 2, KV heads, head_dim].
    `records`, `splits` and `lists` are sections of the pass's layout. The result is [rows, heads * head_dim].
    """
    (rows, heads, head_dim), kv_heads = queries.shape, cache.shape[2]
    group = heads // kv_heads
    partial_sums = queries.new_empty((tiles.splits_per_prefix(rows), rows, heads, head_dim), dtype=torch.float32)
    partial_stats = partial_sums.new_empty((*partial_sums.shape[:3], 2))
    result = queries.new_empty((rows, heads * head_dim), dtype=dtype)
    common = queries, cache, records, lists, partial_sums, partial_stats, rows
    constants = {
        "SCALE": scale,
        "KV_HEADS": kv_heads,
        "GROUP": group,
        "DIM": head_dim,
        "BLOCK_DIM": max(16, triton.next_power_of_2(head_dim)),
        "BLOCK_KEYS": tiles.keys,
        "num_warps": 4 if head_dim <= 128 else 8,
    } | pdl.options(queries.device)
    block = max(_BLOCK_QUERIES, triton.next_power_of_2(group))
    _attend_to_prefixes[len(splits), kv_heads](*common, splits, BLOCK_QUERIES=block, num_stages=2, **constants)
    if tiles.split:  # A smaller tile suits one row, but it adds in another order, which row invariance forbids.
        block = max(16, triton.next_power_of_2(group))
    _attend_to_ancestors[rows, kv_heads](*common, result, BLOCK_QUERIES=block, num_stages=1, **constants)
    return result


@triton.jit(do_not_specialize=["rows"])
def _attend_to_prefixes(
    queries, cache, records, lists, partial_sums, partial_stats, rows, splits,
    SCALE: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr, BLOCK_QUERIES: tl.constexpr, BLOCK_KEYS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Each program takes one split and one KV head, and stores the state of its softmax for the second kernel."""
    split, kv_head = splits + tl.program_id(0) * SPLIT_FIELDS, tl.program_id(1)
    first_row, row_count = tl.load(split + FIRST_ROW), tl.load(split + ROWS)
    index, end = tl.load(split + INDEX), tl.load(split + END)
    offsets, dims = tl.arange(0, BLOCK_QUERIES), tl.arange(0, BLOCK_DIM)
    row, present = first_row + offsets // GROUP, offsets < row_count * GROUP
    shared_lengths = tl.load(records + row * FIELDS + SHARED_LENGTH, present, other=0)
    begin = index * tl.load(records + first_row * FIELDS + SPLIT_LENGTH)
    page_table = lists + tl.load(records + first_row * FIELDS + PAGE_TABLE)
    pdl.wait_for_inputs(PDL)
    if row_count > 0:
        head = (row * KV_HEADS + kv_head) * GROUP + offsets % GROUP
        mask = present[:, None] & (dims < DIM)[None, :]
        query = tl.load(queries + head[:, None] * DIM + dims[None, :], mask, other=0)
        best, total, weighted = _empty_softmax(BLOCK_QUERIES, BLOCK_DIM)
        for start in range(begin, end, BLOCK_KEYS):
            slots = start + tl.arange(0, BLOCK_KEYS)
            keys, values = _load_kv(cache, page_table, slots, slots < end, kv_head, KV_HEADS, DIM, BLOCK_DIM)
            visible = slots[None, :] < shared_lengths[:, None]
            best, total, weighted = _update_softmax(query, keys, values, visible, best, total, weighted, SCALE)
        partial = index * rows * KV_HEADS * GROUP + head
        tl.store(partial_sums + partial[:, None] * DIM + dims[None, :], weighted, mask)
        tl.store(partial_stats + 2 * partial, best, present)
        tl.store(partial_stats + 2 * partial + 1, total, present)


@triton.jit(do_not_specialize=["rows"])
def _attend_to_ancestors(
    queries, cache, records, lists, partial_sums, partial_stats, rows, result,
    SCALE: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr, BLOCK_QUERIES: tl.constexpr, BLOCK_KEYS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Each program takes one row and one KV head. A row of padding has no keys, and its result is zero."""
    row, kv_head = tl.program_id(0), tl.program_id(1)
    record = records + row * FIELDS
    shared_length, prefix_length = tl.load(record + SHARED_LENGTH), tl.load(record + PREFIX_LENGTH)
    kv_length, split_count = tl.load(record + KV_LENGTH), tl.cdiv(shared_length, tl.load(record + SPLIT_LENGTH))
    page_table, ancestors = lists + tl.load(record + PAGE_TABLE), lists + tl.load(record + ANCESTORS)
    offsets, dims = tl.arange(0, BLOCK_QUERIES), tl.arange(0, BLOCK_DIM)
    head, present = (row * KV_HEADS + kv_head) * GROUP + offsets, offsets < GROUP
    mask = present[:, None] & (dims < DIM)[None, :]
    pdl.wait_for_inputs(PDL)

    query = tl.load(queries + head[:, None] * DIM + dims[None, :], mask, other=0)
    best, total, weighted = _empty_softmax(BLOCK_QUERIES, BLOCK_DIM)
    for index in range(split_count):
        partial = index * rows * KV_HEADS * GROUP + head
        split_best = tl.load(partial_stats + 2 * partial, present, other=0)
        split_total = tl.load(partial_stats + 2 * partial + 1, present, other=0)
        split_sum = tl.load(partial_sums + partial[:, None] * DIM + dims[None, :], mask, other=0)
        higher = tl.maximum(best, split_best)
        old, new = tl.exp(best - higher), tl.exp(split_best - higher)
        best, total = higher, total * old + split_total * new
        weighted = weighted * old[:, None] + split_sum * new[:, None]

    for start in range(shared_length, kv_length, BLOCK_KEYS):
        indices = start + tl.arange(0, BLOCK_KEYS)
        visible, drafted = indices < kv_length, indices >= prefix_length
        slots = tl.where(drafted, tl.load(ancestors + indices - prefix_length, drafted & visible, other=0), indices)
        keys, values = _load_kv(cache, page_table, slots, visible, kv_head, KV_HEADS, DIM, BLOCK_DIM)
        best, total, weighted = _update_softmax(query, keys, values, visible[None, :], best, total, weighted, SCALE)
    mean = weighted / tl.maximum(total, 1.0)[:, None]  # The best key has weight 1, so only padding sums to less.
    tl.store(result + head[:, None] * DIM + dims[None, :], mean, mask)


@triton.jit
def _empty_softmax(BLOCK_QUERIES: tl.constexpr, BLOCK_DIM: tl.constexpr):
    """The state of an online softmax before any key.

    For each query it is `best`, the highest score; `total`, the sum of exp(score - best); and `weighted`, the sum of
    exp(score - best) * value.
    """
    best = tl.full([BLOCK_QUERIES], _NO_SCORE, tl.float32)
    return best, tl.full([BLOCK_QUERIES], 0, tl.float32), tl.full([BLOCK_QUERIES, BLOCK_DIM], 0, tl.float32)


@triton.jit
def _load_kv(
    cache, page_table, slots, wanted, kv_head, KV_HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK_DIM: tl.constexpr
):
    """The keys and the values in a sequence's `slots`, each [slots, BLOCK_DIM].

    Slots that are not `wanted` are never read, because a NaN there would spoil the sum even with a weight of zero.
    """
    dims = tl.arange(0, BLOCK_DIM)
    located = tl.load(page_table + slots // PAGE, wanted, other=0).to(tl.int64) * PAGE + slots % PAGE
    keys = cache + (located[:, None] * 2 * KV_HEADS + kv_head) * DIM + dims[None, :]
    mask = wanted[:, None] & (dims < DIM)[None, :]
    return tl.load(keys, mask, other=0), tl.load(keys + KV_HEADS * DIM, mask, other=0)


@triton.jit
def _update_softmax(query, keys, values, visible, best, total, weighted, SCALE: tl.constexpr):
    """Add one tile of keys and values to the state that `_empty_softmax` describes."""
    scores = tl.where(visible, tl.dot(query, tl.trans(keys)) * SCALE, -float("inf"))
    higher = tl.maximum(best, tl.max(scores, 1))
    rescale, weights = tl.exp(best - higher), tl.exp(scores - higher[:, None])
    weighted = tl.dot(weights.to(tl.float16), values, weighted * rescale[:, None])
    return higher, tl.fma(total, rescale, tl.sum(weights, 1)), weighted
