"""The arithmetic of the CPU's attention over an 8-bit cache, in plain PyTorch."""

from functools import partialmethod

import torch

from foredraft.ops.cache_spec import KV_GROUP
from foredraft.ops.reference.paged import PagedOps
from foredraft.ops.rows import locate

BLOCK = 64


def rounded(numbers, size, largest):
    """Round along the last axis to whole steps, of which the largest in each run of `size` numbers has `largest`."""
    runs = numbers.split(size, -1)
    steps = [run.abs().amax(-1, keepdim=True).clamp(min=1e-30) / largest for run in runs]
    return torch.cat([(run / step).round() * step for run, step in zip(runs, steps, strict=True)], -1)


def imitate(instruction_set, monkeypatch):
    """Make the reference back end attend as these kernels do."""
    largest_query = 63 if instruction_set in ("avx2", "avx512") else 127
    monkeypatch.setattr(PagedOps, "_attend", partialmethod(attend, largest_query))


def attend(ops, largest_query, layer, queries, scale, options):
    rows, store, window = ops._rows, ops._store, ops._attention_cache(layer).window
    attended = torch.empty_like(queries)
    for row, table in enumerate(ops._tables(layer)):
        path = [*range(rows.prefixes[row]), *rows.ancestor_slots[row]]
        start = max(0, len(path) - (window or len(path)))
        slots = torch.tensor([locate(table, slot) for slot in path[start:]])
        keys, codes = store.read(layer, slots)[:, 0], store.entries[layer][slots, 1].float()
        scores = torch.einsum("hgd,shd->hgs", rounded(queries[row] * scale, KV_GROUP, largest_query), keys)
        scales = store.scales[layer][slots, 1].float().repeat_interleave(KV_GROUP, -1)[..., : codes.shape[-1]]
        weights = torch.einsum("hgs,shd->hgds", ops._softmax(scores, options), scales)
        weights = rounded(torch.nn.functional.pad(weights, (start, 0)), BLOCK, 127)[..., start:]
        attended[row] = torch.einsum("hgds,shd->hgd", weights, codes)
    return attended.flatten(1)
