"""Gumbel top-k sampling with the noise of `ops.noise`. One kernel ranks each block of a row, and one merges them."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

_BLOCK = 2048
_MASS_UNIT = tl.constexpr(2.0**40)


class Ranks(NamedTuple):
    tokens: torch.Tensor
    """[draws, count], best first and padded with -1. The lowest id wins a tie, and -inf and NaN are never listed."""
    scores: torch.Tensor
    """[draws, count]: logit + temperature * noise."""
    probs: torch.Tensor
    """[draws, count]: softmax(scores * inverse temperature) over the whole row, or 0 for padding."""


def rank(
    logits: torch.Tensor,
    keys: torch.Tensor,
    temperatures: torch.Tensor,
    inverse_temperatures: torch.Tensor,
    count: int,
    *,
    rows: torch.Tensor | None = None,
    floors: torch.Tensor | None = None,
    vocabulary: torch.Tensor | None = None,
) -> Ranks:
    """The `count` best tokens of each draw. The keys, the temperatures and `rows` are contiguous [draws].

    Draw i reads row `rows[i]` of `logits`, or row i by default, and lists nothing if that is -1. A logit below its
    row's entry of `floors` is impossible. `vocabulary` has the shape of `logits`, and gives each one's token or -1.
    """
    draws, width = len(keys), logits.shape[1]
    blocks = triton.cdiv(width, _BLOCK)
    sums = temperatures.new_empty((draws, blocks))
    block_tokens, block_scores = (sums.new_empty((draws, blocks, count), dtype=each) for each in (torch.int32, None))
    result = Ranks(*(each.new_empty((draws, count)) for each in (keys, sums, sums)))
    _rank_blocks[draws, blocks](
        *(logits, vocabulary, rows, floors, keys, temperatures, inverse_temperatures),
        *(sums, block_tokens, block_scores, count),
        **row_layout(logits, vocabulary),
        BLOCK=min(_BLOCK, triton.next_power_of_2(width)),
    )
    _merge_blocks[draws,](
        *(sums, block_tokens, block_scores, inverse_temperatures, *result, count),
        BLOCKS=blocks,
        LANES=triton.next_power_of_2(blocks),
        num_warps=1,
    )
    return result


def row_layout(logits: torch.Tensor, vocabulary: torch.Tensor | None) -> dict[str, int]:
    """The launch arguments for a kernel that calls `load_logits`."""
    return {
        "WIDTH": logits.shape[1],
        "STRIDE": logits.stride(0),
        "VOCABULARY_STRIDE": 0 if vocabulary is None or len(vocabulary) == 1 else vocabulary.stride(0),
        "enable_fp_fusion": False,
    }


@triton.jit
def load_logits(logits, vocabulary, row, columns, WIDTH, STRIDE, VOCABULARY_STRIDE):
    """The tokens and the logits in some columns of a row. A logit is -inf if it is NaN, ignored or out of range."""
    row = row.to(tl.int64)
    is_inside, tokens = (columns < WIDTH) & (row >= 0), columns
    values = tl.load(logits + row * STRIDE + columns, is_inside, other=0).to(tl.float32)
    if vocabulary is not None:
        tokens = tl.load(vocabulary + row * VOCABULARY_STRIDE + columns, is_inside, other=-1).to(tl.int32)
    return tokens, tl.where(is_inside & (tokens >= 0) & (values == values), values, -float("inf"))


@triton.jit
def masses(scores, best, inverse_temperature):
    """exp((scores - best) * inverse_temperature) as integers, whose sum does not depend on the order of addition."""
    below = tl.maximum(scores - best, -1e30)
    return tl.where(scores > -float("inf"), tl.exp(below * inverse_temperature) * _MASS_UNIT, 0).to(tl.int64)


@triton.jit(do_not_specialize=["rows", "floors", "keys", "temperatures", "inverse_temperatures", "count"])
def _rank_blocks(
    logits, vocabulary, rows, floors, keys, temperatures, inverse_temperatures, sums, best_tokens, best_scores, count,
    WIDTH: tl.constexpr, STRIDE: tl.constexpr, VOCABULARY_STRIDE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Store a block's best tokens and scores, and the sum of its masses relative to the best."""
    draw, block = tl.program_id(0), tl.program_id(1)
    row = draw if rows is None else tl.load(rows + draw)
    columns = block * BLOCK + tl.arange(0, BLOCK)
    tokens, scores = load_logits(logits, vocabulary, row, columns, WIDTH, STRIDE, VOCABULARY_STRIDE)
    if floors is not None:
        scores = tl.where(scores < tl.load(floors + row, row >= 0, other=0), -float("inf"), scores)
    temperature = tl.load(temperatures + draw)
    if temperature > 0:
        scores = tl.fma(_gumbel(tl.load(keys + draw), tokens), temperature, scores)

    own, best = draw * tl.num_programs(1) + block, tl.max(scores)
    total = tl.sum(masses(scores, tl.maximum(best, -3e38), tl.load(inverse_temperatures + draw)))
    tl.store(sums + own, total.to(tl.float32) / _MASS_UNIT)
    for place in range(count):
        if place > 0:
            best = tl.max(scores)
        token = tl.min(tl.where(scores == best, tokens, 2**31 - 1))
        tl.store(best_tokens + own * count + place, token)
        tl.store(best_scores + own * count + place, best)
        scores = tl.where(tokens == token, -float("inf"), scores)


@triton.jit(do_not_specialize=["inverse_temperatures", "count"])
def _merge_blocks(
    sums, block_tokens, block_scores, inverse_temperatures, tokens, scores, probs, count,
    BLOCKS: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    """Merge the sorted lists of a draw's blocks. Each lane holds the head of one list."""
    draw, lanes = tl.program_id(0), tl.arange(0, LANES)
    is_block, own = lanes < BLOCKS, draw * BLOCKS + lanes
    inverse_temperature, heads = tl.load(inverse_temperatures + draw), own * count
    bests = tl.load(block_scores + heads, is_block, other=-float("inf"))
    first = tl.maximum(tl.max(bests), -3e38)
    total = tl.sum(tl.load(sums + own, is_block, other=0) * tl.exp((bests - first) * inverse_temperature))
    for place in range(count):
        head_scores = tl.load(block_scores + heads, is_block, other=-float("inf"))
        head_tokens = tl.load(block_tokens + heads, is_block, other=-1)
        best = tl.max(head_scores)
        token = tl.min(tl.where(head_scores == best, head_tokens, 2**31 - 1))
        heads += ((head_scores == best) & (head_tokens == token)).to(tl.int32)
        tl.store(tokens + draw * count + place, tl.where(best > -float("inf"), token, -1))
        tl.store(scores + draw * count + place, best)
        tl.store(probs + draw * count + place, tl.exp((best - first) * inverse_temperature) / tl.maximum(total, 1))


@triton.jit
def _gumbel(key, tokens):
    """The noise -log(-log(1 - u)), where u is a uniform hash of the key and the token id."""
    hashed = _scramble(_scramble(tokens.to(tl.uint32) ^ key.to(tl.uint32)) + (key >> 32).to(tl.uint32))
    u = tl.minimum(((hashed >> 1).to(tl.float32) + 0.5) / 2**31, 1 - 2**-24)
    # For small u, 1 - u would round, so -log(1 - u) is taken from its Taylor series.
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u / 5))))
    return -tl.log(tl.where(u < 1 / 32, series, -tl.log(1 - u)))


@triton.jit
def _scramble(x):
    """Wellons' "lowbias32" integer hash."""
    x = (x ^ (x >> 16)) * 0x7FEB352D
    x = (x ^ (x >> 15)) * 0x846CA68B
    return x ^ (x >> 16)
