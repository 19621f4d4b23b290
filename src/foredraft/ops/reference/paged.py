"""The operations that read and write a paged cache, in plain PyTorch."""

from collections.abc import Sequence

import torch

from foredraft.ops.arrays import Floats
from foredraft.ops.cache_spec import KV_GROUP, CacheSpec, LayerCache, RecurrentCache, is_transient, state_shapes
from foredraft.ops.protocol import AttentionOptions, DeltaRule
from foredraft.ops.reference import recurrent
from foredraft.ops.reference.ops import Pointwise, TorchMatrix, TorchOps
from foredraft.ops.rows import BLOCK_OUTPUTS, PAGE_SIZE, Rows, block_outputs, locate

_LARGEST_CODE = 127
_LARGEST_SCALE = 515.5  # With the next fp16 above it, the largest code would read back beyond fp16's range.


def quantize_heads(heads: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """A GPU's 8-bit KV cache, which is llama.cpp's Q8_0 along each head. A CPU's is in csrc/kernels/head_cache.h.

    Returns int8 codes [..., head_dim], and an fp16 scale for each `KV_GROUP` dimensions. The last group may be short.
    """
    groups = heads.split(KV_GROUP, -1)
    peaks = torch.stack([group.abs().amax(-1) for group in groups], -1)
    scales = (peaks / _LARGEST_CODE).clamp(max=_LARGEST_SCALE).half()
    steps = _per_dimension(scales, heads.shape[-1])
    codes = (heads / steps).round().clamp(-_LARGEST_CODE, _LARGEST_CODE)
    return codes.where(steps > 0, 0).to(torch.int8), scales


def dequantize_heads(codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    return codes * _per_dimension(scales, codes.shape[-1])


def _per_dimension(scales: torch.Tensor, head_dim: int) -> torch.Tensor:
    return scales.float().repeat_interleave(KV_GROUP, -1)[..., :head_dim]


class TorchStore:
    """For each layer, keys and values [slots, 2, KV heads, head_dim] or records [slots, width], and any states.

    If `dtype` is int8, the keys and values are codes, and `scales` has [slots, 2, KV heads, groups] for their layers.
    """

    def __init__(
        self, spec: CacheSpec, pages: int, transient_pages: int, states: int, dtype: torch.dtype, device: str
    ) -> None:
        def entries(layer: LayerCache | RecurrentCache | None) -> torch.Tensor:
            slots = (transient_pages if is_transient(layer) else pages) * PAGE_SIZE
            if isinstance(layer, LayerCache):
                return torch.empty(slots, 2, layer.kv_heads, layer.head_dim, dtype=dtype, device=device)
            return torch.empty(slots, layer.width if layer else 0, device=device)

        self.spec = spec
        self.entries = list(map(entries, spec))
        self.scales = {
            index: torch.empty(*codes.shape[:-1], -(-codes.shape[-1] // KV_GROUP), dtype=torch.float16, device=device)
            for index, codes in enumerate(self.entries)
            if codes.dtype == torch.int8
        }
        self.states = {
            index: torch.empty(states, *shape, device=device)
            for index, layer in enumerate(spec)
            for shape in state_shapes((layer,))
        }

    def copy(self, sources: Sequence[int], destinations: Sequence[int], /, *, transient: bool = False) -> None:
        for layer, entries in (*enumerate(self.entries), *self.scales.items()):
            if is_transient(self.spec[layer]) == transient:
                entries[list(destinations)] = entries[list(sources)]

    def write(self, layer: int, slots: torch.Tensor, heads: torch.Tensor) -> None:
        """Store keys and values [slots, 2, KV heads, head_dim]. They saturate at the largest number of the format."""
        cache, scales = self.entries[layer], self.scales.get(layer)
        largest = torch.finfo((cache if scales is None else scales).dtype).max
        heads = heads.clamp(-largest, largest)
        if scales is None:
            cache[slots] = heads.to(cache)
        else:
            cache[slots], scales[slots] = quantize_heads(heads.float())

    def read(self, layer: int, slots: torch.Tensor) -> torch.Tensor:
        stored = self.entries[layer][slots].float()
        return dequantize_heads(stored, self.scales[layer][slots]) if layer in self.scales else stored


def page_bytes(spec: CacheSpec, dtype: torch.dtype) -> int:
    store = TorchStore(spec, 1, 1, 0, dtype, "meta")
    return sum(each.nbytes for each in (*store.entries, *store.scales.values()))


class PagedOps(TorchOps):
    def __init__(self, rows: Rows, store: TorchStore) -> None:
        self._rows = rows
        self._store = store
        self._device = store.entries[0].device
        input_embeds = None if rows.input_embeds is None else torch.from_numpy(rows.input_embeds).to(self._device)
        tokens, positions, outputs = map(self._indices, (rows.tokens, rows.positions, rows.outputs))
        super().__init__(store.spec, tokens, positions, outputs, input_embeds, Pointwise())

    def aux_rows(self) -> "PagedOps":
        assert self._rows.aux_rows is not None
        return type(self)(self._rows.aux_rows, self._store)

    def linear_blocks(self, x: torch.Tensor, matrix: TorchMatrix, most: int) -> torch.Tensor:
        outputs = block_outputs(self._rows.blocks)
        y = self.linear(x, matrix.some_rows(self._indices(outputs.clip(max=len(matrix.weight) - 1).tolist())))
        return torch.nn.functional.pad(y, (0, most * BLOCK_OUTPUTS - len(outputs)))

    def short_conv(self, x: torch.Tensor, layer: int, kernel: Floats) -> torch.Tensor:
        before, after, inputs = x.float().chunk(3, 1)
        records, weights = self._store.entries[layer], self._kernel(kernel)
        records[self._written(layer)] = before * inputs
        filtered = recurrent.convolve(records, self._tables(layer), recurrent.row_tokens(self._rows), weights[:-1])
        return after * (filtered + weights[-1])

    def gated_delta(self, mixed: torch.Tensor, controls: torch.Tensor, layer: int, rule: DeltaRule) -> torch.Tensor:
        channels, records = rule.kernel.shape[1], self._store.entries[layer]
        records[self._written(layer)] = torch.cat([mixed[:, :channels], controls], 1).float()
        heads = recurrent.gated_delta(self._rows, records, self._store.states[layer], rule)
        return self.gate(self.pointwise.rms_norm(heads, rule.norm).flatten(1), mixed[:, channels:], "silu")

    def _sequence_ids(self) -> torch.Tensor:
        return self._indices(self._rows.sequences)

    def _write(self, layer: int, keys: torch.Tensor, values: torch.Tensor) -> None:
        self._store.write(layer, self._written(layer), torch.stack([keys, values], 1))

    def _attend(self, layer: int, queries: torch.Tensor, scale: float, options: AttentionOptions) -> torch.Tensor:
        shape, tables, attended = self._attention_cache(layer), self._tables(layer), torch.empty_like(queries)
        for index, row in enumerate(self._rows.outputs if options.outputs_only else range(len(self._rows))):
            path = [*range(self._rows.prefixes[row]), *self._rows.ancestor_slots[row]]
            seen = self._indices([locate(tables[row], slot) for slot in path[-(shape.window or len(path)) :]])
            keys, values = self._store.read(layer, seen).unbind(1)  # each [slot, kv head, head_dim]
            weights = self._softmax(torch.einsum("hgd,shd->hgs", queries[index], keys) * scale, options)
            attended[index] = torch.einsum("hgs,shd->hgd", weights, values)
        return attended.flatten(1)

    def _softmax(self, scores: torch.Tensor, options: AttentionOptions) -> torch.Tensor:
        """The weights for scores [..., KV heads, group, slots]. A sink takes a share, and is then dropped."""
        if options.sinks is None:
            return scores.softmax(-1)
        sinks = self._kernel(options.sinks).view(*scores.shape[-3:-1], 1).expand(*scores.shape[:-1], 1)
        return torch.cat([scores, sinks], -1).softmax(-1)[..., :-1]

    def _tables(self, layer: int) -> list[Sequence[int]]:
        """Each row's page table for this layer."""
        tables = (is_transient(self._cache_spec[layer]) and self._rows.transient_tables) or self._rows.tables
        return [tables[sequence] for sequence in self._rows.sequences]

    def _written(self, layer: int) -> torch.Tensor:
        return self._indices(list(map(locate, self._tables(layer), self._rows.slots)))

    def _indices(self, values: Sequence[int]) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.long).to(self._device)
