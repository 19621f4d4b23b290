"""Two `WeightLoader`s that let training run the same model code as inference."""

from collections.abc import Callable, Mapping
from dataclasses import is_dataclass, replace
from typing import Any, TypeVar

import numpy as np
import torch

from foredraft.models.loaders import Projections, WeightLoader
from foredraft.models.source import ModelSource
from foredraft.models.spec import ModelSpec
from foredraft.models.views import with_views
from foredraft.models.weights import Layer, load_layer
from foredraft.ops.arrays import Floats
from foredraft.ops.protocol import Norm
from foredraft.ops.reference.ops import TorchMatrix, to_torch

_Part = TypeVar("_Part", bound=Any)


class TrainableLoader(WeightLoader):
    """Builds a model's weights from the tensors that are being learnt, so that gradients reach them."""

    def __init__(self, spec: ModelSpec, tensors: Mapping[str, torch.Tensor]) -> None:
        super().__init__(spec)
        self._tensors = tensors

    def matrix(
        self, names: Projections, inputs: int, *, bias: bool = False, gated: bool = False, **options: object
    ) -> TorchMatrix:
        return _stacked(self.array, names, inputs, bias=bias, gated=gated)

    def array(self, name: str, shape: list[int]) -> torch.Tensor:
        return self._tensors[name]

    def weightless_norm(self, size: int) -> Norm:
        return Norm(next(iter(self._tensors.values())).new_ones(size), self.spec.norm_eps)


class FrozenLoader(WeightLoader):
    """Reads weights from the target's checkpoint onto the training device. They get no gradients."""

    def __init__(self, source: ModelSource, device: torch.device, dtype: torch.dtype) -> None:
        """Matrices are converted to `dtype`, and all else to float32. The spec is that of the default context."""
        super().__init__(source.config.within(source.config.context_limit(None)))
        self._checkpoint, self._device, self._dtype = with_views(source.weights(), source.config), device, dtype

    def matrix(
        self, names: Projections, inputs: int, *, bias: bool = False, gated: bool = False, **options: object
    ) -> TorchMatrix:
        def read(name: str, shape: list[int]) -> torch.Tensor:
            dtype = self._dtype if len(shape) == 2 else torch.float32
            return to_torch(self._checkpoint.read(name, shape)).to(self._device, dtype)

        return _stacked(read, names, inputs, bias=bias, gated=gated)

    def norm(self, name: str, size: int) -> Norm:
        return self._on_device(super().norm(name, size))

    def array(self, name: str, shape: list[int]) -> Floats:
        """The loading code computes with these on the host, so `layer` moves them only afterwards."""
        return self._checkpoint.read(name, shape).astype(np.float32)

    def layer(self, index: int) -> Layer:
        return self._on_device(load_layer(self, index))

    def _on_device(self, part: _Part) -> _Part:
        """Returns a copy of a dataclass that has a tensor for each array, at any depth."""

        def moved(value: Any) -> Any:
            if isinstance(value, np.ndarray):
                return torch.tensor(value, dtype=torch.float32, device=self._device)
            return self._on_device(value) if is_dataclass(value) else value

        return replace(part, **{name: moved(value) for name, value in vars(part).items()})


def _stacked(
    read: Callable[[str, list[int]], torch.Tensor], names: Projections, inputs: int, *, bias: bool, gated: bool
) -> TorchMatrix:
    def stacked(kind: str, *columns: int) -> torch.Tensor:
        parts = [read(f"{name}.{kind}", [size, *columns]) for name, size in names.items()]
        return torch.cat(parts) if parts[1:] else parts[0]

    return TorchMatrix(stacked("weight", inputs), gated, stacked("bias") if bias else None)
