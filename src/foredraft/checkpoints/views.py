"""Presents parts of stored tensors as tensors of their own, for checkpoints that fuse or stack what a model needs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from foredraft.checkpoints.safetensors import Checkpoint
from foredraft.ops.dtype import DType, Tensor, common_dtype


class View(NamedTuple):
    sources: Sequence[str]
    """The stored tensors, one after another."""
    shape: Sequence[int]
    """The shape that each of them must have."""
    step: int
    """How many entries of its first axis are read at a time."""
    select: Callable[[Tensor], Tensor]
    """Makes the view's next rows from those entries. The last axis of a quantised tensor counts blocks."""


class ViewedCheckpoint(Checkpoint):
    """A view hides its sources. Its own shape follows from theirs, so only theirs are checked."""

    def __init__(self, base: Checkpoint, views: Mapping[str, View]) -> None:
        self._model_name, self.paths = base.model_name, base.paths
        self._base = base
        self._views = views

    def __contains__(self, name: str) -> bool:
        return self._source(name) in self._base

    def names(self) -> set[str]:
        return self._base.names().difference(*(view.sources for view in self._views.values())).union(self._views)

    def dtype(self, name: str) -> DType:
        return self._base.dtype(self._source(name))

    def storage(self, name: str) -> DType:
        sources = self._views[name].sources if name in self._views else [name]
        return common_dtype(set(map(self._base.storage, sources)))

    def read(self, name: str, shape: Sequence[int]) -> Tensor:
        if name not in self._views:
            return self._base.read(name, shape)
        return np.concatenate([rows for _, rows in self.read_chunks(name, shape)])

    def read_chunks(self, name: str, shape: Sequence[int], *, stored: bool = False) -> Iterator[tuple[int, Tensor]]:
        if name not in self._views:
            return self._base.read_chunks(name, shape, stored=stored)
        self.check(name, shape)
        return self._selected(self._views[name], self.storage(name) if stored else None)

    def check(self, name: str, shape: Sequence[int]) -> None:
        view = self._views.get(name)
        for source in view.sources if view else [name]:
            self._base.check(source, view.shape if view else shape)

    def _source(self, name: str) -> str:
        return self._views[name].sources[0] if name in self._views else name

    def _selected(self, view: View, storage: DType | None) -> Iterator[tuple[int, Tensor]]:
        """A source keeps its blocks only if they are of the type `storage`."""
        first_row = 0
        for source in view.sources:
            stored = self._base.storage(source) is storage
            for first in range(0, view.shape[0], view.step):
                rows = view.select(self._base.read_rows(source, first, view.step, stored=stored))
                yield first_row, np.ascontiguousarray(rows)
                first_row += len(rows)
