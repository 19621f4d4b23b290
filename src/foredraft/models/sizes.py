"""The memory that weights will take, from a dry run of the code that loads them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from foredraft.checkpoints.quantized.scheme import float_type
from foredraft.checkpoints.safetensors import Checkpoint
from foredraft.models.loaders import Projections, TypedLoader
from foredraft.models.spec import ModelSpec
from foredraft.models.views import with_views
from foredraft.ops.dtype import DType
from foredraft.ops.protocol import Backend
from foredraft.params import Quantization


class TensorTypes:
    """A layer's types as a checkpoint's header has them, or as the config implies until that is downloaded."""

    def __init__(self, spec: ModelSpec, checkpoint: Checkpoint | None) -> None:
        self._spec = spec
        self._checkpoint = checkpoint and with_views(checkpoint, spec)

    def of(self, name: str, inputs: int) -> tuple[DType, DType]:
        """Its `Checkpoint.storage` and its `Checkpoint.dtype`."""
        if self._checkpoint and (tensor := f"{name}.weight") in self._checkpoint:
            return self._checkpoint.storage(tensor), self._checkpoint.dtype(tensor)
        if self._spec.quantization and (storage := self._spec.quantization.expected_type(name, inputs)):
            return storage, float_type(storage)
        return self._spec.dtype, self._spec.dtype


@dataclass(frozen=True, eq=False)
class _Unmade:
    nbytes: int


class SizeRecorder(TypedLoader):
    """Reads no weights. Its matrices have only `nbytes`, and its own `nbytes` adds up all that it was asked for."""

    def __init__(
        self, spec: ModelSpec, checkpoint: Checkpoint | None, backend: Backend, *, quantize: Quantization | None
    ) -> None:
        super().__init__(spec, backend, quantize)
        self._tensor_types = TensorTypes(spec, checkpoint)
        self.nbytes = 0

    def matrix(
        self, names: Projections, inputs: int, *, gated: bool = False, exact: bool = False, **options: object
    ) -> Any:
        dtype = self._matrix_dtype(names, inputs, exact)
        matrix = _Unmade(self._backend.matrix_bytes(sum(names.values()) // (1 + gated), inputs, dtype, gated=gated))
        self.nbytes += matrix.nbytes
        return matrix

    def some_rows(self, name: str, shape: list[int], chosen: NDArray[np.int64]) -> Any:
        return self.matrix({name: len(chosen)}, shape[1])

    def array(self, name: str, shape: list[int]) -> NDArray[np.float32]:
        return np.zeros(shape, np.float32)

    def _types(self, name: str, inputs: int) -> tuple[DType, DType]:
        return self._tensor_types.of(name, inputs)
