"""Gumbel top-k sampling with the noise of `ops.noise`. Each program takes one block of one row's logits."""

import numpy as np
import torch
import triton
import triton.language as tl

_BLOCK = 2048

DRAW = np.dtype([("key", "u8"), ("row", "i4"), ("temperature", "f4"), ("inverse", "f4"), ("threshold", "f4")])
"""One draw: the key of its noise, its row of logits, its temperature and inverse temperature, and the lowest logit that
may be drawn. The fields share one record so that they take one upload."""


def rank_blocks(logits: torch.Tensor, width: int, draws: torch.Tensor, count: int) -> torch.Tensor:
    """Find the `count` best tokens in each block of the vocabulary, by score = logit + temperature * noise.

    `draws` is an array of `DRAW` viewed as int32 [draws, 6]. Only the first `width` logits of a row take part.

    The result is [draws, blocks, 1 + 2 * count]. For each block it holds the sum of
    exp(inverse temperature * (score - the block's best score)), then the best scores, and then their tokens.
    """
    grid = len(draws), -(-width // _BLOCK)
    result = logits.new_empty((*grid, 1 + 2 * count), dtype=torch.float32)
    _rank[grid](logits, draws, result, count, STRIDE=logits.stride(0), WIDTH=width, BLOCK=_BLOCK)
    return result


@triton.jit(do_not_specialize=["count"])
def _rank(logits, draws, result, count, STRIDE: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    draw, block = tl.program_id(0), tl.program_id(1)
    record, tokens = draws + 6 * draw, block * BLOCK + tl.arange(0, BLOCK)
    row = tl.load(record + 2).to(tl.int64)
    temperature = tl.load(record + 3).to(tl.float32, bitcast=True)
    inverse_temperature = tl.load(record + 4).to(tl.float32, bitcast=True)
    threshold = tl.load(record + 5).to(tl.float32, bitcast=True)
    scores = tl.load(logits + row * STRIDE + tokens, tokens < WIDTH, other=0).to(tl.float32)
    scores = tl.where((tokens >= WIDTH) | (scores < threshold) | (scores != scores), -float("inf"), scores)
    if temperature > 0:
        scores = tl.fma(_gumbel(tl.load(record), tl.load(record + 1), tokens), temperature, scores)

    own = result + (draw * tl.num_programs(1) + block) * (1 + 2 * count)
    tl.store(own, tl.sum(tl.exp((scores - tl.maximum(tl.max(scores), -3e38)) * inverse_temperature)))
    for place in range(count):
        best = tl.max(scores)
        token = tl.min(tl.where(scores == best, tokens, WIDTH))
        tl.store(own + 1 + place, best)
        tl.store(own + 1 + count + place, token.to(tl.float32))  # A float holds any id below 2 ** 24 exactly.
        scores = tl.where(tokens == token, -float("inf"), scores)


@triton.jit
def _gumbel(key_low, key_high, tokens):
    """The noise -log(-log(1 - u)), where u is a uniform hash of the key and the token id."""
    hashed = _scramble(_scramble(tokens.to(tl.uint32) ^ key_low.to(tl.uint32)) + key_high.to(tl.uint32))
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
