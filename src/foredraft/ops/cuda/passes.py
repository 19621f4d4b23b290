"""Runs a forward function for any rows: as a part of a launch's graph, or else as a graph of its own."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from foredraft.ops.arrays import HOST, Array, Arrays
from foredraft.ops.cache_spec import CacheSpec, state_shapes
from foredraft.ops.cuda.launcher import Launcher
from foredraft.ops.cuda.layout.buckets import bucketed, for_kernels
from foredraft.ops.cuda.layout.tracer import Tracer
from foredraft.ops.cuda.ops import CudaOps
from foredraft.ops.protocol import Forward
from foredraft.ops.row_arrays import RowArrays, to_arrays
from foredraft.ops.rows import Rows


class Passes:
    """The `Runner` for one forward function."""

    def __init__(
        self,
        forward: Forward,
        spec: CacheSpec,
        make_ops: Callable[[RowArrays, torch.Tensor], CudaOps],
        launcher: Launcher,
        arrays: Arrays,
    ) -> None:
        tracer: Any = Tracer()
        self._result_rows = forward(tracer)
        self._scans = bool(state_shapes(spec))
        self._forward, self._make_ops, self._launcher, self._arrays = forward, make_ops, launcher, arrays

    def __call__(self, rows: Rows | RowArrays) -> Sequence[Array]:
        if isinstance(rows, RowArrays):
            return self._without_padding(self._run(rows), rows)
        given = to_arrays(rows)

        def work(padded: RowArrays) -> tuple[tuple[torch.Tensor, ...]]:
            return (self._without_padding(self._run(padded), given),)

        [results] = self._launcher.launch(work, bucketed(HOST, given, scans=self._scans), capture=False)
        values: Sequence[Array] = results.read()
        return values

    def _run(self, rows: RowArrays) -> Sequence[torch.Tensor]:
        if self._launcher.inline:
            return self._launch_kernels(rows)
        return self._launcher.replay(self._launch_kernels, bucketed(self._arrays, rows, scans=self._scans))

    def _launch_kernels(self, rows: RowArrays) -> tuple[torch.Tensor, ...]:
        ops = self._make_ops(for_kernels(self._arrays, rows), self._launcher.streams.current.arrivals)
        return tuple(value.float().contiguous() for value in self._forward(ops))

    def _without_padding(self, results: Sequence[torch.Tensor], rows: RowArrays) -> tuple[torch.Tensor, ...]:
        return tuple(value[: own.count(rows)] for value, own in zip(results, self._result_rows, strict=True))
