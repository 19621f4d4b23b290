"""Two `WeightLoader`s that let training run the same model code as inference."""

from collections.abc import Mapping

import torch

from foredraft.models.loaders import Projections, WeightLoader
from foredraft.models.source import ModelSource
from foredraft.models.spec import ModelSpec
from foredraft.models.views import with_views
from foredraft.ops.reference.ops import TorchMatrix, to_torch


class TrainableLoader(WeightLoader):
    """Builds a model's weights from the tensors that are being learnt, so that gradients reach them."""

    def __init__(self, spec: ModelSpec, tensors: Mapping[str, torch.Tensor]) -> None:
        super().__init__(spec)
        self._tensors = tensors

    def matrix(
        self, names: Projections, inputs: int, *, bias: bool = False, gated: bool = False, **options: object
    ) -> TorchMatrix:
        def stacked(kind: str, *columns: int) -> torch.Tensor:
            parts = [self.array(f"{name}.{kind}", [size, *columns]) for name, size in names.items()]
            return torch.cat(parts) if parts[1:] else parts[0]

        return TorchMatrix(stacked("weight", inputs), gated, stacked("bias") if bias else None)

    def array(self, name: str, shape: list[int]) -> torch.Tensor:
        return self._tensors[name]


class FrozenLoader(TrainableLoader):
    """Reads weights from the target's checkpoint onto the training device. They get no gradients."""

    def __init__(self, source: ModelSource, device: torch.device, dtype: torch.dtype) -> None:
        """Matrices are converted to `dtype`, and norms and biases to float32."""
        super().__init__(source.config, {})
        self._checkpoint, self._device, self._dtype = with_views(source.weights(), source.config), device, dtype

    def array(self, name: str, shape: list[int]) -> torch.Tensor:
        dtype = self._dtype if len(shape) == 2 else torch.float32
        return to_torch(self._checkpoint.read(name, shape)).to(self._device, dtype)
