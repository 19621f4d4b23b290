"""A linear layer with its bias, gate and residual in one kernel, for every type of weights and for experts too.

The weights are the left operand of each product, so quantised ones go from registers to the tensor cores, and 16 rows
fill a tile. A row's result does not depend on the other rows of the pass; `tiles` says why.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from foredraft.ops.cuda import formats, tiles
from foredraft.ops.cuda.kernels import launch
from foredraft.ops.cuda.kernels.dequantize import PANEL, PLANE, PLANES, STEP, first_records, plane
from foredraft.ops.cuda.kernels.pointwise import Staged, gated
from foredraft.ops.cuda.matrix import CudaMatrix
from foredraft.ops.protocol import Activation


class Jobs(NamedTuple):
    """The pairs of a row and one of its experts, sorted into jobs that each fill a tile with one expert's pairs."""

    used: torch.Tensor
    """The number of jobs."""
    experts: torch.Tensor
    """[most jobs]"""
    pairs: torch.Tensor
    """[most jobs, a tile's rows]: row * top_k + rank, or -1."""
    expert_count: int
    top_k: int


def product_of(matrix: CudaMatrix, experts: int = 1, top_k: int = 1) -> tiles.Product:
    return tiles.Product(matrix.height // experts * top_k, matrix.padded_inputs, matrix.format, matrix.input_dtype)


def linear(
    x: Staged,
    matrix: CudaMatrix,
    arrivals: torch.Tensor,
    *,
    activation: Activation = "silu",
    residual: torch.Tensor | None = None,
    blocks: torch.Tensor | None = None,
    jobs: Jobs | None = None,
    tile: tiles.Tile | None = None,
) -> torch.Tensor:
    """residual + x @ weights.T + bias in fp32. `arrivals` is `tiles.MOST_ARRIVALS` int32 zeros, and is left as zeros.

    With `blocks`, the outputs are only those blocks', side by side. With `jobs`, the result has a row for each pair.
    A gated matrix then takes a row of `x` for all of that row's pairs, and any other matrix a row for each pair.
    """
    (values, x_scales), arrays, device = x, matrix.arrays, arrivals.device
    fan_out = jobs.top_k if jobs and matrix.gated else 1
    rows, height = len(values) * fan_out, matrix.height // (jobs.expert_count if jobs else 1)
    outputs = height if blocks is None else len(blocks) * formats.PANEL
    product = product_of(matrix, jobs.expert_count, jobs.top_k) if jobs else product_of(matrix)
    tile = tile or tiles.choose_tile(product, jobs.pairs.shape[1] if jobs else rows, tiles.shared_bytes(device))
    assert not jobs or tile.rows == jobs.pairs.shape[1]
    grid = len(jobs.experts) if jobs else triton.cdiv(rows, tile.rows), triton.cdiv(outputs, tile.outputs)
    splits, split_inputs = tiles.choose_splits(product)
    apart = splits > 1 and grid[0] * grid[1] < tiles.MOST_ARRIVALS

    # Only another linear layer reads what a gate gives, and bf16 has the range that it needs.
    is_rounded = matrix.gated and residual is None and matrix.input_dtype == torch.bfloat16
    result = values.new_empty(
        (rows, outputs // (1 + matrix.gated)), dtype=values.dtype if is_rounded else torch.float32
    )
    partials = values.new_empty((splits, rows, outputs), dtype=torch.float32) if apart else None
    if values.is_cpu and values.dtype == torch.bfloat16:  # Triton's interpreter cannot multiply bf16.
        values, arrays = values.float(), [arrays[0].float()]
    _linear[*grid, splits if apart else 1](
        values, x_scales, *arrays, *[None] * (4 - len(arrays)), matrix.bias, residual, result, partials, arrivals,
        blocks, *(jobs[:3] if jobs else [None] * 3), rows, outputs, height, matrix.padded_inputs,
        split_inputs // tile.inputs,
        FORMAT=matrix.format, GATE=activation if matrix.gated else None, SPLITS=splits, FAN_OUT=fan_out,
        WHOLE_STEPS=product.inputs % tile.inputs == 0,
        BLOCK_ROWS=tile.rows, BLOCK_OUTPUTS=tile.outputs, BLOCK_INPUTS=tile.inputs,
        num_stages=tile.stages, num_warps=tile.warps, **launch.options(device), **launch.ALL_REGISTERS,
    )  # fmt: skip
    return result


@triton.jit(do_not_specialize=["rows", "split_steps"])
def _linear(
    x, x_scales, weights, high, scales, factors, bias, residual, result, partials, arrivals,
    blocks, job_count, job_experts, job_pairs, rows, outputs, height, inputs, split_steps,
    FORMAT: tl.constexpr, GATE: tl.constexpr, SPLITS: tl.constexpr, FAN_OUT: tl.constexpr, WHOLE_STEPS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_OUTPUTS: tl.constexpr, BLOCK_INPUTS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A program takes a tile of rows, a tile of outputs, and one split if there are `partials` or else all of them."""
    row = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    output = tl.program_id(1) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)
    launch.wait_for_inputs(PDL)

    # Rows and outputs beyond the last repeat another, which saves a mask in the loop. They are never stored.
    weight_row = output
    if blocks is not None:
        block = tl.load(blocks + output // PANEL, output < outputs, other=-1)
        if tl.max(block) < 0:
            return
        weight_row = tl.maximum(block, 0) * PANEL + output % PANEL
    weight_row = tl.minimum(weight_row, height - 1)
    if job_count is not None:
        if tl.program_id(0) >= tl.load(job_count):
            return
        row = tl.load(job_pairs + row)
        weight_row += tl.load(job_experts + tl.program_id(0)) * height
    present = (row >= 0) & (row < rows)
    source = tl.where(present, row, 0) // FAN_OUT

    x += source[None, :] * inputs
    steps = tl.cdiv(inputs, BLOCK_INPUTS)
    first, end = tl.program_id(2) * split_steps, steps
    if partials is not None:
        end = tl.minimum(first + split_steps, steps)
    total = tl.zeros([BLOCK_OUTPUTS, BLOCK_ROWS], tl.float32)
    earlier = total
    tl.assume(first < end)  # Without this, ptxas would run Hopper's products one at a time.
    for step in range(first, end):
        if FORMAT is None:
            columns = step * BLOCK_INPUTS + tl.arange(0, BLOCK_INPUTS)
            inside = (columns < inputs) | WHOLE_STEPS
            left = tl.load(weights + weight_row[:, None].to(tl.int64) * inputs + columns, inside[None, :], other=0)
            total = tl.dot(left, tl.load(x + columns[:, None], inside[:, None], other=0), total, input_precision="ieee")
        else:
            records = first_records(weight_row, steps) + step * PANEL
            for index in tl.static_range(PLANES):
                right = tl.load(x + (tl.arange(0, PLANE) + step * STEP + index * PLANE)[:, None])
                total = tl.dot(plane(weights, high, scales, records, index, FORMAT), right, total)
        if SPLITS > 1 and partials is None:
            # Setting the total to zero would have the same effect as leaving out the assumption above.
            finished = tl.where((step + 1) % split_steps == 0, total, 0.0)
            earlier, total = earlier + finished, total - finished

    if partials is not None:  # The program that arrives last adds the splits.
        partials += row[None, :] * outputs + output[:, None]
        mask = present[None, :] & (output < outputs)[:, None]
        tl.store(partials + tl.program_id(2) * rows * outputs, total, mask)
        tl.debug_barrier()
        arrived = arrivals + tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
        if tl.atomic_add(arrived, 1, sem="acq_rel") < SPLITS - 1:
            return
        tl.store(arrived, 0)
        total = earlier
        for split in tl.range(SPLITS, loop_unroll_factor=SPLITS if BLOCK_ROWS < 64 else 1):
            total += tl.load(partials + split * rows * outputs, mask, other=0, cache_modifier=".cg")
    elif SPLITS > 1:
        total += earlier

    if factors is not None:
        total *= tl.load(factors + weight_row)[:, None]
    if x_scales is not None:
        total *= tl.load(x_scales + source)[None, :]
    if bias is not None:
        total += tl.load(bias + weight_row)[:, None]
    _store(tl.trans(total), residual, result, row, present, outputs, GATE)


@triton.jit
def _store(y, residual, result, row, present, outputs, GATE: tl.constexpr):
    """Finish and store a tile [rows, outputs]."""
    if GATE is not None:
        gates, values = tl.split(tl.reshape(y, [y.shape[0], y.shape[1] // 2, 2]))
        y, outputs = gated(gates, values, GATE), outputs // 2
    column = (tl.program_id(1) * y.shape[1] + tl.arange(0, y.shape[1]))[None, :]
    at, mask = row[:, None].to(tl.int64) * outputs + column, present[:, None] & (column < outputs)
    if residual is not None:
        y += tl.load(residual + at, mask, other=0).to(tl.float32)
    tl.store(result + at, y, mask)
