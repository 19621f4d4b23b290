"""The kernels around the experts' linear layers: choosing the experts, sorting the rows by them, and adding up."""

import torch
import triton
import triton.language as tl

from foredraft.ops.cuda.kernels import launch
from foredraft.ops.cuda.kernels.linear import Jobs

_BLOCK = 1024


def route(
    logits: torch.Tensor, scales: torch.Tensor | None, top_k: int, job_rows: int, *, renormalize: bool
) -> tuple[Jobs, torch.Tensor]:
    """The jobs for router logits [rows, experts], with `job_rows` pairs at most, and each pair's weight."""
    (rows, experts), options = logits.shape, launch.options(logits.device)
    chosen, weights = logits.new_empty((rows, top_k), dtype=torch.int32), logits.new_empty((rows, top_k))
    pairs, block = rows * top_k, triton.next_power_of_2(experts)
    most, block_rows = min(pairs, experts + (pairs - experts) // job_rows), max(1, 256 // block)
    jobs = Jobs(chosen.new_empty(1), chosen.new_empty(most), chosen.new_empty((most, job_rows)), experts, top_k)
    _choose[(triton.cdiv(rows, block_rows),)](
        logits, scales, chosen, weights, jobs.used, rows, logits.stride(0), experts,
        TOP_K=top_k, RENORMALIZE=renormalize, BLOCK_ROWS=block_rows, BLOCK=block,
        BLOCK_K=triton.next_power_of_2(top_k), num_warps=1, **options,
    )  # fmt: skip
    _sort[(experts,)](chosen, *jobs[:3], pairs, JOB_ROWS=job_rows, BLOCK=_BLOCK, **options)
    return jobs, weights


def combine(results: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """The sum of each row's results [rows * top_k, width] times its weights [rows, top_k], in the order of rank."""
    (rows, top_k), width = weights.shape, results.shape[1]
    total = results.new_empty((rows, width))
    _combine[(triton.cdiv(rows * width, _BLOCK),)](
        results, weights, total, rows * width, width, TOP_K=top_k, BLOCK=_BLOCK, **launch.options(total.device)
    )
    return total


@triton.jit(do_not_specialize=["rows"])
def _choose(
    logits, scales, chosen, weights, job_count, rows, stride, experts, TOP_K: tl.constexpr, RENORMALIZE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK: tl.constexpr, BLOCK_K: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """The first expert wins a tie, and NaN loses."""
    row = (tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS))[:, None]
    expert, rank = tl.arange(0, BLOCK)[None, :], tl.arange(0, BLOCK_K)[None, :]
    launch.wait_for_inputs(PDL)
    tl.store(job_count, 0)
    scores = tl.load(logits + row * stride + expert, (row < rows) & (expert < experts), other=0)
    scores = tl.where(expert < experts, tl.where(scores > -3e38, scores, -3e38), -float("inf"))
    highest = tl.max(scores, 1)[:, None]
    total = tl.sum(tl.exp(scores - highest), 1)[:, None]
    best, shares = tl.zeros([BLOCK_ROWS, BLOCK_K], tl.int32), tl.zeros([BLOCK_ROWS, BLOCK_K], tl.float32)
    for place in tl.static_range(TOP_K):
        score = tl.max(scores, 1)[:, None]
        winner = tl.min(tl.where(scores == score, expert, BLOCK), 1)[:, None]
        best, shares = tl.where(rank == place, winner, best), tl.where(rank == place, tl.exp(score - highest), shares)
        scores = tl.where(expert == winner, -float("inf"), scores)
    shares /= tl.sum(shares, 1)[:, None] if RENORMALIZE else total
    if scales is not None:
        shares *= tl.load(scales + best)
    tl.store(chosen + row * TOP_K + rank, best, (row < rows) & (rank < TOP_K))
    tl.store(weights + row * TOP_K + rank, shares, (row < rows) & (rank < TOP_K))


@triton.jit(do_not_specialize=["pairs"])
def _sort(
    chosen, job_count, job_experts, job_pairs, pairs, JOB_ROWS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr
):
    """Each program claims the jobs that one expert needs, and fills them. Their order changes no result."""
    expert, offsets, count = tl.program_id(0), tl.arange(0, BLOCK), 0
    launch.wait_for_inputs(PDL)
    for start in range(0, pairs, BLOCK):
        count += tl.sum((tl.load(chosen + start + offsets, start + offsets < pairs, other=-1) == expert).to(tl.int32))
    if count == 0:
        return
    jobs = tl.cdiv(count, JOB_ROWS)
    first = tl.atomic_add(job_count, jobs, sem="relaxed")
    filled = first * JOB_ROWS
    for start in range(0, pairs, BLOCK):
        own = tl.load(chosen + start + offsets, start + offsets < pairs, other=-1) == expert
        place = filled + tl.cumsum(own.to(tl.int32), 0) - 1
        tl.store(job_pairs + place, start + offsets, own)
        tl.store(job_experts + place // JOB_ROWS, expert, own & (place % JOB_ROWS == 0))
        filled += tl.sum(own.to(tl.int32))
    spare = filled + tl.arange(0, JOB_ROWS)
    tl.store(job_pairs + spare, -1, spare < (first + jobs) * JOB_ROWS)


@triton.jit(do_not_specialize=["size"])
def _combine(results, weights, total, size, width, TOP_K: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    pair, column = at // width * TOP_K, at % width
    launch.wait_for_inputs(PDL)
    y = tl.zeros([BLOCK], tl.float32)
    for rank in tl.static_range(TOP_K):
        result = tl.load(results + (pair + rank) * width + column, at < size, other=0)
        y = tl.fma(result, tl.load(weights + pair + rank, at < size, other=0), y)
    tl.store(total + at, y, at < size)
