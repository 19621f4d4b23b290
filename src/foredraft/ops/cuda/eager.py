"""Passes that the Triton kernels cannot run, as ordinary PyTorch operations. They are not captured as CUDA graphs."""

from itertools import groupby

import numpy as np
import torch
from torch.nn import functional

from foredraft.ops.protocol import AttentionOptions
from foredraft.ops.reference.ops import TorchMatrix
from foredraft.ops.reference.paged import PagedOps
from foredraft.ops.rows import PAGE_SIZE


class EagerOps(PagedOps):
    """Unlike the reference, it multiplies in the weights' own type, and a sequence's rows attend together."""

    def _multiply(self, x: torch.Tensor, matrix: TorchMatrix) -> torch.Tensor:
        return functional.linear(x.to(matrix.weight.dtype), matrix.weight, matrix.bias).float()

    def _attend(self, layer: int, queries: torch.Tensor, scale: float, options: AttentionOptions) -> torch.Tensor:
        rows, tables, attended, done = self._rows, self._tables(layer), torch.empty_like(queries), 0
        for _, run in groupby(rows.outputs if options.outputs_only else range(len(rows)), rows.sequences.__getitem__):
            own = list(run)
            slots, seen = self._seen(own, self._attention_cache(layer).window)
            places = np.asarray(tables[own[0]])[slots // PAGE_SIZE] * PAGE_SIZE + slots % PAGE_SIZE
            keys, values = self._store.entries[layer][torch.from_numpy(places).to(self._device)].float().unbind(1)
            scores = torch.einsum("rhgd,shd->rhgs", queries[done : done + len(own)], keys) * scale
            scores = scores.masked_fill(~torch.from_numpy(seen).to(self._device)[:, None, None], -torch.inf)
            attended[done : done + len(own)] = torch.einsum("rhgs,shd->rhgd", self._softmax(scores, options), values)
            done += len(own)
        return attended.flatten(1)

    def _seen(self, own: list[int], window: int | None) -> tuple[np.ndarray, np.ndarray]:
        """The slots that any of these rows of one sequence sees, and a mask [rows, slots] of which row sees which."""
        paths = [(self._rows.prefixes[row], self._rows.ancestor_slots[row]) for row in own]
        seen = np.zeros((len(own), max(max([prefix - 1, *slots]) for prefix, slots in paths) + 1), bool)
        for mask, (prefix, ancestors) in zip(seen, paths, strict=True):
            start = max(0, prefix + len(ancestors) - window) if window else 0
            mask[start:prefix] = mask[list(ancestors[max(0, start - prefix) :])] = True
        slots = np.flatnonzero(seen.any(0))
        return slots, seen[:, slots]
