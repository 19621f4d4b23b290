"""Two `WeightLoader`s that let training run the same model code as inference."""

from collections.abc import Mapping

import torch

from foredraft.models.weights import CheckpointLoader
from foredraft.ops.protocol import Norm
from foredraft.ops.reference.backend import ReferenceBackend
from foredraft.ops.reference.ops import TorchMatrix
from foredraft.train.recipes.teacher import Teacher


class TrainableLoader:
    """Builds a model's weights from the tensors that are being learnt, so that gradients reach them."""

    def __init__(self, tensors: Mapping[str, torch.Tensor], norm_eps: float) -> None:
        self._tensors = tensors
        self._norm_eps = norm_eps

    def norm(self, name: str, size: int) -> Norm:
        return Norm(self._tensors[f"{name}.weight"], self._norm_eps)

    def matrix(
        self, names: dict[str, int], inputs: int, *, bias: bool = False, gated: bool = False, exact: bool = False
    ) -> TorchMatrix:
        def stacked(kind: str) -> torch.Tensor:
            parts = [self._tensors[f"{name}.{kind}"] for name in names]
            return torch.cat(parts) if parts[1:] else parts[0]

        return TorchMatrix(stacked("weight"), gated, stacked("bias") if bias else None)


class FrozenLoader:
    """Reads weights from the target's checkpoint onto the training device. They get no gradients."""

    def __init__(self, teacher: Teacher) -> None:
        source = teacher.source
        self._loader = CheckpointLoader(
            source.weights(), ReferenceBackend(), quantize=None, norm_eps=source.config.norm_eps
        )
        self._device, self._dtype = teacher.device, teacher.pointwise.dtype

    def norm(self, name: str, size: int) -> Norm:
        norm = self._loader.norm(name, size)
        return Norm(norm.weight.to(self._device, torch.float32), norm.eps)

    def matrix(
        self, names: dict[str, int], inputs: int, *, bias: bool = False, gated: bool = False, exact: bool = False
    ) -> TorchMatrix:
        read = self._loader.matrix(names, inputs, bias=bias, gated=gated)
        assert isinstance(read, TorchMatrix)
        added = None if read.bias is None else read.bias.to(self._device)
        return TorchMatrix(read.weight.to(self._device, self._dtype), gated, added)
