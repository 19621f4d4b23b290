"""Finds the lowest logit that min-p, top-k and top-p keep, as `sampling.filters.truncate` does, without sorting.

A program reads its row twice. The first reading gives a bound below which no logit stays, and the second lists the few
that reach the bound. The cuts are then found by bisection over that list.
"""

import torch
import triton
import triton.language as tl

from foredraft.ops.cuda.kernels.rank import load_logits, masses, row_layout

_BLOCK = 4096
_PROGRAMS = 256  # Each needs room for a whole row, so more rows than this take turns.


def find_floors(logits: torch.Tensor, vocabulary: torch.Tensor | None, cuts: torch.Tensor) -> torch.Tensor:
    """Each row's lowest logit that stays. `cuts` is [4, rows]: the temperature, min_p, top_k and top_p."""
    rows, width = logits.shape
    block, programs = min(_BLOCK, triton.next_power_of_2(width)), min(rows, _PROGRAMS)
    floors, lists = cuts.new_empty(rows), cuts.new_empty((programs, triton.cdiv(width, block) * block))
    _find_floors[programs,](
        logits, vocabulary, lists, cuts, floors, rows, **row_layout(logits, vocabulary), BLOCK=block, num_warps=16
    )
    return floors


@triton.jit(do_not_specialize=["cuts", "rows"])
def _find_floors(
    logits, vocabulary, lists, cuts, floors, rows,
    WIDTH: tl.constexpr, STRIDE: tl.constexpr, VOCABULARY_STRIDE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    lanes = tl.arange(0, BLOCK)
    listed = lists + tl.program_id(0) * ((WIDTH + BLOCK - 1) // BLOCK * BLOCK)
    for turn in range(tl.cdiv(rows - tl.program_id(0), tl.num_programs(0))):
        row = tl.program_id(0) + turn * tl.num_programs(0)
        temperature, min_p = tl.load(cuts + row), tl.load(cuts + rows + row)
        top_k, top_p = tl.load(cuts + 2 * rows + row).to(tl.int64), tl.load(cuts + 3 * rows + row)
        has_top_k, floor = (top_k > 0) & (top_k < WIDTH), tl.full((), -3e38, tl.float32)
        if (min_p > 0) | has_top_k | (top_p < 1):
            bests = tl.full((BLOCK,), -3e38, tl.float32)
            for start in tl.range(0, WIDTH, BLOCK, num_stages=2):
                _, scores = load_logits(logits, vocabulary, row, start + lanes, WIDTH, STRIDE, VOCABULARY_STRIDE)
                bests = tl.maximum(bests, scores)
            best = tl.minimum(tl.max(bests), 3e38)
            if min_p > 0:
                floor = best + temperature * tl.log(min_p)
            # At an inverse temperature of 0 all tokens have the same mass, so a mass counts them.
            k_tokens, bound = top_k * masses(best, best, 0.0), floor
            if has_top_k:  # The lanes' bests are different tokens, so the k-th of them is no better than the row's.
                tl.store(listed + lanes, bests)
                tl.debug_barrier()
                floor = _bisect(listed, BLOCK, floor, best, 0.0, k_tokens, BLOCK)
                bound = floor
                tl.debug_barrier()
            elif top_p < 1:  # All the tokens below this bound hold less than the mass that top-p removes.
                bound = tl.maximum(floor, best + temperature * tl.log((1 - top_p) / (2 * WIDTH)))

            if has_top_k | (top_p < 1):
                count, unlisted, inverse = tl.zeros((), tl.int32), tl.zeros((BLOCK,), tl.int64), 1 / temperature
                for start in tl.range(0, WIDTH, BLOCK, num_stages=2):
                    _, scores = load_logits(logits, vocabulary, row, start + lanes, WIDTH, STRIDE, VOCABULARY_STRIDE)
                    reaches = (scores >= bound).to(tl.int32)
                    tl.store(listed + count + tl.cumsum(reaches, 0) - 1, scores, scores >= bound)
                    count += tl.sum(reaches)
                    unlisted += tl.where((scores >= floor) & (scores < bound), masses(scores, best, inverse), 0)
                tl.debug_barrier()
                if has_top_k:
                    floor = _bisect(listed, count, floor, best, 0.0, k_tokens, BLOCK)
                if top_p < 1:
                    total = tl.sum(unlisted) + _mass_from(listed, count, floor, best, inverse, BLOCK)
                    needed = tl.maximum((top_p * total.to(tl.float32)).to(tl.int64), 1)
                    floor = _bisect(listed, count, tl.maximum(floor, bound), best, inverse, needed, BLOCK)
                tl.debug_barrier()
        tl.store(floors + row, floor)


@triton.jit
def _bisect(listed, count, least, best, inverse_temperature, needed, BLOCK: tl.constexpr):
    """The highest floor from `least` to `best` that keeps the needed mass, or `least` if none does."""
    low = _in_order(least.to(tl.int32, bitcast=True)).to(tl.int64)
    high = _in_order(best.to(tl.int32, bitcast=True)).to(tl.int64)
    while low < high:
        middle = (low + high + 1) >> 1
        floor = _in_order(middle.to(tl.int32)).to(tl.float32, bitcast=True)
        is_enough = _mass_from(listed, count, floor, best, inverse_temperature, BLOCK) >= needed
        low, high = tl.where(is_enough, middle, low), tl.where(is_enough, high, middle - 1)
    return _in_order(low.to(tl.int32)).to(tl.float32, bitcast=True)


@triton.jit
def _mass_from(listed, count, floor, best, inverse_temperature, BLOCK: tl.constexpr):
    """The mass of the listed logits that reach the floor."""
    total = tl.zeros((BLOCK,), tl.int64)
    for start in range(0, count, BLOCK):
        own = start + tl.arange(0, BLOCK)
        scores = tl.load(listed + own, own < count, other=-float("inf"))
        total += tl.where(scores >= floor, masses(scores, best, inverse_temperature), 0)
    return tl.sum(total)


@triton.jit
def _in_order(bits):
    """Map a float's bits to an integer that rises with the float, or back."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)
