"""The kernels between matrix products. Each computes in fp32, and a row's result depends on no other row."""

from typing import Literal, NamedTuple

import torch
import triton
import triton.language as tl

from foredraft.ops.cuda.kernels import launch
from foredraft.ops.protocol import Activation, Norm

_BLOCK = 1024


class Staged(NamedTuple):
    """The input of a linear layer: values * scales."""

    values: torch.Tensor
    scales: torch.Tensor | None
    """A power of two for each row, which brings any activations within fp16's range."""


def stage(x: torch.Tensor, norm: Norm | None, dtype: torch.dtype, width: int) -> Staged:
    """x / sqrt(mean(x ** 2) + eps) * weight for each row of `x`, converted to `dtype` and padded with zeros."""
    if not norm and x.dtype == dtype and x.shape[1] == width and x.is_contiguous():
        return Staged(x, None)
    rows, block = len(x), triton.next_power_of_2(width)
    scales = x.new_empty(rows, dtype=torch.float32) if dtype == torch.float16 else None
    result, block_rows = x.new_empty((rows, width), dtype=dtype), max(1, _BLOCK // block)
    weight, eps = (norm.weight, norm.eps) if norm else (None, 0.0)
    _stage[(triton.cdiv(rows, block_rows),)](
        x, weight, result, scales, rows, x.stride(0), x.shape[1], width, eps,
        BLOCK_ROWS=block_rows, BLOCK=block, num_warps=min(max(4, block // 512), 16), **launch.options(x.device),
    )  # fmt: skip
    return Staged(result, scales)


def apply(
    operation: Literal["scale", "add", "soft_cap"] | Activation,
    x: torch.Tensor,
    y: torch.Tensor | None = None,
    *,
    factor: float = 1.0,
    dtype: torch.dtype = torch.float32,
) -> torch.Tensor:
    """An operation of `Ops`, element by element. For an activation, `x` is the gate and `y` what it gates."""
    x, y = (x, y) if y is None else torch.broadcast_tensors(x, y)
    result = x.new_empty(x.shape, dtype=dtype)
    _apply[(triton.cdiv(x.numel(), _BLOCK),)](
        x, y, result, x.numel(), x.shape[1], *x.stride(), *((0, 0) if y is None else y.stride()), float(factor),
        OPERATION=operation, BLOCK=_BLOCK, **launch.options(x.device),
    )  # fmt: skip
    return result


@triton.jit
def gated(gates, values, ACTIVATION: tl.constexpr):
    """Each `Activation` is some multiple of a sigmoid. GELU's is of 2 * sqrt(2 / pi) * (x + 0.044715 * x ** 3)."""
    if ACTIVATION == "sigmoid":
        return values / (1 + tl.exp(-gates))
    elif ACTIVATION == "clamped_swiglu":
        capped = tl.minimum(gates, 7.0, propagate_nan=tl.PropagateNan.ALL)
        return capped / (1 + tl.exp(-1.702 * capped)) * (tl.clamp(values, -7.0, 7.0) + 1)
    else:
        z = 1.59576912 * (gates + 0.044715 * gates * gates * gates) if ACTIVATION == "gelu_tanh" else gates
        return gates / (1 + tl.exp(-z)) * values


@triton.jit(do_not_specialize=["rows"])
def _stage(
    source, weight, result, scales, rows, stride, width, padded_width, eps,
    BLOCK_ROWS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    row, columns = (tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS))[:, None], tl.arange(0, BLOCK)[None, :]
    if weight is not None:
        weights = tl.load(weight + columns, columns < width, other=0)
    launch.wait_for_inputs(PDL)
    x = tl.load(source + row * stride + columns, (row < rows) & (columns < width), other=0).to(tl.float32)
    if weight is not None:
        x = x * tl.rsqrt(tl.sum(x * x, 1) / width + eps)[:, None] * weights
    if scales is not None:  # The largest value lands between 2 ** 14 and 2 ** 15.
        exponent = tl.maximum(tl.max(tl.abs(x), 1).to(tl.int32, bitcast=True) >> 23 & 0xFF, 32)[:, None]
        x *= (268 - exponent << 23).to(tl.float32, bitcast=True)
        tl.store(scales + row, (exponent - 14 << 23).to(tl.float32, bitcast=True), row < rows)
    tl.store(result + row * padded_width + columns, x, (row < rows) & (columns < padded_width))


@triton.jit(do_not_specialize=["size"])
def _apply(
    first, second, result, size, width, x_row_stride, x_stride, y_row_stride, y_stride, factor,
    OPERATION: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    row, column = at // width, at % width
    launch.wait_for_inputs(PDL)
    x = tl.load(first + row * x_row_stride + column * x_stride, at < size, other=0).to(tl.float32)
    y = 1.0
    if second is not None:
        y = tl.load(second + row * y_row_stride + column * y_stride, at < size, other=0).to(tl.float32)
    if OPERATION == "scale":
        x *= factor
    elif OPERATION == "add":
        x += y
    elif OPERATION == "soft_cap":
        x = factor * (1 - 2 / (1 + tl.exp(2 * x / factor)))
    else:
        x = gated(x, y, OPERATION)
    tl.store(result + at, x, at < size)
