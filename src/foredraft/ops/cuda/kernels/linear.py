"""A linear layer with its bias, gate and residual in one kernel, for passes that are bound by reading the weights.

Each output is summed by one program, from the first input to the last. With a fixed tile, a row's result therefore does
not depend on the other rows of the pass. cuBLAS, in contrast, picks its order of summation by the number of rows.
"""

from dataclasses import dataclass
from functools import cache

import torch
import triton
import triton.language as tl

from foredraft.ops.cuda.kernels import pdl
from foredraft.ops.cuda.kernels.pointwise import activate
from foredraft.ops.protocol import Activation

MAX_FAST_ROWS = 64
"""Beyond this many rows cuBLAS is faster."""

_MIN_PROGRAMS = 96  # A tile is made narrower until a layer has this many, to keep most multiprocessors busy.
_PIPELINE_BYTES = 192 << 10  # A program uses at most this much shared memory.
_LEAST_SHARED_BYTES = 99 << 10  # Every GPU of compute capability 8.0 or later gives a program this much.
_MIN_STAGES = 3
_MAX_STAGES = 6


@dataclass(frozen=True)
class Tile:
    """The block of rows and outputs that a program computes, and how many inputs it reads in each step."""

    rows: int
    outputs: int
    inputs: int
    stages: int
    """The depth of the pipeline of loads, which shared memory holds."""


def linear(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    gate: Activation | None,
    residual: torch.Tensor | None,
    *,
    row_invariant: bool,
) -> torch.Tensor:
    """residual + x @ weight.T + bias in fp32, for `x` [rows, inputs] and `weight` [outputs, inputs] of one type.

    With a `gate`, `weight` is the gate projection above the up projection, and the product is gate(first) * second.
    Only another linear layer reads that, so without a residual it is rounded to the type of the weights.
    """
    rows, inputs, matrices = len(x), weight.shape[1], 2 if gate else 1
    outputs = len(weight) // matrices
    result = x.new_empty((rows, outputs), dtype=weight.dtype if gate and residual is None else torch.float32)
    if x.is_cpu and x.dtype == torch.bfloat16:  # Triton's interpreter cannot multiply bf16.
        x, weight = x.float(), weight.float()
    tile_rows = MAX_FAST_ROWS if row_invariant else max(16, triton.next_power_of_2(rows))
    tile = choose_tile(tile_rows, outputs, inputs, matrices, weight.itemsize, x.device)
    _linear[triton.cdiv(rows, tile.rows), triton.cdiv(outputs, tile.outputs)](
        x,
        weight,
        bias,
        residual,
        result,
        rows,
        OUTPUTS=outputs,
        INPUTS=inputs,
        GATE=gate,
        BLOCK_ROWS=tile.rows,
        BLOCK_OUTPUTS=tile.outputs,
        BLOCK_INPUTS=tile.inputs,
        num_stages=tile.stages,
        **pdl.options(x.device),
    )
    return result


@cache
def choose_tile(rows: int, outputs: int, inputs: int, matrices: int, itemsize: int, device: torch.device) -> Tile:
    """A tile whose pipeline fills most of a multiprocessor's shared memory. It follows timings on an H100.

    That keeps enough loads in flight to use the memory's bandwidth. It also spreads the programs one to a
    multiprocessor, where smaller ones that start early under PDL would crowd onto the few that are free.
    """
    shared = _LEAST_SHARED_BYTES
    if device.type == "cuda":
        properties = triton.runtime.driver.active.utils.get_device_properties(device.index)
        shared = min(_PIPELINE_BYTES, properties["max_shared_mem"])
    width = next((width for width in (64, 32) if outputs >= _MIN_PROGRAMS * width), 16)
    step = max(16, min(512 // itemsize // matrices, triton.next_power_of_2(inputs)))
    while (stages := shared // ((rows + matrices * width) * step * itemsize)) < _MIN_STAGES:
        step //= 2
    return Tile(rows, width, step, min(stages, _MAX_STAGES))


@triton.jit(do_not_specialize=["rows"])
def _linear(
    x, weight, bias, residual, result, rows,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, GATE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_OUTPUTS: tl.constexpr, BLOCK_INPUTS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    row = (tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)).to(tl.int64)[:, None]
    output = tl.program_id(1) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)
    # Outputs beyond the last one repeat it, which saves a mask in the loop. They are never stored.
    weight_rows = weight + tl.minimum(output, OUTPUTS - 1).to(tl.int64)[:, None] * INPUTS
    pdl.wait_for_inputs(PDL)

    total = tl.full([BLOCK_ROWS, BLOCK_OUTPUTS], 0, tl.float32)
    up = total
    for start in range(0, INPUTS, BLOCK_INPUTS):
        columns = start + tl.arange(0, BLOCK_INPUTS)[None, :]
        inside = (columns < INPUTS) | (INPUTS % BLOCK_INPUTS == 0)
        left = tl.load(x + row * INPUTS + columns, (row < rows) & inside, other=0)
        right = tl.load(weight_rows + columns, inside, other=0)
        total = tl.dot(left, tl.trans(right), total, input_precision="ieee")
        if GATE is not None:
            right = tl.load(weight_rows + OUTPUTS * INPUTS + columns, inside, other=0)
            up = tl.dot(left, tl.trans(right), up, input_precision="ieee")

    if bias is not None:
        total += tl.load(bias + output, output < OUTPUTS, other=0).to(tl.float32)[None, :]
        if GATE is not None:
            up += tl.load(bias + OUTPUTS + output, output < OUTPUTS, other=0).to(tl.float32)[None, :]
    if GATE is not None:
        total = activate(total, GATE) * up
    at, mask = row * OUTPUTS + output[None, :], (row < rows) & (output < OUTPUTS)[None, :]
    if residual is not None:
        total += tl.load(residual + at, mask, other=0).to(tl.float32)
    tl.store(result + at, total, mask)
