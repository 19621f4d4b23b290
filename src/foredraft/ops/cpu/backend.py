"""The native back end, which runs the C++ kernels on threads of its own."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

from foredraft.errors import ForedraftError
from foredraft.ops import _native
from foredraft.ops.arrays import HOST, Array, Floats
from foredraft.ops.cache_spec import CacheSpec, LayerCache, RecurrentCache, check_head_dim, state_shapes
from foredraft.ops.cpu.matrix import PackedMatrix, packed_bytes
from foredraft.ops.cpu.recorder import Recorder
from foredraft.ops.cpu.trees import CpuTreeOps
from foredraft.ops.cpu.verification import CpuVerificationOps
from foredraft.ops.dtype import DType
from foredraft.ops.launch import launch_on_host
from foredraft.ops.protocol import ExecutionContext, Forward, Runner
from foredraft.ops.row_arrays import RowArrays
from foredraft.ops.rows import Rows
from foredraft.params import KVCacheDType

PACKING_VERSION = _native.PACKING_VERSION
_MAX_HEAD_DIM = 512
_VALUE_ALIGN = 64
_NO_ROWS = Rows()


class CpuBackend:
    device, accelerated, quantizes = "cpu", False, True
    prefill_rows = 256
    first_runs = 0
    arrays = HOST
    trees = CpuTreeOps(arrays)
    verification = CpuVerificationOps(arrays)
    launch = staticmethod(launch_on_host)

    def __init__(
        self,
        threads: int,
        instruction_set: str | None = None,
        *,
        streams: int | None = None,
        kv_cache_dtype: KVCacheDType = "fp16",
    ) -> None:
        supported = _native.instruction_sets()
        instruction_set = instruction_set or os.environ.get("FOREDRAFT_ISA") or supported[0]
        if instruction_set not in supported:
            raise ForedraftError(
                f"This CPU cannot run FOREDRAFT_ISA={instruction_set!r}; unset it or use one of {', '.join(supported)}."
            )
        self.name = f"cpu ({instruction_set})"
        self.threads = threads
        self.kv_cache_dtype = kv_cache_dtype
        self._instruction_set, self._streams = instruction_set, streams or _native.preferred_streams()
        self._device = _native.Device(instruction_set, threads, self._streams)
        self._current = _Current(self._device)
        self.gumbel_top_k = self._device.gumbel_top_k

    def padded(self, count: int) -> int:
        return count

    def join(self) -> None:
        pass

    def execution_context(self, threads: int) -> ExecutionContext:
        device = _native.Device(self._instruction_set, threads, self._streams)

        @contextmanager
        def enter() -> Iterator[None]:
            outer = self._current.device
            try:
                self._current.device = device
                yield
            finally:
                self._current.device = outer

        return enter

    def matrix(self, outputs: int, inputs: int, dtype: DType, *, gated: bool = False) -> "PackedMatrix":
        return PackedMatrix(self._device, outputs, inputs, dtype, gated)

    def matrix_bytes(self, outputs: int, inputs: int, dtype: DType, *, gated: bool = False) -> int:
        return packed_bytes((1 + gated) * outputs, inputs, dtype)

    def matrix_over(
        self, memory: NDArray[np.uint8], outputs: int, inputs: int, dtype: DType, *, gated: bool
    ) -> "PackedMatrix":
        """A matrix whose `contents` are already at the start of `memory`, where they stay."""
        return PackedMatrix(self._device, outputs, inputs, dtype, gated, memory)

    def page_bytes(self, spec: CacheSpec) -> int:
        check_head_dim(spec, _MAX_HEAD_DIM)
        return sum(_layer_shape(layer, self.kv_cache_dtype).page_bytes for layer in spec)

    def state_bytes(self, spec: CacheSpec) -> int:
        return 4 * sum(heads * key_dim * _padded(value_dim) for heads, key_dim, value_dim in state_shapes(spec))

    def kv_store(self, spec: CacheSpec, pages: int, transient_pages: int | None = None, states: int = 1) -> "CpuStore":
        shapes = [_layer_shape(layer, self.kv_cache_dtype) for layer in spec]
        return CpuStore(_native.KVStore(shapes, pages, transient_pages or pages, states), self._current)

    def compile(self, forward: Forward, store: "CpuStore") -> Runner:
        program = _native.Program(store.pages)
        shapes = [program.keep(value) for value in forward(Recorder(program))]

        def run(rows: Rows | RowArrays) -> list[Floats]:
            aux_rows = rows.aux_rows or _NO_ROWS
            # The keys are the values of Group in csrc/program.h.
            counts = {1: len(rows.tokens), 2: len(rows.outputs), 4: len(aux_rows.tokens), 8: len(aux_rows.outputs)}
            results = [np.empty((counts[group], width), np.float32) for width, group in shapes]
            program.run(self._current.device, rows, results)
            return results

        return run


def _padded(value_dim: int) -> int:
    return value_dim + -value_dim % _VALUE_ALIGN


def _layer_shape(layer: LayerCache | RecurrentCache | None, dtype: KVCacheDType) -> _native.LayerShape:
    if isinstance(layer, RecurrentCache):
        heads, key_dim, value_dim = layer.state or (0, 0, 0)
        return _native.LayerShape(record_width=layer.width, state_heads=heads, key_dim=key_dim, value_dim=value_dim)
    if layer is None:
        return _native.LayerShape()
    return _native.LayerShape(layer.kv_heads, layer.head_dim, layer.window or 0, quantized=dtype == "int8")


class _Current(threading.local):
    """The device that each Python thread runs its passes on."""

    def __init__(self, device: _native.Device) -> None:
        self.device = device


class CpuStore:
    def __init__(self, pages: _native.KVStore, current: _Current) -> None:
        self.pages = pages
        self._current = current

    def copy(self, sources: Array, destinations: Array, /, *, transient: bool = False) -> None:
        self.pages.copy(self._current.device, list(sources), list(destinations), transient)
