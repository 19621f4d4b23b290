"""A row-invariant linear layer. cuBLAS picks its order of summation by the number of rows; this has only one."""

import torch
import triton
import triton.language as tl

_ROWS, _OUTPUTS = 64, 32  # in a tile. A layer of 4,096 outputs then has a program for nearly every multiprocessor.
_STEP_BYTES = 256


def linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """As `torch.nn.functional.linear`, with the result in fp32."""
    if x.is_cpu and x.dtype == torch.bfloat16:  # which Triton's interpreter cannot multiply
        x, weight = x.float(), weight.float()
    rows, (outputs, inputs) = len(x), weight.shape
    result = x.new_empty((rows, outputs), dtype=torch.float32)
    _linear[triton.cdiv(rows, _ROWS), triton.cdiv(outputs, _OUTPUTS)](
        x,
        weight,
        bias,
        result,
        rows,
        OUTPUTS=outputs,
        INPUTS=inputs,
        TALL=_ROWS,
        WIDE=_OUTPUTS,
        STEP=_STEP_BYTES // weight.itemsize,
        num_stages=4,
    )
    return result


@triton.jit(do_not_specialize=["rows"])
def _linear(
    x, weight, bias, result, rows,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, TALL: tl.constexpr, WIDE: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    row = (tl.program_id(0) * TALL + tl.arange(0, TALL)).to(tl.int64)[:, None]
    output = (tl.program_id(1) * WIDE + tl.arange(0, WIDE)).to(tl.int64)[None, :]
    total = tl.full([TALL, WIDE], 0, tl.float32)
    for start in range(0, INPUTS, STEP):
        inputs = start + tl.arange(0, STEP)
        left = tl.load(x + row * INPUTS + inputs[None, :], (row < rows) & (inputs < INPUTS)[None, :], other=0)
        filled = (output < OUTPUTS) & (inputs < INPUTS)[:, None]
        right = tl.load(weight + output * INPUTS + inputs[:, None], filled, other=0)
        total = tl.dot(left, right, total, input_precision="ieee")
    if bias is not None:
        total += tl.load(bias + output, output < OUTPUTS, other=0).to(tl.float32)
    tl.store(result + row * OUTPUTS + output, total, (row < rows) & (output < OUTPUTS))
