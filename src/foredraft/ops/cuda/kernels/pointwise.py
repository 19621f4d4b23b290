"""The kernels between matrix products. Each computes in fp32, and a row's result depends on no other row."""

import torch
import triton
import triton.language as tl

from foredraft.ops.cuda.kernels import pdl
from foredraft.ops.protocol import Activation, Norm

_GATE_BLOCK = 1024


def rms_norm(x: torch.Tensor, norm: Norm, dtype: torch.dtype) -> torch.Tensor:
    """x / sqrt(mean(x ** 2) + eps) * weight for each row of `x` [rows, width], converted to `dtype`."""
    result = torch.empty_like(x, dtype=dtype)
    block = triton.next_power_of_2(x.shape[1])
    options = {"num_warps": 8 if block >= 2048 else 4} | pdl.options(x.device)
    _rms_norm[(len(x),)](x, norm.weight, result, EPS=norm.eps, WIDTH=x.shape[1], BLOCK=block, **options)
    return result


def gate(both: torch.Tensor, activation: Activation) -> torch.Tensor:
    """activation(gate) * up, where `both` [rows, 2 * width] is the gate projection followed by the up projection."""
    rows, width = len(both), both.shape[1] // 2
    result = both.new_empty((rows, width))
    _gate[rows, triton.cdiv(width, _GATE_BLOCK)](both, result, WIDTH=width, BLOCK=_GATE_BLOCK, ACTIVATION=activation)
    return result


@triton.jit
def activate(x, ACTIVATION: tl.constexpr):
    """SiLU is x * sigmoid(x). GELU's tanh form is x * sigmoid(2 * sqrt(2 / pi) * (x + 0.044715 * x ** 3))."""
    z = 1.59576912 * (x + 0.044715 * x * x * x) if ACTIVATION == "gelu_tanh" else x
    return x / (1 + tl.exp(-z))


@triton.jit
def _rms_norm(source, weight, result, EPS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    at, mask = tl.program_id(0) * WIDTH + columns, columns < WIDTH
    weights = tl.load(weight + columns, mask, other=0)
    pdl.wait_for_inputs(PDL)
    x = tl.load(source + at, mask, other=0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(x * x) / WIDTH + EPS)
    tl.store(result + at, x * scale * weights, mask)


@triton.jit
def _gate(both, result, WIDTH: tl.constexpr, BLOCK: tl.constexpr, ACTIVATION: tl.constexpr):
    row, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at, mask = both + row * 2 * WIDTH + columns, columns < WIDTH
    x = tl.load(at, mask, other=0).to(tl.float32)
    up = tl.load(at + WIDTH, mask, other=0).to(tl.float32)
    tl.store(result + row * WIDTH + columns, activate(x, ACTIVATION) * up, mask)
