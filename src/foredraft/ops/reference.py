"""The back end in plain PyTorch: the specification of each operation, and the oracle for the others."""

from collections.abc import Sequence
from contextlib import nullcontext

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from foredraft.errors import ForedraftError
from foredraft.ops.backend import CacheShape, Floats, Forward, Lane, Norm, Runner
from foredraft.ops.rows import PAGE_SIZE, Rows, locate


class ReferenceBackend:
    """Computes in fp32. It is not row-invariant, and it runs on PyTorch's own threads."""

    name = "reference"

    def __init__(self, cache_dtype: torch.dtype = torch.float16) -> None:
        self.threads = torch.get_num_threads()
        self._cache_dtype = cache_dtype

    def matrix(self, outputs: int, inputs: int, dtype: torch.dtype, *, gated: bool = False) -> "_Matrix":
        if dtype == torch.int8:
            raise ForedraftError("The reference back end has no 8-bit layers; drop quantize or use device='cpu'.")
        return _Matrix(torch.zeros((1 + gated) * outputs, inputs, dtype=dtype), gated)

    def page_bytes(self, shape: CacheShape) -> int:
        return 2 * PAGE_SIZE * shape.layers * shape.kv_heads * shape.head_dim * self._cache_dtype.itemsize

    def kv_store(self, shape: CacheShape, pages: int) -> "_KVStore":
        size = (shape.layers, pages * PAGE_SIZE, 2, shape.kv_heads, shape.head_dim)
        return _KVStore(torch.empty(size, dtype=self._cache_dtype))

    def compile(self, forward: Forward, store: "_KVStore", width: int) -> Runner:
        def run(rows: Rows) -> Floats:
            logits: Floats = forward(_Ops(rows, store.entries)).numpy()
            return logits

        return run

    def lane(self, threads: int) -> Lane:
        return nullcontext

    def rank(
        self, logits: Floats, temperature: float, key: int, count: int, sharpness: float
    ) -> tuple[list[int], list[float]]:
        scores = logits + temperature * gumbel_noise(key, len(logits))
        best = [token for token in np.argsort(-scores, kind="stable")[:count].tolist() if scores[token] > -np.inf]
        return best, torch.from_numpy(scores * sharpness).softmax(0)[best].tolist()


def gumbel_noise(key: int, size: int) -> NDArray[np.float64]:
    """The noise of token ids below `size`. Every back end draws these values, up to rounding."""
    hashed = _scramble(_scramble(np.arange(size, dtype=np.uint32) ^ np.uint32(key % 2**32)) + np.uint32(key >> 32))
    uniform = np.minimum(((hashed >> 1) + 0.5) / 2**31, 1 - 2**-24)
    return np.asarray(-np.log(-np.log1p(-uniform)), np.float64)


def _scramble(x: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """Wellons' "lowbias32" integer hash."""
    x = (x ^ x >> 16) * np.uint32(0x7FEB352D)
    x = (x ^ x >> 15) * np.uint32(0x846CA68B)
    return (x ^ x >> 16).astype(np.uint32)


class _Matrix:
    def __init__(self, weight: torch.Tensor, gated: bool) -> None:
        self.weight = weight
        self.gated = gated
        self.bias: torch.Tensor | None = None
        self.nbytes = weight.nbytes

    def load(self, first_row: int, rows: torch.Tensor) -> None:
        self.weight[first_row : first_row + len(rows)] = rows

    def load_bias(self, bias: torch.Tensor) -> None:
        self.bias = bias.float()


class _KVStore:
    def __init__(self, entries: torch.Tensor) -> None:
        self.entries = entries  # [layer, slot, key or value, kv head, head_dim]

    def copy(self, sources: Sequence[int], destinations: Sequence[int], /) -> None:
        for source, destination in zip(sources, destinations, strict=True):
            self.entries[:, destination] = self.entries[:, source]


class _Ops:
    def __init__(self, rows: Rows, cache: torch.Tensor) -> None:
        self._rows = rows
        self._cache = cache
        tables = [rows.tables[sequence] for sequence in rows.sequences]
        self._written = [locate(pages, slot) for pages, slot in zip(tables, rows.slots, strict=True)]
        self._seen = [
            torch.tensor([locate(pages, slot) for slot in (*range(prefix), *tail)])
            for pages, prefix, tail in zip(tables, rows.prefixes, rows.tails, strict=True)
        ]

    def embed(self, table: _Matrix) -> torch.Tensor:
        return table.weight[self._rows.tokens].float()

    def rotation(self, frequencies: Sequence[float]) -> torch.Tensor:
        angles = torch.outer(torch.tensor(self._rows.positions).float(), torch.tensor(frequencies).float())
        return torch.cat([angles.cos(), angles.sin()], -1)

    def linear(
        self, x: torch.Tensor, matrix: _Matrix, *, norm: Norm | None = None, residual: torch.Tensor | None = None
    ) -> torch.Tensor:
        y = functional.linear(_normalise(x, norm), matrix.weight.float(), matrix.bias)
        if matrix.gated:
            gate, up = y.chunk(2, -1)
            y = functional.silu(gate) * up
        return y if residual is None else y + residual

    def attention(
        self, qkv: torch.Tensor, rotation: torch.Tensor, layer: int, query_norm: Norm | None, key_norm: Norm | None
    ) -> torch.Tensor:
        cache = self._cache[layer]
        kv_heads, head_dim = cache.shape[-2:]
        queries, keys, values = qkv.view(len(qkv), -1, head_dim).tensor_split([-2 * kv_heads, -kv_heads], 1)
        queries = _rotate(_normalise(queries, query_norm), rotation).view(len(qkv), kv_heads, -1, head_dim)
        keys = _rotate(_normalise(keys, key_norm), rotation)
        largest = torch.finfo(cache.dtype).max
        cache[self._written] = torch.stack([keys, values], 1).clamp(-largest, largest).to(cache.dtype)

        def attend(query: torch.Tensor, seen: torch.Tensor) -> torch.Tensor:
            seen_keys, seen_values = cache[seen].float().unbind(1)  # each [slot, kv head, head_dim]
            weights = (torch.einsum("hgd,shd->hgs", query, seen_keys) / head_dim**0.5).softmax(-1)
            return torch.einsum("hgs,shd->hgd", weights, seen_values).flatten()

        return torch.stack([attend(query, seen) for query, seen in zip(queries, self._seen, strict=True)])

    def select(self, x: torch.Tensor) -> torch.Tensor:
        return x[self._rows.outputs]


def _normalise(x: torch.Tensor, norm: Norm | None) -> torch.Tensor:
    return x if norm is None else functional.rms_norm(x, norm.weight.shape, norm.weight.float(), norm.eps)


def _rotate(heads: torch.Tensor, rotation: torch.Tensor) -> torch.Tensor:
    cos, sin = rotation[:, None].chunk(2, -1)
    first, second = heads.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)
