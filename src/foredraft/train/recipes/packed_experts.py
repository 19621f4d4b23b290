"""A mixture of experts as a few grouped matrix products, so that the host never learns which experts were chosen."""

import torch
from torch.nn import functional

from foredraft.ops.protocol import Activation
from foredraft.ops.reference.ops import Pointwise, TorchMatrix

_ALIGNMENT = 8  # The grouped product takes rows whose width is a multiple of this.


def can_group(x: torch.Tensor, down: TorchMatrix) -> bool:
    """Whether `run_grouped` takes these experts. PyTorch has had the grouped product since 2.10."""
    widths = x.shape[1], down.weight.shape[1]
    return hasattr(functional, "grouped_mm") and not any(width % _ALIGNMENT for width in widths)


def run_grouped(
    x: torch.Tensor,
    chosen: torch.Tensor,
    gate_up: TorchMatrix,
    down: TorchMatrix,
    activation: Activation,
    pointwise: Pointwise,
) -> torch.Tensor:
    """Returns the output [rows, top_k, hidden] of each expert in `chosen` [rows, top_k], for x [rows, hidden]."""
    count, (experts, order) = len(down.weight) // x.shape[1], chosen.flatten().sort()
    ends = torch.searchsorted(experts, torch.arange(count, device=x.device), right=True, out_int32=True)

    def multiply(rows: torch.Tensor, matrix: TorchMatrix) -> torch.Tensor:
        y = functional.grouped_mm(rows, torch.unflatten(matrix.weight, 0, (count, -1)).mT, offs=ends)
        return y if matrix.bias is None else y + matrix.bias.view(count, -1).to(y.dtype)[experts]

    rows = x.index_select(0, order // chosen.shape[1])
    inner = pointwise.gate(torch.cat([multiply(rows, gate_up.share(half, 2)) for half in (0, 1)], 1), activation)
    return multiply(inner, down).index_select(0, order.argsort()).view(*chosen.shape, -1)
