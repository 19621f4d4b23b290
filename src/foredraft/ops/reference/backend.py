"""The back end in plain PyTorch: the specification of each operation, and the oracle for the others."""

from collections.abc import Sequence
from contextlib import nullcontext

import numpy as np
import torch

from foredraft.ops.dtype import DType
from foredraft.ops.logits import Ranking
from foredraft.ops.noise import gumbel_noise
from foredraft.ops.protocol import CacheSpec, ExecutionContext, Floats, Forward, Runner
from foredraft.ops.reference.ops import TORCH_DTYPES, Pointwise, TorchMatrix, TorchOps
from foredraft.ops.rows import PAGE_SIZE, Rows, locate


class ReferenceBackend:
    """Computes in fp32. It is not row-invariant, and it runs on PyTorch's own threads."""

    quantizes = False

    def __init__(self, cache_dtype: torch.dtype = torch.float16, device: torch.device | None = None) -> None:
        self.name = f"reference ({device})" if device else "reference"
        self.device = str(device or "cpu")
        self.accelerated = False  # it attends row by row
        self.threads = torch.get_num_threads()
        self._cache_dtype = cache_dtype

    def matrix(self, outputs: int, inputs: int, dtype: DType, *, gated: bool = False) -> TorchMatrix:
        weight = torch.zeros((1 + gated) * outputs, inputs, dtype=TORCH_DTYPES[dtype], device=self.device)
        return TorchMatrix(weight, gated)

    def page_bytes(self, spec: CacheSpec) -> int:
        return 2 * PAGE_SIZE * sum(layer.kv_heads * layer.head_dim for layer in spec) * self._cache_dtype.itemsize

    def kv_store(self, spec: CacheSpec, pages: int) -> "_KVStore":
        sizes = [(pages * PAGE_SIZE, 2, layer.kv_heads, layer.head_dim) for layer in spec]
        return _KVStore(spec, [torch.empty(size, dtype=self._cache_dtype, device=self.device) for size in sizes])

    def compile(self, forward: Forward, store: "_KVStore") -> Runner:
        return lambda rows: [value.cpu().numpy() for value in forward(_PagedOps(rows, store))]

    def execution_context(self, threads: int) -> ExecutionContext:
        return nullcontext

    def gumbel_top_k(
        self, logits: Floats, temperature: float, key: int, count: int, inverse_temperature: float
    ) -> Ranking:
        scores = logits + temperature * gumbel_noise(key, np.arange(len(logits)))
        best = [token for token in np.argsort(-scores, kind="stable")[:count].tolist() if scores[token] > -np.inf]
        return best, torch.from_numpy(scores * inverse_temperature).softmax(0)[best].tolist()


class _KVStore:
    def __init__(self, spec: CacheSpec, entries: list[torch.Tensor]) -> None:
        self.spec = spec
        self.entries = entries  # for each layer, [slot, key or value, kv head, head_dim]

    def copy(self, sources: Sequence[int], destinations: Sequence[int], /) -> None:
        for layer in self.entries:
            layer[list(destinations)] = layer[list(sources)]


class _PagedOps(TorchOps):
    def __init__(self, rows: Rows, store: _KVStore) -> None:
        device = store.entries[0].device

        def indices(values: Sequence[int]) -> torch.Tensor:
            return torch.tensor(values, dtype=torch.long).to(device)

        input_embeds = None if rows.input_embeds is None else torch.from_numpy(rows.input_embeds).to(device)
        tokens, positions, outputs = map(indices, (rows.tokens, rows.positions, rows.outputs))
        super().__init__(store.spec, tokens, positions, outputs, input_embeds, Pointwise())
        self._store = store
        self._aux_rows = rows.aux_rows
        self._sequences = indices(rows.sequences)
        tables = [rows.tables[sequence] for sequence in rows.sequences]
        self._written = indices([locate(pages, slot) for pages, slot in zip(tables, rows.slots, strict=True)])
        self._seen = [
            indices([locate(pages, slot) for slot in (*range(prefix), *ancestors)])
            for pages, prefix, ancestors in zip(tables, rows.prefixes, rows.ancestor_slots, strict=True)
        ]

    def aux_rows(self) -> "_PagedOps":
        assert self._aux_rows is not None
        return _PagedOps(self._aux_rows, self._store)

    def _sequence_ids(self) -> torch.Tensor:
        return self._sequences

    def _write(self, layer: int, keys: torch.Tensor, values: torch.Tensor) -> None:
        cache = self._store.entries[layer]
        largest = torch.finfo(cache.dtype).max
        cache[self._written] = torch.stack([keys, values], 1).clamp(-largest, largest).to(cache)

    def _attend(self, layer: int, queries: torch.Tensor, scale: float) -> torch.Tensor:
        def attend(query: torch.Tensor, seen: torch.Tensor) -> torch.Tensor:
            keys, values = self._store.entries[layer][seen].float().unbind(1)  # each [slot, kv head, head_dim]
            weights = (torch.einsum("hgd,shd->hgs", query, keys) * scale).softmax(-1)
            return torch.einsum("hgs,shd->hgd", weights, values).flatten()

        return torch.stack([attend(query, seen) for query, seen in zip(queries, self._seen, strict=True)])
