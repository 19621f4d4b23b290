"""The back end in plain PyTorch: the specification of each operation, and the oracle for the others."""

from contextlib import nullcontext

import numpy as np
import torch

from foredraft.ops.arrays import HOST, Floats
from foredraft.ops.cache_spec import CacheSpec, dense_state_bytes
from foredraft.ops.dtype import DType
from foredraft.ops.launch import launch_on_host
from foredraft.ops.noise import gumbel_noise
from foredraft.ops.protocol import ExecutionContext, Forward, Ranking, Runner
from foredraft.ops.reference import paged
from foredraft.ops.reference.ops import TORCH_DTYPES, TorchMatrix
from foredraft.ops.row_arrays import to_lists
from foredraft.ops.tree import TreeOps
from foredraft.ops.verification import VerificationOps
from foredraft.params import KVCacheDType


class ReferenceBackend:
    """Computes in fp32. It is not row-invariant, and it runs on PyTorch's own threads."""

    quantizes = False
    prefill_rows = 256
    first_runs = 0
    arrays = HOST
    trees = TreeOps(arrays)
    verification = VerificationOps(arrays)
    launch = staticmethod(launch_on_host)

    def __init__(
        self,
        cache_dtype: torch.dtype = torch.float16,
        device: torch.device | None = None,
        *,
        kv_cache_dtype: KVCacheDType = "fp16",
    ) -> None:
        """`cache_dtype` stands in for fp16, so that a test can leave keys and values unrounded."""
        self.name = f"reference ({device})" if device else "reference"
        self.device = str(device or "cpu")
        self.accelerated = False  # it attends row by row
        self.threads = torch.get_num_threads()
        self.kv_cache_dtype = kv_cache_dtype
        self._cache_dtype = torch.int8 if kv_cache_dtype == "int8" else cache_dtype

    def matrix(self, outputs: int, inputs: int, dtype: DType, *, gated: bool = False) -> TorchMatrix:
        weight = torch.zeros((1 + gated) * outputs, inputs, dtype=TORCH_DTYPES[dtype], device=self.device)
        return TorchMatrix(weight, gated)

    def matrix_bytes(self, outputs: int, inputs: int, dtype: DType, *, gated: bool = False) -> int:
        return (1 + gated) * outputs * inputs * dtype.block.itemsize

    def page_bytes(self, spec: CacheSpec) -> int:
        return paged.page_bytes(spec, self._cache_dtype)

    def state_bytes(self, spec: CacheSpec) -> int:
        return dense_state_bytes(spec)

    def kv_store(
        self, spec: CacheSpec, pages: int, transient_pages: int | None = None, states: int = 1
    ) -> paged.TorchStore:
        return paged.TorchStore(spec, pages, transient_pages or pages, states, self._cache_dtype, self.device)

    def compile(self, forward: Forward, store: paged.TorchStore) -> Runner:
        return lambda rows: [value.cpu().numpy() for value in forward(paged.PagedOps(to_lists(rows), store))]

    def padded(self, count: int) -> int:
        return count

    def join(self) -> None:
        pass

    def execution_context(self, threads: int) -> ExecutionContext:
        return nullcontext

    def gumbel_top_k(
        self, logits: Floats, temperature: float, key: int, count: int, inverse_temperature: float
    ) -> Ranking:
        scores = logits + temperature * gumbel_noise(key, np.arange(len(logits)))
        best = [token for token in np.argsort(-scores, kind="stable")[:count].tolist() if scores[token] > -np.inf]
        return best, torch.from_numpy(scores * inverse_temperature).softmax(0)[best].tolist()
