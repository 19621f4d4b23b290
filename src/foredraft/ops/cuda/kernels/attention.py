"""Paged tree attention as a cascade: a company of rows reads its common prefix once, and each row then reads its tail.

A program takes all the query heads of one key-value head. Both kernels carry one running softmax through tiles that
are fixed by place, with the same arithmetic. Unless a prefix is split, a row therefore gets the bits of a plain step.
"""

import torch
import triton
import triton.language as tl

from foredraft.ops.cuda.kernels.records import COMPANY, FIELDS, LENGTH, PAGE, PREFIX, SHARED, SPAN, TABLE, TAIL
from foredraft.ops.cuda.layout import Tiling

MAX_HEAD_DIM = 256
_QUERIES = 64  # in a tile
_NO_SCORE = tl.constexpr(-1e30)  # finite, so that a tile which a query cannot see changes nothing


def tiling(group: int, head_dim: int, *, split: bool) -> Tiling:
    """For `group` query heads to a key-value head."""
    return Tiling(company=max(1, _QUERIES // group), keys=64 if head_dim <= 128 else 32, split=split)


def attend(
    queries: torch.Tensor,
    cache: torch.Tensor,
    records: torch.Tensor,
    lists: torch.Tensor,
    tiles: Tiling,
    dtype: torch.dtype,
    scale: float,
) -> torch.Tensor:
    """From fp16 [rows, heads, head_dim] and a layer's [slots, 2, kv heads, head_dim] to [rows, heads * head_dim]."""
    (rows, heads, head_dim), kv_heads = queries.shape, cache.shape[2]
    splits, group = tiles.splits(rows), heads // kv_heads
    sums = queries.new_empty((splits, rows, heads, head_dim), dtype=torch.float32)
    scales = queries.new_empty((splits, rows, heads, 2), dtype=torch.float32)
    result = queries.new_empty((rows, heads * head_dim), dtype=dtype)
    common = queries, cache, records, lists, sums, scales
    constants = {
        "SCALE": scale,
        "KV_HEADS": kv_heads,
        "GROUP": group,
        "DIM": head_dim,
        "WIDE": max(16, triton.next_power_of_2(head_dim)),
        "QUERIES": max(_QUERIES, triton.next_power_of_2(group)),
        "KEYS": tiles.keys,
        "num_warps": 4 if head_dim <= 128 else 8,
        "num_stages": 2,
    }
    _read_prefixes[rows, kv_heads, splits](*common, **constants)
    _read_tails[rows, kv_heads](*common, result, **constants)
    return result


@triton.jit
def _read_prefixes(
    queries, cache, records, lists, sums, scales,
    SCALE: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr,
    WIDE: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """There is a program for every row, so that the grid suits any pass. Only a company's first has work."""
    first, kv_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    record = records + first * FIELDS
    company = tl.load(record + COMPANY)
    if company > 0:
        lanes, dims = tl.arange(0, QUERIES), tl.arange(0, WIDE)
        row, present = first + lanes // GROUP, lanes < company * GROUP
        ends = tl.load(records + row * FIELDS + SHARED, present, other=0)
        span = tl.load(record + SPAN)
        begin, end = split * span, tl.minimum((split + 1) * span, tl.max(ends))
        if begin < end:
            head = (row * KV_HEADS + kv_head) * GROUP + lanes % GROUP
            filled = present[:, None] & (dims < DIM)[None, :]
            query = tl.load(queries + head[:, None] * DIM + dims[None, :], filled, other=0)
            best, total, weighted = _nothing_seen(QUERIES, WIDE)
            table = lists + tl.load(record + TABLE)
            for start in range(begin, end, KEYS):
                places = start + tl.arange(0, KEYS)
                keys, values = _gather(cache, table, places, places < end, kv_head, KV_HEADS, DIM, WIDE)
                seen = places[None, :] < ends[:, None]
                best, total, weighted = _absorb(query, keys, values, seen, best, total, weighted, SCALE)
            part = split * tl.num_programs(0) * KV_HEADS * GROUP + head
            tl.store(sums + part[:, None] * DIM + dims[None, :], weighted, filled)
            tl.store(scales + 2 * part, best, present)
            tl.store(scales + 2 * part + 1, total, present)


@triton.jit
def _read_tails(
    queries, cache, records, lists, sums, scales, result,
    SCALE: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr,
    WIDE: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Merge the splits of a row's prefix, and go on through its own tiles. Padding gives zeros."""
    row, kv_head = tl.program_id(0), tl.program_id(1)
    record = records + row * FIELDS
    shared, prefix, length = tl.load(record + SHARED), tl.load(record + PREFIX), tl.load(record + LENGTH)
    lanes, dims = tl.arange(0, QUERIES), tl.arange(0, WIDE)
    head, present = (row * KV_HEADS + kv_head) * GROUP + lanes, lanes < GROUP
    filled = present[:, None] & (dims < DIM)[None, :]

    best, total, weighted = _nothing_seen(QUERIES, WIDE)
    for split in range(tl.cdiv(shared, tl.load(record + SPAN))):
        part = split * tl.num_programs(0) * KV_HEADS * GROUP + head
        its_best = tl.load(scales + 2 * part, present, other=0)
        its_total = tl.load(scales + 2 * part + 1, present, other=0)
        its_sum = tl.load(sums + part[:, None] * DIM + dims[None, :], filled, other=0)
        higher = tl.maximum(best, its_best)
        old, new = tl.exp(best - higher), tl.exp(its_best - higher)
        best, total, weighted = higher, total * old + its_total * new, weighted * old[:, None] + its_sum * new[:, None]

    query = tl.load(queries + head[:, None] * DIM + dims[None, :], filled, other=0)
    table, tail = lists + tl.load(record + TABLE), lists + tl.load(record + TAIL)
    for start in range(shared, length, KEYS):
        places = start + tl.arange(0, KEYS)
        seen, drafted = places < length, places >= prefix
        slots = tl.where(drafted, tl.load(tail + places - prefix, drafted & seen, other=0), places)
        keys, values = _gather(cache, table, slots, seen, kv_head, KV_HEADS, DIM, WIDE)
        best, total, weighted = _absorb(query, keys, values, seen[None, :], best, total, weighted, SCALE)
    mean = weighted / tl.maximum(total, 1.0)[:, None]  # the best key alone weighs 1
    tl.store(result + head[:, None] * DIM + dims[None, :], mean, filled)


@triton.jit
def _nothing_seen(QUERIES: tl.constexpr, WIDE: tl.constexpr):
    """A running softmax: the best score, the sum of the weights, and the sum of the weighted values."""
    best = tl.full([QUERIES], _NO_SCORE, tl.float32)
    return best, tl.full([QUERIES], 0, tl.float32), tl.full([QUERIES, WIDE], 0, tl.float32)


@triton.jit
def _gather(cache, table, slots, wanted, kv_head, KV_HEADS: tl.constexpr, DIM: tl.constexpr, WIDE: tl.constexpr):
    """What is not wanted is never read, since even with no weight a NaN would spoil the sum."""
    dims = tl.arange(0, WIDE)
    located = tl.load(table + slots // PAGE, wanted, other=0).to(tl.int64) * PAGE + slots % PAGE
    at = cache + (located[:, None] * 2 * KV_HEADS + kv_head) * DIM + dims[None, :]
    filled = wanted[:, None] & (dims < DIM)[None, :]
    return tl.load(at, filled, other=0), tl.load(at + KV_HEADS * DIM, filled, other=0)


@triton.jit
def _absorb(query, keys, values, seen, best, total, weighted, SCALE: tl.constexpr):
    scores = tl.where(seen, tl.dot(query, tl.trans(keys)) * SCALE, -float("inf"))
    higher = tl.maximum(best, tl.max(scores, 1))
    fading, weights = tl.exp(best - higher), tl.exp(scores - higher[:, None])
    weighted = tl.dot(weights.to(tl.float16), values, weighted * fading[:, None])
    return higher, tl.fma(total, fading, tl.sum(weights, 1)), weighted
