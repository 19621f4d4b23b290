"""What lies between matrix products. Each computes in fp32, and a row's result depends on no other row."""

import torch
import triton
import triton.language as tl

from foredraft.ops.protocol import Activation, Norm

_GATE_BLOCK = 1024


def rms_norm(x: torch.Tensor, norm: Norm, dtype: torch.dtype) -> torch.Tensor:
    result = torch.empty_like(x, dtype=dtype)
    block = triton.next_power_of_2(x.shape[1])
    warps = 8 if block >= 2048 else 4
    _rms_norm[(len(x),)](x, norm.weight, result, EPS=norm.eps, WIDTH=x.shape[1], BLOCK=block, num_warps=warps)
    return result


def gate(both: torch.Tensor, activation: Activation) -> torch.Tensor:
    """activation(the left half) * the right half."""
    rows, width = len(both), both.shape[1] // 2
    result = both.new_empty((rows, width))
    _gate[rows, triton.cdiv(width, _GATE_BLOCK)](
        both, result, WIDTH=width, BLOCK=_GATE_BLOCK, GELU=activation == "gelu_tanh"
    )
    return result


@triton.jit
def _rms_norm(source, weight, result, EPS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    at, filled = tl.program_id(0) * WIDTH + columns, columns < WIDTH
    x = tl.load(source + at, filled, other=0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(x * x) / WIDTH + EPS)
    tl.store(result + at, x * scale * tl.load(weight + columns, filled, other=0), filled)


@triton.jit
def _gate(both, result, WIDTH: tl.constexpr, BLOCK: tl.constexpr, GELU: tl.constexpr):
    row, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at, filled = both + row * 2 * WIDTH + columns, columns < WIDTH
    x = tl.load(at, filled, other=0).to(tl.float32)
    up = tl.load(at + WIDTH, filled, other=0).to(tl.float32)
    z = 1.59576912 * (x + 0.044715 * x * x * x) if GELU else x  # both activations are x * sigmoid(z)
    tl.store(result + row * WIDTH + columns, x / (1 + tl.exp(-z)) * up, filled)
