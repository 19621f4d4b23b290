"""The back end for NVIDIA GPUs. It pads each forward pass to one of a few sizes, and replays it as a CUDA graph."""

from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from foredraft.errors import ForedraftError
from foredraft.ops.cache_spec import CacheSpec, LayerCache, is_transient
from foredraft.ops.cpu.backend import CpuBackend
from foredraft.ops.cuda.eager import EagerOps
from foredraft.ops.cuda.kernels import attention
from foredraft.ops.cuda.layout import BUCKETS, Sizes, lay_out
from foredraft.ops.cuda.ops import Constants, CudaOps
from foredraft.ops.cuda.results import CudaResults
from foredraft.ops.cuda.shapes import NoKernelError, ShapeTracer
from foredraft.ops.cuda.stream import Stream, Work
from foredraft.ops.dtype import DType
from foredraft.ops.logits import Draw, OnDevice
from foredraft.ops.protocol import ExecutionContext, Floats, Forward, Runner
from foredraft.ops.reference import paged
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
        return paged.page_bytes(spec, torch.float16)

    def state_bytes(self, spec: CacheSpec) -> int:
        return paged.state_bytes(spec)

    def kv_store(self, spec: CacheSpec, pages: int, transient_pages: int | None = None, states: int = 1) -> "_KVStore":
        return _KVStore(spec, pages, transient_pages or pages, states, self.device)

    def compile(self, forward: Forward, store: "_KVStore") -> Runner:
        if self.device.startswith("cuda"):  # The weights were loaded on the caller's stream, and passes run on another.
            torch.cuda.current_stream(self.device).synchronize()
        with suppress(NoKernelError):
            return _Passes(self, forward, store)
        if self.row_invariant:
            raise ForedraftError(
                "This model runs on a GPU as PyTorch operations, which are not row-invariant; drop row_invariant, or "
                "use device='cpu'."
            )
        return partial(_run_eagerly, forward, store)

    def execution_context(self, threads: int) -> ExecutionContext:
        return nullcontext  # Each model already has its own stream, so passes overlap without help.


class _Matrix(TorchMatrix):
    def load_bias(self, bias: Floats) -> None:
        self.bias = to_torch(bias).to(self.weight)


class _KVStore(paged.TorchStore):
    """A model's KV cache, with the stream and the constants that all passes over it share."""

    def __init__(self, spec: CacheSpec, pages: int, transient_pages: int, states: int, device: str) -> None:
        shape = spec[0]
        self.stream = Stream(torch.device(device))
        self.constants = Constants(torch.device(device))
        self.stacked: torch.Tensor | None = None
        """[layers, slots, 2 (key and value), KV heads, head_dim], if the Triton kernels can attend in this cache."""
        is_uniform = len(set(spec)) == 1 and not is_transient(shape)
        if is_uniform and isinstance(shape, LayerCache) and shape.head_dim <= attention.MAX_HEAD_DIM:
            size = (len(spec), pages * PAGE_SIZE, 2, shape.kv_heads, shape.head_dim)
            self.stacked = torch.empty(size, dtype=torch.float16, device=device)
            self.spec, self.entries, self.states = spec, list(self.stacked), {}
        else:
            super().__init__(spec, pages, transient_pages, states, torch.float16, device)

    def copy(self, sources: Sequence[int], destinations: Sequence[int], /, *, transient: bool = False) -> None:
        with self.stream.use():
            if self.stacked is None:
                super().copy(sources, destinations, transient=transient)
            else:
                old, new = self.stream.upload(np.array([sources, destinations], np.int64))
                self.stacked.index_copy_(1, new, self.stacked.index_select(1, old))


def _run_eagerly(forward: Forward, store: _KVStore, rows: Rows) -> list[OnDevice]:
    with store.stream.use():
        results = [value.contiguous() for value in forward(EagerOps(rows, store))]
        store.stream.wait()
    return _on_device(results, store.stream)


def _on_device(results: Sequence[torch.Tensor], stream: Stream) -> list[OnDevice]:
    return [OnDevice(CudaResults(each, stream), each.shape[1], range(len(each)), each.shape[1]) for each in results]


@dataclass(frozen=True)
class _Pass:
    """The static buffers of the ordinary rows and of any auxiliary rows, and the work or graph that reads them."""

    buffers: list[CudaOps]
    work: Work


class _Passes:
    """The `Runner` for one forward function. It keeps a `_Pass` for each combination of sizes that it has met."""

    def __init__(self, backend: CudaBackend, forward: Forward, store: _KVStore) -> None:
        if store.stacked is None:
            raise NoKernelError
        self._backend = backend
        self._cache = store.stacked
        self._forward = forward
        self._store = store
        groups = {1}
        self._result_shapes = forward(ShapeTracer(self._cache.shape[-2], self._cache.shape[-1], groups))
        self._tiling = attention.tiling(max(groups), self._cache.shape[-1], split=not backend.row_invariant)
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
        return _on_device(results, stream)

    def _prepare(self, sizes: Sequence[Sizes]) -> _Pass:
        store, forward, invariant = self._store, self._forward, self._backend.row_invariant
        buffers = [
            CudaOps(each, store.spec, self._cache, self._tiling, store.constants, row_invariant=invariant)
            for each in sizes
        ]
        buffers[0].aux_ops = buffers[1] if buffers[1:] else None
        return _Pass(buffers, lambda: list(forward(buffers[0])))
