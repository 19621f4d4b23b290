"""The best tokens under keyed Gumbel noise, which is `noise.gumbel_noise`. Each program takes a block of a row."""

import torch
import triton
import triton.language as tl

_BLOCK = 2048


def rank_blocks(
    logits: torch.Tensor, width: int, rows: torch.Tensor, keys: torch.Tensor, settings: torch.Tensor, count: int
) -> torch.Tensor:
    """For each draw: its row, its key as int64, and its `settings` (temperature, sharpness, the lowest logit allowed).

    Returns [draws, blocks, 1 + 2 * count]: the sum of exp(sharpness * (score - the block's best)), the block's best
    scores, and their tokens. Only the first `width` tokens take part.
    """
    blocks = triton.cdiv(width, _BLOCK)
    result = logits.new_empty((len(rows), blocks, 1 + 2 * count), dtype=torch.float32)
    _rank[len(rows), blocks](
        logits, rows, keys, settings, result, count, STRIDE=logits.stride(0), WIDTH=width, BLOCK=_BLOCK
    )
    return result


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["rows", "keys"])
def _rank(logits, rows, keys, settings, result, count, STRIDE: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    draw, block = tl.program_id(0), tl.program_id(1)
    tokens = block * BLOCK + tl.arange(0, BLOCK)
    temperature = tl.load(settings + 3 * draw)
    inverse_temperature, floor = tl.load(settings + 3 * draw + 1), tl.load(settings + 3 * draw + 2)
    scores = tl.load(logits + tl.load(rows + draw) * STRIDE + tokens, tokens < WIDTH, other=0).to(tl.float32)
    scores = tl.where((tokens >= WIDTH) | (scores < floor) | (scores != scores), -float("inf"), scores)
    if temperature > 0:
        scores = tl.fma(_gumbel(tl.load(keys + draw), tokens), temperature, scores)

    own = result + (draw * tl.num_programs(1) + block) * (1 + 2 * count)
    tl.store(own, tl.sum(tl.exp((scores - tl.maximum(tl.max(scores), -3e38)) * inverse_temperature)))
    for place in range(count):
        best = tl.max(scores)
        token = tl.min(tl.where(scores == best, tokens, WIDTH))
        tl.store(own + 1 + place, best)
        tl.store(own + 1 + count + place, token.to(tl.float32))  # exact below 2 ** 24
        scores = tl.where(tokens == token, -float("inf"), scores)


@triton.jit
def _gumbel(key, tokens):
    hashed = _scramble(_scramble(tokens.to(tl.uint32) ^ key.to(tl.uint32)) + (key >> 32).to(tl.uint32))
    u = tl.minimum(((hashed >> 1).to(tl.float32) + 0.5) / 2**31, 1 - 2**-24)
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u / 5))))  # for -log(1 - u), where 1 - u would round
    return -tl.log(tl.where(u < 1 / 32, series, -tl.log(1 - u)))


@triton.jit
def _scramble(x):
    x = (x ^ (x >> 16)) * 0x7FEB352D
    x = (x ^ (x >> 15)) * 0x846CA68B
    return x ^ (x >> 16)
