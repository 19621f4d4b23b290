"""The back end for NVIDIA GPUs. It pads each forward pass to one of a few sizes, and replays it as a CUDA graph."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
import torch

from foredraft.errors import ForedraftError
from foredraft.ops.cpu.backend import CpuBackend
from foredraft.ops.cuda.kernels import attention
from foredraft.ops.cuda.layout import BUCKETS, Sizes, lay_out
from foredraft.ops.cuda.ops import Constants, CudaOps
from foredraft.ops.cuda.results import CudaResults
from foredraft.ops.cuda.shapes import ShapeTracer
from foredraft.ops.cuda.stream import Stream, Work
from foredraft.ops.dtype import DType
from foredraft.ops.logits import Draw, OnDevice
from foredraft.ops.protocol import CacheSpec, ExecutionContext, Floats, Forward, Runner
from foredraft.ops.reference.ops import TORCH_DTYPES, TorchMatrix, to_torch
from foredraft.ops.rows import PAGE_SIZE, Rows


class CudaBackend:
    """A `Backend` of Triton kernels and cuBLAS. Under Triton's interpreter, `device` is the CPU."""

    quantizes = False
    accelerated = True

    def __init__(self, device: torch.device, threads: int, *, graphs: bool, row_invariant: bool) -> None:
        self.name = f"cuda ({torch.cuda.get_device_name(device) if device.type == 'cuda' else 'interpreted'})"
        self.device = str(device)
        self.threads = threads
        self.graphs = graphs
        self.row_invariant = row_invariant
        self.gumbel_top_k = CpuBackend(1).gumbel_top_k  # This serves logits that were fetched to the host.

    def try_out(self) -> None:
        """Run one small kernel, so that a machine on which Triton cannot work is refused before any weights load."""
        try:
            stream = Stream(torch.device(self.device))
            with stream.use():
                CudaResults(torch.zeros(1, 16, device=self.device), stream).gumbel_top_k([(0, Draw(1, 0, 1, 1))], 16)
        except Exception as error:
            reason = str(error).strip().partition("\n")[0]
            raise ForedraftError(
                f"Triton cannot run a kernel on {self.device} ({reason}); check that the GPU has room and that a C "
                "compiler and Python's headers are installed, or use device='cpu'."
            ) from None

    def matrix(self, outputs: int, inputs: int, dtype: DType, *, gated: bool = False) -> TorchMatrix:
        return _Matrix(torch.empty((1 + gated) * outputs, inputs, dtype=TORCH_DTYPES[dtype], device=self.device), gated)

    def page_bytes(self, spec: CacheSpec) -> int:
        shape = spec[0]
        if any((layer.kv_heads, layer.head_dim) != (shape.kv_heads, shape.head_dim) for layer in spec):
            raise ForedraftError("The CUDA kernels need the same heads in every layer; use device='cpu'.")
        if shape.head_dim > attention.MAX_HEAD_DIM:
            raise ForedraftError(
                f"The CUDA kernels take a head_dim of at most {attention.MAX_HEAD_DIM}; use device='cpu'."
            )
        return 4 * PAGE_SIZE * len(spec) * shape.kv_heads * shape.head_dim

    def kv_store(self, spec: CacheSpec, pages: int) -> "_KVStore":
        size = (len(spec), pages * PAGE_SIZE, 2, spec[0].kv_heads, spec[0].head_dim)
        return _KVStore(torch.empty(size, dtype=torch.float16, device=self.device), spec)

    def compile(self, forward: Forward, store: "_KVStore") -> Runner:
        if self.device.startswith("cuda"):  # The weights were loaded on the caller's stream, and passes run on another.
            torch.cuda.current_stream(self.device).synchronize()
        return _Passes(self, forward, store)

    def execution_context(self, threads: int) -> ExecutionContext:
        return nullcontext  # Each model already has its own stream, so passes overlap without help.


class _Matrix(TorchMatrix):
    def load_bias(self, bias: Floats) -> None:
        self.bias = to_torch(bias).to(self.weight)


class _KVStore:
    """A model's KV cache, with the stream and the constants that all passes over it share."""

    def __init__(self, entries: torch.Tensor, spec: CacheSpec) -> None:
        self.entries = entries  # [layers, slots, 2 (key and value), KV heads, head_dim]
        self.spec = spec
        self.stream = Stream(entries.device)
        self.constants = Constants(entries.device)

    def copy(self, sources: Sequence[int], destinations: Sequence[int], /) -> None:
        with self.stream.use():
            old, new = self.stream.upload(np.array([sources, destinations], np.int64))
            self.entries.index_copy_(1, new, self.entries.index_select(1, old))


@dataclass(frozen=True)
class _Pass:
    """The static buffers of the ordinary rows and of any auxiliary rows, and the work or graph that reads them."""

    buffers: list[CudaOps]
    work: Work


class _Passes:
    """The `Runner` for one forward function. It keeps a `_Pass` for each combination of sizes that it has met."""

    def __init__(self, backend: CudaBackend, forward: Forward, store: _KVStore) -> None:
        self._backend = backend
        self._forward = forward
        self._store = store
        groups = {1}
        self._result_shapes = forward(ShapeTracer(store.spec, groups))
        self._tiling = attention.tiling(max(groups), store.spec[0].head_dim, split=not backend.row_invariant)
        self._passes: dict[tuple[Sizes, ...], _Pass] = {}

    def __call__(self, rows: Rows) -> list[OnDevice]:
        parts, stream = [rows] if rows.aux_rows is None else [rows, rows.aux_rows], self._store.stream
        sizes, arrays = zip(*(lay_out(part, self._tiling) for part in parts), strict=True)
        with stream.use():
            known = self._passes.get(sizes)
            ready = known or self._prepare(sizes)
            for ops, part, array in zip(ready.buffers, parts, arrays, strict=True):
                ops.layout[: len(array)].copy_(torch.from_numpy(array), non_blocking=True)
                if part.input_embeds is not None:
                    ops.load_input_embeds(torch.from_numpy(part.input_embeds))
            if not known and all(each.rows <= BUCKETS[-1] for each in sizes):
                ready = _Pass(ready.buffers, stream.capture(ready.work)) if self._backend.graphs else ready
                self._passes[sizes] = ready
            # The next replay overwrites the results, so the caller gets copies, without the padding.
            padded = zip(ready.work(), self._result_shapes, strict=True)
            results = [value[: shape.count(rows)].clone() for value, shape in padded]
            stream.wait()  # The row budget times each pass by the host's clock.
        return [OnDevice(CudaResults(each, stream), each.shape[1], range(len(each)), each.shape[1]) for each in results]

    def _prepare(self, sizes: Sequence[Sizes]) -> _Pass:
        store, forward, invariant = self._store, self._forward, self._backend.row_invariant
        buffers = [
            CudaOps(each, store.spec, store.entries, self._tiling, store.constants, row_invariant=invariant)
            for each in sizes
        ]
        buffers[0].aux_ops = buffers[1] if buffers[1:] else None
        return _Pass(buffers, lambda: list(forward(buffers[0])))
