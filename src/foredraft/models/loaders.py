"""Loaders turn the names of tensors into a model's parts. One reads a checkpoint, and one only records the shapes."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from foredraft.checkpoints.packed import PackedFile
from foredraft.checkpoints.safetensors import Checkpoint
from foredraft.models.spec import ModelSpec
from foredraft.models.views import with_views
from foredraft.ops.cpu.backend import CpuBackend
from foredraft.ops.cpu.matrix import PackedMatrix
from foredraft.ops.dtype import QUANTIZED, ROTATED, DType, Tensor, common_dtype
from foredraft.ops.protocol import Backend, Matrix, Norm, Ops, Value
from foredraft.ops.smoothing import SmoothedMatrix
from foredraft.params import Quantization

Projections = Mapping[str, int]
"""The names of linear layers that read the same input, each with its number of outputs."""


class WeightLoader(ABC):
    def __init__(self, spec: ModelSpec) -> None:
        self.spec = spec

    def norm(self, name: str, size: int) -> Norm:
        return Norm(self.array(f"{name}.weight", [size]) + self.spec.norm_offset, self.spec.norm_eps)

    def weightless_norm(self, size: int) -> Norm:
        return Norm(np.ones(size, np.float32), self.spec.norm_eps)

    @abstractmethod
    def matrix(
        self,
        names: Projections,
        inputs: int,
        *,
        bias: bool = False,
        gated: bool = False,
        exact: bool = False,
        fed_by: Norm | None = None,
    ) -> Matrix:
        """Stack the named projections in one matrix.

        An `exact` matrix is never quantised. `fed_by` is a norm that every use of the matrix applies to its input,
        which lets the quantiser lose less.
        """

    def segments(
        self, names: Projections, inputs: int, *, bias: bool = False, exact: bool = False, fed_by: Norm | None = None
    ) -> list[Matrix]:
        """Stack the named projections in as few matrices as their types allow. Their outputs lie side by side."""
        return [self.matrix(names, inputs, bias=bias, exact=exact, fed_by=fed_by)]

    def mixes_quantized_types(self, names: Projections, inputs: int) -> bool:
        """Whether one matrix could hold these projections only by quantising some of them again."""
        return False

    @abstractmethod
    def array(self, name: str, shape: list[int]) -> Any:
        """A small tensor in float32, by its whole name."""


def project(ops: Ops[Value], x: Value, segments: Sequence[Matrix], norm: Norm | None) -> Value:
    """Apply the matrices of `WeightLoader.segments` to norm(x)."""
    parts = [ops.linear(x, segment, norm=norm) for segment in segments]
    return ops.concat(parts) if parts[1:] else parts[0]


class TypedLoader(WeightLoader):
    """Chooses the type of each of a back end's matrices, both for loading and for the memory plan.

    `quantize` applies to weights that are stored as floats, and int4 also to FP8. Others stay as they are, if the
    back end can hold them.
    """

    def __init__(self, spec: ModelSpec, backend: Backend, quantize: Quantization | None) -> None:
        super().__init__(spec)
        self._backend = backend
        self._quantize = quantize

    def segments(
        self, names: Projections, inputs: int, *, bias: bool = False, exact: bool = False, fed_by: Norm | None = None
    ) -> list[Matrix]:
        runs = groupby(names.items(), lambda item: self._dtype(item[0], inputs, exact))
        return [self.matrix(dict(run), inputs, bias=bias, exact=exact, fed_by=fed_by) for _, run in runs]

    def mixes_quantized_types(self, names: Projections, inputs: int) -> bool:
        dtypes = {self._dtype(name, inputs) for name in names}
        return len(dtypes) > 1 and common_dtype(dtypes).quantized

    @abstractmethod
    def some_rows(self, name: str, shape: list[int], chosen: NDArray[np.int64]) -> Matrix:
        """A projection with only the chosen outputs, in their order."""

    @abstractmethod
    def _types(self, name: str, inputs: int) -> tuple[DType, DType]:
        """A projection's `Checkpoint.storage` and its `Checkpoint.dtype`."""

    def _matrix_dtype(self, names: Projections, inputs: int, exact: bool) -> DType:
        return common_dtype({self._dtype(name, inputs, exact) for name in names})

    def _dtype(self, name: str, inputs: int, exact: bool = False) -> DType:
        storage, floats = self._types(name, inputs)
        if self._keeps(storage):
            return storage
        if exact or not self._quantize:
            return floats
        names = self.spec.names
        suffers_from_4_bits = name in (names.embedding, names.head, names.per_layer_embedding)
        dtype = DType.Q8_0 if suffers_from_4_bits else QUANTIZED[self._quantize]
        rotates = isinstance(self._backend, CpuBackend) and inputs % ROTATED[dtype].block_size == 0
        return ROTATED[dtype] if rotates else dtype

    def _keeps(self, storage: DType) -> bool:
        """Whether weights of this type are quantised already, and stay as they are."""
        return storage.quantized and self._backend.quantizes and (storage, self._quantize) != (DType.FP8, "int4")


class CheckpointLoader(TypedLoader):
    """Moves weights from a checkpoint into a back end's layout, a few megabytes at a time."""

    def __init__(
        self,
        spec: ModelSpec,
        checkpoint: Checkpoint,
        backend: Backend,
        *,
        quantize: Quantization | None,
        packed: PackedFile | None = None,
    ) -> None:
        super().__init__(spec, backend, quantize)
        self._checkpoint = with_views(checkpoint, spec)
        self._packed = packed

    def matrix(
        self,
        names: Projections,
        inputs: int,
        *,
        bias: bool = False,
        gated: bool = False,
        exact: bool = False,
        fed_by: Norm | None = None,
    ) -> Matrix:
        checkpoint, dtype = self._checkpoint, self._matrix_dtype(names, inputs, exact)
        stored = [checkpoint.storage(f"{name}.weight") for name in names]
        chunks = [
            checkpoint.read_chunks(f"{name}.weight", [size, inputs], stored=storage is dtype)
            for (name, size), storage in zip(names.items(), stored, strict=True)
        ]
        outputs = sum(names.values()) // (1 + gated)
        cached = self._packed if self._packed and self._packed.complete else None
        result = (cached.take if cached else self._backend.matrix)(outputs, inputs, dtype, gated=gated)
        if fed_by and dtype.quantized and not any(map(self._keeps, stored)):
            assert isinstance(result, SmoothedMatrix)
            result.fold_norm_scales(fed_by)
        if not cached:
            parts = (checkpoint.read_chunks(f"{name}.weight", [size, inputs]) for name, size in names.items())
            _balance(result, (rows for part in parts for _, rows in part))
            offset = 0
            for part, size in zip(chunks, names.values(), strict=True):
                for first_row, rows in part:
                    result.load(offset + first_row, rows)
                offset += size
            if self._packed:
                self._packed.add(result)
        if bias:
            result.load_bias(np.concatenate([self.array(f"{name}.bias", [size]) for name, size in names.items()]))
        return result

    def some_rows(self, name: str, shape: list[int], chosen: NDArray[np.int64]) -> Matrix:
        weights, dtype = f"{name}.weight", self._dtype(name, shape[1])
        stored = self._checkpoint.storage(weights) is dtype
        chunks = self._checkpoint.read_chunks(weights, shape, stored=stored)
        first = next(chunks)
        gathered = np.empty((len(chosen), first[1].shape[1]), first[1].dtype)
        for first_row, rows in chain([first], chunks):
            inside = (chosen >= first_row) & (chosen < first_row + len(rows))
            gathered[inside] = rows[chosen[inside] - first_row]
        result = self._backend.matrix(len(chosen), shape[1], dtype)
        _balance(result, [gathered])
        result.load(0, gathered)
        return result

    def array(self, name: str, shape: list[int]) -> NDArray[np.float32]:
        return self._checkpoint.read(name, shape).astype(np.float32)

    def _types(self, name: str, inputs: int) -> tuple[DType, DType]:
        return self._checkpoint.storage(f"{name}.weight"), self._checkpoint.dtype(f"{name}.weight")


def _balance(matrix: Matrix, chunks: Iterable[Tensor]) -> None:
    """The chunks of rows are read only if the matrix needs a first look at them."""
    if isinstance(matrix, PackedMatrix) and matrix.dtype in ROTATED.values():
        matrix.balance(chunks)


class ShapeRecorder(WeightLoader):
    """Reads nothing. After a dry run of a model's loading code, `shapes` lists its tensors in the order of loading."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__(spec)
        self.shapes: dict[str, list[int]] = {}

    def matrix(self, names: Projections, inputs: int, *, bias: bool = False, **options: object) -> Any:
        for name, size in names.items():
            self.shapes[f"{name}.weight"] = [size, inputs]
            if bias:
                self.shapes[f"{name}.bias"] = [size]

    def array(self, name: str, shape: list[int]) -> NDArray[np.float32]:
        self.shapes[name] = shape
        return np.zeros(shape, np.float32)
