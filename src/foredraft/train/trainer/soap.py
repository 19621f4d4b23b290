"""The optimiser: Adam in the eigenbasis of each matrix's gradients (SOAP; Vyas et al., arXiv 2409.11321).

This is the one-sided form, which rotates only a matrix's shorter side. For a gradient G [long, short], the basis Q
holds the eigenvectors of a running mean of GᵀG, and the update is Adam(G Q) Qᵀ. That is about a tenth of a step's time
at a width of 576, and a third at 2,048.
"""

from collections.abc import Iterable

import torch

_MOMENTUM, _SECOND_MOMENTUM, _BASIS_MOMENTUM = 0.9, 0.98, 0.95
_REFRESH_STEPS = 24
_WEIGHT_DECAY = 0.05
_VECTOR_RATE = 4.0  # Vectors get a higher learning rate, since norm weights are far larger than matrix entries.


class Soap:
    """SOAP for matrices and plain Adam for vectors. The tensors in `state` and the step number are its whole state."""

    def __init__(self, parameters: Iterable[tuple[str, torch.nn.Parameter]], product_dtype: torch.dtype) -> None:
        self._parameters = {name: parameter for name, parameter in parameters if parameter.requires_grad}
        self._dtype = product_dtype
        self.state: dict[str, torch.Tensor] = {}
        for name, parameter in self._parameters.items():
            tall = _tall(parameter.detach())
            self.state[f"{name}.mean"], self.state[f"{name}.square"] = (tall.new_zeros(tall.shape) for _ in range(2))
            if tall.ndim == 2:
                self.state[f"{name}.basis"] = torch.eye(tall.shape[1], device=tall.device)
                self.state[f"{name}.covariance"] = torch.zeros_like(self.state[f"{name}.basis"])

    @torch.no_grad()
    def step(self, step: int, rate: float) -> None:
        """Updates the parameters at learning rate `rate`, and clears their gradients. `step` counts from 1."""
        size = rate * (1 - _SECOND_MOMENTUM**step) ** 0.5 / (1 - _MOMENTUM**step)
        for name, parameter in self._parameters.items():
            assert parameter.grad is not None
            gradient, parameter.grad = _tall(parameter.grad), None
            mean, square = self.state[f"{name}.mean"], self.state[f"{name}.square"]
            if gradient.ndim == 2:
                gradient = gradient.to(self._dtype)
                self.state[f"{name}.covariance"].lerp_((gradient.T @ gradient).float(), 1 - _BASIS_MOMENTUM)
                if step % _REFRESH_STEPS == 0 or step in (1, 4, 10):
                    self._refresh(name)
                basis = self.state[f"{name}.basis"].to(self._dtype)
                gradient = (gradient @ basis).float()
            mean.lerp_(gradient, 1 - _MOMENTUM)
            square.mul_(_SECOND_MOMENTUM).addcmul_(gradient, gradient, value=1 - _SECOND_MOMENTUM)
            change = mean / square.sqrt().add_(1e-12)
            if change.ndim == 2:
                change = change.to(self._dtype)
                change = change @ basis.T if _is_tall(parameter) else basis @ change.T
                parameter.mul_(1 - rate * _WEIGHT_DECAY)
            parameter.add_(change, alpha=-size * (1 if change.ndim == 2 else _VECTOR_RATE))

    def _refresh(self, name: str) -> None:
        """Recomputes a matrix's eigenbasis, and rotates Adam's moments into the new one."""
        mean, square, basis, covariance = (
            self.state[f"{name}.{part}"] for part in ("mean", "square", "basis", "covariance")
        )
        scaled = covariance / covariance.trace().clamp_min(1e-30) + 1e-8 * torch.eye(len(basis), device=basis.device)
        latest = torch.linalg.eigh(scaled)[1]
        rotation = (basis.T @ latest).to(self._dtype)
        mean.copy_(mean.to(self._dtype) @ rotation)
        square.copy_(square.to(self._dtype) @ rotation.square())
        basis.copy_(latest)


def _is_tall(tensor: torch.Tensor) -> bool:
    return tensor.ndim < 2 or tensor.shape[0] >= tensor.shape[1]


def _tall(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if _is_tall(tensor) else tensor.T
