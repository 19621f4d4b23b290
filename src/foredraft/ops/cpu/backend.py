"""The native back end: it records a pass's operations once, and the C++ kernels replay them."""

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

from foredraft.errors import ForedraftError
from foredraft.ops import _native
from foredraft.ops.dtype import DType, Tensor
from foredraft.ops.protocol import Activation, CacheSpec, ExecutionContext, Floats, Forward, Norm, Runner
from foredraft.ops.rows import PAGE_SIZE, Rows

PACKING_VERSION = _native.PACKING_VERSION
_MAX_HEAD_DIM = 512
_VALUE_ALIGN = 64
_NO_ROWS = Rows()


class CpuBackend:
    device, accelerated, quantizes = "cpu", False, True

    def __init__(self, threads: int, instruction_set: str | None = None) -> None:
        supported = _native.instruction_sets()
        instruction_set = instruction_set or os.environ.get("FOREDRAFT_ISA") or supported[0]
        if instruction_set not in supported:
            raise ForedraftError(
                f"This CPU cannot run FOREDRAFT_ISA={instruction_set!r}; unset it or use one of {', '.join(supported)}."
            )
        self.name = f"cpu ({instruction_set})"
        self.threads = threads
        self._device = _native.Device(instruction_set, threads)
        self._instruction_set = instruction_set
        self._current = _Current(self._device)
        self.gumbel_top_k = self._device.gumbel_top_k

    def execution_context(self, threads: int) -> ExecutionContext:
        device = _native.Device(self._instruction_set, threads)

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
        return PackedMatrix(_native.Matrix(self._device, dtype.name, outputs, inputs, gated), dtype)

    def matrix_over(
        self, memory: NDArray[np.uint8], outputs: int, inputs: int, dtype: DType, *, gated: bool
    ) -> "PackedMatrix":
        """A matrix whose `contents` are already at the start of `memory`, where they stay."""
        return PackedMatrix(_native.Matrix(self._device, dtype.name, outputs, inputs, gated, memory), dtype)

    def page_bytes(self, spec: CacheSpec) -> int:
        if any(layer.head_dim > _MAX_HEAD_DIM for layer in spec):
            raise ForedraftError(f"The kernels take a head_dim of at most {_MAX_HEAD_DIM}; use device='reference'.")
        halves = sum(layer.kv_heads * (2 * layer.head_dim + -layer.head_dim % _VALUE_ALIGN) for layer in spec)
        return 2 * PAGE_SIZE * halves

    def kv_store(self, spec: CacheSpec, pages: int) -> "_KVStore":
        return _KVStore(_native.KVStore([(layer.kv_heads, layer.head_dim) for layer in spec], pages), self._current)

    def compile(self, forward: Forward, store: "_KVStore") -> Runner:
        program = _native.Program(store.pages)
        shapes = [program.keep(value) for value in forward(_Recorder(program))]

        def run(rows: Rows) -> list[Floats]:
            aux_rows = rows.aux_rows or _NO_ROWS
            # The keys are the values of Group in csrc/program.h.
            counts = {1: len(rows), 2: len(rows.outputs), 4: len(aux_rows), 8: len(aux_rows.outputs)}
            results = [np.empty((counts[group], width), np.float32) for width, group in shapes]
            program.run(self._current.device, rows, results)
            return results

        return run


class _Current(threading.local):
    """The device that each Python thread runs its passes on."""

    def __init__(self, device: _native.Device) -> None:
        self.device = device


class _KVStore:
    def __init__(self, pages: _native.KVStore, current: _Current) -> None:
        self.pages = pages
        self._current = current

    def copy(self, sources: Sequence[int], destinations: Sequence[int], /) -> None:
        self.pages.copy(self._current.device, sources, destinations)


class PackedMatrix:
    def __init__(self, packed: _native.Matrix, dtype: DType) -> None:
        self.packed = packed
        self.nbytes = packed.nbytes
        self.dtype = dtype
        self.input_scales: Floats | None = None

    def fold_norm_scales(self, norm: Norm) -> None:
        """Take over the square root of the weights of the norm that feeds the matrix, before it is quantised.

        Inputs that the norm makes large then get finer weights, and crowd out their neighbours less when the inputs
        are quantised in turn. `linear` takes as much out of the norm, so the layer computes what it did.
        These scales are computed again for cached weights, so any change to them needs a new kPackingVersion.
        """
        sizes = np.abs(norm.weight)
        lower_median = np.sort(sizes)[(len(sizes) - 1) // 2]
        self.input_scales = np.sqrt(np.clip(sizes / max(lower_median, np.float32(1e-12)), 0.05, 20))

    def contents(self) -> NDArray[np.uint8]:
        """The weights without the bias, in a layout that is the same for every instruction set."""
        return self.packed.contents()

    def load(self, first_row: int, rows: Tensor) -> None:
        rows = np.ascontiguousarray(rows, None if self.dtype.quantized else self.dtype.block)
        scales = [] if self.input_scales is None else self.input_scales.tolist()
        self.packed.load(first_row, DType.of(rows).name, rows.view(np.uint8), scales)

    def load_bias(self, bias: Floats) -> None:
        self.packed.load_bias(bias.tolist())


class _Recorder:
    """Records operations in a native program. Each value is the id that the program gave it."""

    def __init__(self, program: _native.Program, aux_rows: bool = False) -> None:
        self._program = program
        self._aux_rows = aux_rows

    def aux_rows(self) -> "_Recorder":
        return _Recorder(self._program, aux_rows=True)

    def embed(self, table: PackedMatrix) -> int:
        return self._program.embed(table.packed, self._aux_rows)

    def input_embeds(self, width: int) -> int:
        return self._program.input_embeds(width, self._aux_rows)

    def rope_table(self, frequencies: Sequence[float]) -> int:
        return self._program.rope_table(frequencies, self._aux_rows)

    def rms_norm(self, x: int, norm: Norm) -> int:
        return self._program.rms_norm(x, _weights(norm), norm.eps)

    def silu(self, x: int) -> int:
        return self._program.silu(x)

    def scale(self, x: int, factor: float) -> int:
        return self._program.scale(x, factor)

    def add(self, x: int, y: int) -> int:
        return self._program.add(x, y)

    def convolve(self, x: int, offsets: int, kernel: Floats) -> int:
        return self._program.convolve(x, offsets, kernel.ravel().tolist())

    def linear(
        self,
        x: int,
        matrix: PackedMatrix,
        *,
        norm: Norm | None = None,
        residual: int | None = None,
        activation: Activation = "silu",
    ) -> int:
        if matrix.input_scales is not None:
            assert norm
            norm = Norm(norm.weight / matrix.input_scales, norm.eps)
        eps = norm.eps if norm else 0
        return self._program.linear(x, matrix.packed, _weights(norm), eps, residual, _native.Activation[activation])

    def attention(
        self, qkv: int, rope_table: int, layer: int, query_norm: Norm | None, key_norm: Norm | None, scale: float
    ) -> int:
        eps = query_norm.eps if query_norm else 0
        return self._program.attention(qkv, rope_table, layer, _weights(query_norm), _weights(key_norm), eps, scale)

    def write_kv(self, keys_values: int, rope_table: int, layer: int, key_norm: Norm | None) -> None:
        self._program.write_kv(keys_values, rope_table, layer, _weights(key_norm), key_norm.eps if key_norm else 0)

    def concat(self, parts: Sequence[int]) -> int:
        return self._program.concat(parts)

    def stack(self, x: int, aux_rows: int) -> int:
        return self._program.stack(x, aux_rows)

    def unstack(self, both: int, like: int) -> tuple[int, int]:
        return self._program.unstack(both, False), self._program.unstack(both, True)

    def gather_output_rows(self, x: int) -> int:
        return self._program.gather_output_rows(x)


def _weights(norm: Norm | None) -> list[float]:
    return norm.weight.tolist() if norm else []
