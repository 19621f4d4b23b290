"""The optimiser: Adam in the eigenbasis of each matrix's gradients (SOAP; Vyas et al., arXiv 2409.11321).

This is the one-sided form, which rotates only a matrix's shorter side. For a gradient G [long, short], the basis Q
holds the eigenvectors of a running mean of GᵀG, and the update is Adam(G Q) Qᵀ. A side longer than 1,024 is cut into
blocks with a basis each, as in Shampoo, so the time and the memory for each weight stop growing with the width.
"""

from collections.abc import Callable, Iterable

import torch

from foredraft.ops.reference.ops import Pointwise

_MOMENTUM, _SECOND_MOMENTUM, _BASIS_MOMENTUM = 0.9, 0.98, 0.92
# The covariance takes in every second gradient, and the basis follows it every 48 steps. At first both are more often.
_COVARIANCE_STEPS, _REFRESH_STEPS, _FIRST_REFRESHES = 2, 48, (1, 2, 4, 8, 16, 32)
_WEIGHT_DECAY = 0.05
_VECTOR_RATE = 4.0  # Vectors get a higher learning rate, since norm weights are far larger than matrix entries.
_WIDEST = 1024
_PARTS = "mean", "square", "basis", "covariance"


class Soap:
    """SOAP for matrices and plain Adam for vectors. The tensors in `state` and the step number are its whole state.

    A matrix has Adam's moments as [blocks, long, width], and a basis and a covariance as [blocks, width, width]. All
    but the covariance are in the type of the matmuls. The covariance is that of the rotated gradients. It is nearly
    diagonal, so rounding does not drown its small eigenvalues.
    """

    def __init__(self, parameters: Iterable[tuple[str, torch.nn.Parameter]], pointwise: Pointwise) -> None:
        self._parameters = {name: parameter for name, parameter in parameters if parameter.requires_grad}
        self._dtype, self._adam = pointwise.dtype, pointwise.fuse(_adam)
        self.state: dict[str, torch.Tensor] = {}
        for name, parameter in self._parameters.items():
            like = _blocks(parameter.detach()).to(self._dtype) if parameter.ndim == 2 else parameter.detach()
            parts = [like.new_zeros(like.shape) for _ in range(2)]
            if parameter.ndim == 2:
                basis = torch.eye(like.shape[2], device=like.device).repeat(len(like), 1, 1)
                parts += [basis.to(self._dtype), torch.zeros_like(basis)]
            self.state |= {f"{name}.{part}": tensor for part, tensor in zip(_PARTS, parts, strict=False)}

    @torch.no_grad()
    def step(self, step: int, rate: float) -> None:
        """Updates the parameters at learning rate `rate`, and clears their gradients. `step` counts from 1."""
        size = rate * (1 - _SECOND_MOMENTUM**step) ** 0.5 / (1 - _MOMENTUM**step)
        for name, parameter in self._parameters.items():
            assert parameter.grad is not None
            gradient, parameter.grad = parameter.grad, None
            if parameter.ndim < 2:
                parameter.add_(_adam(gradient, *self._parts(name)), alpha=-size * _VECTOR_RATE)
                continue
            gradient, (mean, square, basis, covariance) = _blocks(gradient.to(self._dtype)), self._parts(name)
            rotated = gradient @ basis
            if step % _COVARIANCE_STEPS == 0 or step in _FIRST_REFRESHES:
                covariance.lerp_((rotated.mT @ rotated).float(), 1 - _BASIS_MOMENTUM)
            if step % _REFRESH_STEPS == 0 or step in _FIRST_REFRESHES:
                _refresh(mean, square, basis, covariance)
                rotated = gradient @ basis
            change = self._adam(rotated.flatten(), mean.flatten(), square.flatten()).view_as(mean)
            change = change @ basis.mT if _is_tall(parameter) else (basis @ change.mT).mT
            _blocks(parameter.mul_(1 - rate * _WEIGHT_DECAY)).add_(change, alpha=-size)

    def load(self, read: Callable[[str], torch.Tensor]) -> None:
        """Restores the state from its saved tensors."""
        for name in self._parameters:
            parts = self._parts(name)
            saved = [read(f"{name}.{part}") for part in _PARTS[: len(parts)]]
            if saved[-1].ndim == 2:  # The state has one basis for the whole matrix, as format 1 does.
                saved = _in_blocks(*saved, blocks=len(parts[0]))
            for part, tensor in zip(parts, saved, strict=True):
                part.copy_(tensor)

    def _parts(self, name: str) -> list[torch.Tensor]:
        return [self.state[key] for part in _PARTS if (key := f"{name}.{part}") in self.state]


def _adam(gradient: torch.Tensor, mean: torch.Tensor, square: torch.Tensor) -> torch.Tensor:
    """Updates the moments, and returns the direction of the step."""
    mean.lerp_(gradient, 1 - _MOMENTUM)
    square.lerp_(gradient.square(), 1 - _SECOND_MOMENTUM)
    return mean / square.sqrt().add_(1e-12)


def _refresh(mean: torch.Tensor, square: torch.Tensor, basis: torch.Tensor, covariance: torch.Tensor) -> None:
    """Moves the bases towards the eigenvectors by one power iteration, and rotates the other state with them.

    Unlike an eigendecomposition, that does not wait for the device.
    """
    variances, earlier = covariance.diagonal(dim1=1, dim2=2), basis.float()
    power = earlier @ (covariance / variances.sum(1).clamp_min(1e-30)[:, None, None]) + 1e-8 * earlier
    largest_first = variances.argsort(descending=True)[:, None].expand_as(power)
    latest = torch.linalg.qr(power.gather(2, largest_first)).Q.to(basis.dtype)
    rotation = earlier.mT @ latest.float()
    covariance.copy_(rotation.mT @ covariance @ rotation)
    rotation = rotation.to(mean.dtype)
    mean.copy_(mean @ rotation)
    square.copy_(square @ rotation.square())
    basis.copy_(latest)


def _in_blocks(*saved: torch.Tensor, blocks: int) -> list[torch.Tensor]:
    """Converts a matrix's state with one whole basis to so many blocks."""
    mean, square, basis, covariance = saved
    width = len(basis) // blocks
    covariance = torch.stack([covariance[at : at + width, at : at + width] for at in range(0, len(basis), width)])
    variances, latest = torch.linalg.eigh(covariance.double())
    rotation = torch.unflatten(basis, 0, (blocks, width)).mT @ latest.float()
    return [mean @ rotation, square @ rotation.square(), latest, variances.diag_embed()]


def _is_tall(matrix: torch.Tensor) -> bool:
    return matrix.shape[0] >= matrix.shape[1]


def _blocks(matrix: torch.Tensor) -> torch.Tensor:
    """A view [blocks, long, width] of a matrix, whose short side is cut into as few equal blocks as will do."""
    tall = matrix if _is_tall(matrix) else matrix.T
    short = tall.shape[1]
    blocks = next(count for count in range(-(-short // _WIDEST), short + 1) if short % count == 0)
    return torch.unflatten(tall, 1, (blocks, -1)).transpose(0, 1)
