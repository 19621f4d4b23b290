"""The operations that read and write a paged cache, in plain PyTorch."""

import math
from collections.abc import Sequence

import torch

from foredraft.ops.cache_spec import CacheSpec, LayerCache, RecurrentCache, is_transient, state_shapes
from foredraft.ops.protocol import AttentionOptions, DeltaRule, Floats
from foredraft.ops.reference import recurrent
from foredraft.ops.reference.ops import Pointwise, TorchMatrix, TorchOps
from foredraft.ops.rows import BLOCK_OUTPUTS, PAGE_SIZE, Rows, block_outputs, locate


class TorchStore:
    """For each layer, keys and values [slots, 2, KV heads, head_dim] or records [slots, width], and any states."""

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
        self.states = {
            index: torch.empty(states, *shape, device=device)
            for index, layer in enumerate(spec)
            for shape in state_shapes((layer,))
        }

    def copy(self, sources: Sequence[int], destinations: Sequence[int], /, *, transient: bool = False) -> None:
        for layer, entries in zip(self.spec, self.entries, strict=True):
            if is_transient(layer) == transient:
                entries[list(destinations)] = entries[list(sources)]


def page_bytes(spec: CacheSpec, dtype: torch.dtype) -> int:
    return sum(each.nbytes for each in TorchStore(spec, 1, 1, 0, dtype, "meta").entries)


def state_bytes(spec: CacheSpec) -> int:
    return 4 * sum(map(math.prod, state_shapes(spec)))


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
        cache = self._store.entries[layer]
        largest = torch.finfo(cache.dtype).max
        cache[self._written(layer)] = torch.stack([keys, values], 1).clamp(-largest, largest).to(cache)

    def _attend(self, layer: int, queries: torch.Tensor, scale: float, options: AttentionOptions) -> torch.Tensor:
        shape, tables, attended = self._attention_cache(layer), self._tables(layer), torch.empty_like(queries)
        for index, row in enumerate(self._rows.outputs if options.outputs_only else range(len(self._rows))):
            path = [*range(self._rows.prefixes[row]), *self._rows.ancestor_slots[row]]
            seen = self._indices([locate(tables[row], slot) for slot in path[-(shape.window or len(path)) :]])
            keys, values = self._store.entries[layer][seen].float().unbind(1)  # each [slot, kv head, head_dim]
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
