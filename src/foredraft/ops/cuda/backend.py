"""The back end for NVIDIA GPUs, on which every operation is a Triton kernel."""

from functools import partial
from typing import Any

import torch
import triton

from foredraft.errors import ForedraftError
from foredraft.ops.arrays import Array
from foredraft.ops.cache_spec import CacheSpec, check_head_dim, dense_state_bytes
from foredraft.ops.cpu.backend import CpuBackend
from foredraft.ops.cuda.arrays import CudaArrays
from foredraft.ops.cuda.kernels import pointwise
from foredraft.ops.cuda.kernels.attention import MAX_HEAD_DIM
from foredraft.ops.cuda.kernels.trees import CudaTreeOps
from foredraft.ops.cuda.kernels.verification import CudaVerificationOps
from foredraft.ops.cuda.launcher import Launcher
from foredraft.ops.cuda.layout.buckets import bucket
from foredraft.ops.cuda.matrix import CudaMatrix, FloatMatrix, QuantizedMatrix
from foredraft.ops.cuda.ops import Constants, CudaOps
from foredraft.ops.cuda.passes import Passes
from foredraft.ops.cuda.store import CudaStore, page_bytes
from foredraft.ops.cuda.stream import Stream, Streams
from foredraft.ops.cuda.timing import first_runs
from foredraft.ops.dtype import DType
from foredraft.ops.launch import Handle, Work
from foredraft.ops.protocol import ExecutionContext, Forward, Runner
from foredraft.params import KVCacheDType

_LEAST_TRITON = (3, 5)


class CudaBackend:
    """Under Triton's interpreter, `device` is the CPU. Without `row_invariant`, cuBLAS takes large bf16 products."""

    quantizes = True
    accelerated = True
    prefill_rows = 1024

    def __init__(
        self, device: torch.device, threads: int, *, graphs: bool, row_invariant: bool, kv_cache_dtype: KVCacheDType
    ) -> None:
        self.name = f"cuda ({torch.cuda.get_device_name(device) if device.type == 'cuda' else 'interpreted'})"
        self.device = str(device)
        self.threads = threads
        self.kv_cache_dtype = kv_cache_dtype
        self._streams = Streams([Stream(device)])
        self._launcher = Launcher(self._streams, graphs=graphs)
        self.arrays = CudaArrays(self._streams)
        self.trees = CudaTreeOps(self.arrays)
        self.verification = CudaVerificationOps(self.arrays)
        self._row_invariant = row_invariant
        self._host = CpuBackend(threads)  # It quantises weights, and samples from logits that were fetched.
        self.gumbel_top_k = self._host.gumbel_top_k

    @property
    def first_runs(self) -> int:
        return first_runs()

    def try_out(self) -> None:
        """Run one small kernel, so that a machine on which Triton cannot work is refused before any weights load."""
        if tuple(map(int, triton.__version__.split(".")[:2])) < _LEAST_TRITON:
            raise ForedraftError(
                f"Triton {triton.__version__} is too old for the kernels; install PyTorch 2.9 or later."
            )
        try:
            with self._streams.current.use():
                self.arrays.read(pointwise.apply("silu", self.arrays.full((1, 16), 0.0)))
        except Exception as error:
            reason = str(error).strip().partition("\n")[0]
            raise ForedraftError(
                f"Triton cannot run a kernel on {self.device} ({reason}); check that the GPU has room and that a C "
                "compiler and Python's headers are installed, or use device='cpu'."
            ) from None

    def matrix(self, outputs: int, inputs: int, dtype: DType, *, gated: bool = False) -> CudaMatrix:
        return self._matrix(outputs, inputs, dtype, gated, self.device)

    def matrix_bytes(self, outputs: int, inputs: int, dtype: DType, *, gated: bool = False) -> int:
        return self._matrix(outputs, inputs, dtype, gated, "meta").nbytes

    def page_bytes(self, spec: CacheSpec) -> int:
        check_head_dim(spec, MAX_HEAD_DIM)
        return page_bytes(spec, self.kv_cache_dtype)

    def state_bytes(self, spec: CacheSpec) -> int:
        return dense_state_bytes(spec)

    def kv_store(self, spec: CacheSpec, pages: int, transient_pages: int | None = None, states: int = 1) -> "_KVStore":
        arrays = CudaStore(spec, pages, transient_pages or pages, states, self.kv_cache_dtype, self.device)
        return _KVStore(arrays, self._streams.device)

    def compile(self, forward: Forward, store: "_KVStore") -> Runner:
        if self.device.startswith("cuda"):  # The weights were loaded on the caller's stream, which may not be ours.
            torch.cuda.current_stream(self.device).synchronize()
        make_ops = partial(CudaOps, store=store.arrays, constants=store.constants, row_invariant=self._row_invariant)
        return Passes(forward, store.arrays.spec, make_ops, self._launcher, self.arrays)

    def launch(self, work: Work, *inputs: object, capture: bool = True) -> tuple[Handle[Any], ...]:
        return self._launcher.launch(work, *inputs, capture=capture)

    def padded(self, count: int) -> int:
        return bucket(count)

    def execution_context(self, threads: int) -> ExecutionContext:
        return self._streams.execution_context()

    def join(self) -> None:
        self._streams.join()

    def _matrix(self, outputs: int, inputs: int, dtype: DType, gated: bool, device: str) -> CudaMatrix:
        if dtype.quantized:
            return QuantizedMatrix(outputs, inputs, dtype, gated, device, self._host)
        return FloatMatrix(outputs, inputs, dtype, gated, device)


class _KVStore:
    """A model's KV cache, with the constants that all passes over it share."""

    def __init__(self, arrays: CudaStore, device: torch.device) -> None:
        self.arrays = arrays
        self.constants = Constants(device)

    def copy(self, sources: Array, destinations: Array, /, *, transient: bool = False) -> None:
        self.arrays.move(sources, destinations, transient=transient)
