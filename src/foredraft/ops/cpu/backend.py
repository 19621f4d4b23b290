"""The native back end: it records a pass's operations once, and the C++ kernels replay them."""

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from numpy.typing import NDArray

from foredraft.errors import ForedraftError
from foredraft.ops import _native
from foredraft.ops.protocol import CacheShape, ExecutionContext, Floats, Forward, Norm, QuantizedRows, Runner, Storage
from foredraft.ops.rows import PAGE_SIZE, Rows

_FORMATS: dict[Storage, _native.Format] = {
    torch.bfloat16: _native.Format.bf16,
    torch.float16: _native.Format.f16,
    torch.float32: _native.Format.f32,
    "int8": _native.Format.int8,
    "int4": _native.Format.int4,
}
PACKING_VERSION = _native.PACKING_VERSION
_MAX_HEAD_DIM = 512
_VALUE_ALIGN = 64
_NO_ROWS = Rows()


class CpuBackend:
    device, accelerated, quantizes = torch.device("cpu"), False, True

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

    def matrix(self, outputs: int, inputs: int, storage: Storage, *, gated: bool = False) -> "PackedMatrix":
        return PackedMatrix(_native.Matrix(self._device, _FORMATS[storage], outputs, inputs, gated), storage)

    def matrix_over(
        self, memory: NDArray[np.uint8], outputs: int, inputs: int, storage: Storage, *, gated: bool
    ) -> "PackedMatrix":
        """One whose `contents` are at the start of `memory`, and stay there."""
        return PackedMatrix(_native.Matrix(self._device, _FORMATS[storage], outputs, inputs, gated, memory), storage)

    def page_bytes(self, shape: CacheShape) -> int:
        if shape.head_dim > _MAX_HEAD_DIM:
            raise ForedraftError(f"The kernels take a head_dim of at most {_MAX_HEAD_DIM}; use device='reference'.")
        padded_values = shape.head_dim + -shape.head_dim % _VALUE_ALIGN
        return 2 * PAGE_SIZE * shape.layers * shape.kv_heads * (shape.head_dim + padded_values)

    def kv_store(self, shape: CacheShape, pages: int) -> "_KVStore":
        return _KVStore(_native.KVStore(shape.layers, pages, shape.kv_heads, shape.head_dim), self._current)

    def compile(self, forward: Forward, store: "_KVStore") -> Runner:
        program = _native.Program(store.pages)
        shapes = [program.keep(value) for value in forward(_Recorder(program))]

        def run(rows: Rows) -> list[Floats]:
            aux_rows = rows.aux_rows or _NO_ROWS
            counts = {
                1: len(rows),
                2: len(rows.outputs),
                4: len(aux_rows),
                8: len(aux_rows.outputs),
            }  # by program.h's Group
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
    def __init__(self, packed: _native.Matrix, storage: Storage) -> None:
        self.packed = packed
        self.nbytes = packed.nbytes
        self._storage = storage
        self.input_scales: list[float] = []

    def fold_norm_scales(self, norm: Norm) -> None:
        """Take over the square root of the weights of the norm that feeds it, before floats are quantised into it.

        Inputs that the norm makes large then get finer weights, and crowd out their neighbours less when the inputs
        are quantised in turn. `linear` takes as much out of the norm, so the layer computes what it did.
        """
        sizes = norm.weight.float().abs()
        self.input_scales = (sizes / sizes.median().clamp_min(1e-12)).clamp(0.05, 20).sqrt().tolist()

    def contents(self) -> NDArray[np.uint8]:
        """The weights without the bias, in a layout that is the same for every instruction set."""
        return self.packed.contents()

    def load(self, first_row: int, rows: torch.Tensor | QuantizedRows) -> None:
        if isinstance(rows, QuantizedRows):
            values, scales = np.ascontiguousarray(rows.values), np.ascontiguousarray(rows.scales)
            self.packed.load_quantized(first_row, values, scales.view(np.uint16))
            return
        if isinstance(self._storage, torch.dtype):
            rows = rows.to(self._storage)
        self.packed.load(
            first_row, _FORMATS[rows.dtype], rows.contiguous().view(torch.uint8).numpy(), self.input_scales
        )

    def load_bias(self, bias: torch.Tensor) -> None:
        self.packed.load_bias(bias.tolist())


class _Recorder:
    """Its values are the program's ids for them."""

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

    def linear(self, x: int, matrix: PackedMatrix, *, norm: Norm | None = None, residual: int | None = None) -> int:
        weights = _weights(norm)
        if matrix.input_scales:
            weights = [weight / scale for weight, scale in zip(weights, matrix.input_scales, strict=True)]
        return self._program.linear(x, matrix.packed, weights, norm.eps if norm else 0, residual)

    def attention(self, qkv: int, rope_table: int, layer: int, query_norm: Norm | None, key_norm: Norm | None) -> int:
        eps = query_norm.eps if query_norm else 0
        return self._program.attention(qkv, rope_table, layer, _weights(query_norm), _weights(key_norm), eps)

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
