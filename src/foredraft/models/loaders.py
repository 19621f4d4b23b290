"""Loaders turn the names of tensors into a model's parts. One reads a checkpoint, and one only records the shapes."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from itertools import chain, groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from foredraft.checkpoints.packed import PackedFile
from foredraft.checkpoints.safetensors import Checkpoint
from foredraft.models.spec import ModelSpec
from foredraft.models.views import with_views
from foredraft.ops.dtype import QUANTIZED, DType
from foredraft.ops.protocol import Backend, Matrix, Norm, Ops, Quantization, Value
from foredraft.ops.smoothing import SmoothedMatrix

Projections = Mapping[str, int]
"""The names of linear layers that read the same input, each with its number of outputs."""


class WeightLoader(ABC):
    def __init__(self, spec: ModelSpec) -> None:
        self.spec = spec

    def norm(self, name: str, size: int) -> Norm:
        return Norm(self.array(f"{name}.weight", [size]) + self.spec.norm_offset, self.spec.norm_eps)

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

    def mixes_quantized_types(self, names: Projections) -> bool:
        """Whether one matrix could hold these projections only by quantising some of them again."""
        return False

    @abstractmethod
    def array(self, name: str, shape: list[int]) -> Any:
        """A small tensor in float32, by its whole name."""


def project(ops: Ops[Value], x: Value, segments: Sequence[Matrix], norm: Norm | None) -> Value:
    """Apply the matrices of `WeightLoader.segments` to norm(x)."""
    parts = [ops.linear(x, segment, norm=norm) for segment in segments]
    return ops.concat(parts) if parts[1:] else parts[0]


class CheckpointLoader(WeightLoader):
    """Moves weights from a checkpoint into a back end's layout, a few megabytes at a time.

    `quantize` applies to weights that are stored as floats. Others stay as they are, if the back end can hold them.
    """

    def __init__(
        self,
        spec: ModelSpec,
        checkpoint: Checkpoint,
        backend: Backend,
        *,
        quantize: Quantization | None,
        packed: PackedFile | None = None,
    ) -> None:
        super().__init__(spec)
        self._checkpoint = with_views(checkpoint, spec)
        self._backend = backend
        self._quantize = quantize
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
        checkpoint, dtype = self._checkpoint, _common_dtype({self._dtype(name, exact) for name in names})
        stored = [checkpoint.storage(f"{name}.weight") for name in names]
        chunks = [
            checkpoint.read_chunks(f"{name}.weight", [size, inputs], stored=storage is dtype)
            for (name, size), storage in zip(names.items(), stored, strict=True)
        ]
        outputs = sum(names.values()) // (1 + gated)
        cached = self._packed if self._packed and self._packed.complete else None
        result = (cached.take if cached else self._backend.matrix)(outputs, inputs, dtype, gated=gated)
        if fed_by and dtype.quantized and not any(storage.quantized for storage in stored):
            assert isinstance(result, SmoothedMatrix)
            result.fold_norm_scales(fed_by)
        if not cached:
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

    def segments(
        self, names: Projections, inputs: int, *, bias: bool = False, exact: bool = False, fed_by: Norm | None = None
    ) -> list[Matrix]:
        runs = groupby(names.items(), lambda item: self._dtype(item[0], exact))
        return [self.matrix(dict(run), inputs, bias=bias, exact=exact, fed_by=fed_by) for _, run in runs]

    def mixes_quantized_types(self, names: Projections) -> bool:
        dtypes = set(map(self._dtype, names))
        return len(dtypes) > 1 and _common_dtype(dtypes).quantized

    def some_rows(self, name: str, shape: list[int], chosen: NDArray[np.int64]) -> Matrix:
        """A projection with only the chosen outputs, in their order."""
        weights, dtype = f"{name}.weight", self._dtype(name)
        stored = self._checkpoint.storage(weights) is dtype
        chunks = self._checkpoint.read_chunks(weights, shape, stored=stored)
        first = next(chunks)
        gathered = np.empty((len(chosen), first[1].shape[1]), first[1].dtype)
        for first_row, rows in chain([first], chunks):
            inside = (chosen >= first_row) & (chosen < first_row + len(rows))
            gathered[inside] = rows[chosen[inside] - first_row]
        result = self._backend.matrix(len(chosen), shape[1], dtype)
        result.load(0, gathered)
        return result

    def array(self, name: str, shape: list[int]) -> NDArray[np.float32]:
        return self._checkpoint.read(name, shape).astype(np.float32)

    def _dtype(self, name: str, exact: bool = False) -> DType:
        stored = self._checkpoint.storage(f"{name}.weight")
        if stored.quantized and self._backend.quantizes:
            return stored
        if exact or not self._quantize:
            return self._checkpoint.dtype(f"{name}.weight")
        names = self.spec.names
        suffers_from_4_bits = name in (names.embedding, names.head, names.per_layer_embedding)
        return DType.Q8_0 if suffers_from_4_bits else QUANTIZED[self._quantize]


def _common_dtype(dtypes: set[DType]) -> DType:
    """The experts' gates and up projections are interleaved, so they need one type even if a file mixes them."""
    if len(dtypes) == 1:
        return next(iter(dtypes))
    return DType.Q8_0 if any(dtype.quantized for dtype in dtypes) else DType.F32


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
