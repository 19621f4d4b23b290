"""The arithmetic of the CPU's attention over an 8-bit cache, in plain PyTorch."""

from functools import partialmethod, reduce

import torch
from torch.nn.functional import pad

from foredraft.ops.reference.backend import ReferenceBackend
from foredraft.ops.reference.paged import PagedOps
from foredraft.ops.rows import locate

BLOCK = 64
HADAMARD = reduce(torch.kron, 6 * [torch.tensor([[1.0, 1.0], [1.0, -1.0]])]) / 8
WEIGHT_NORM = 208


def turned(heads):
    """Pad with zeros, and transform each 64 dimensions. Doing it again undoes it."""
    return (pad(heads, (0, -heads.shape[-1] % 64)).unflatten(-1, (-1, 64)) @ HADAMARD).flatten(-2)


def largest(numbers):
    return numbers.abs().amax(-1, keepdim=True)


def largest_sum(numbers):
    """Of the numbers whose products x86 adds up in 16 bits if it has no VNNI."""
    return largest(numbers.unflatten(-1, (-1, 4, 2, 2)).sum((-3, -1)).flatten(-2))


def step_within(norm, numbers):
    return torch.maximum(largest(numbers) / 127, largest_sum(numbers.square()).sqrt() / (norm - 1.5))


def in_steps(numbers, step):
    return (numbers / step.clamp(min=1e-32)).round()


def imitation(instruction_set, monkeypatch):
    """A reference back end that attends as these kernels do."""
    monkeypatch.setattr(PagedOps, "_attend", partialmethod(attend, instruction_set))
    return ReferenceBackend(torch.float32)


def attend(ops, instruction_set, layer, queries, scale, options):
    in_shorts, largest_weight = instruction_set in ("avx2", "avx512"), 255 if "avx" in instruction_set else 127
    rows, window = ops._rows, ops._attention_cache(layer).window
    attended, queries = torch.empty_like(queries), turned(queries * scale)
    step = largest(queries) / 127
    if in_shorts:
        pairs = queries.unflatten(-1, (-1, 2)).sum(-1)
        step = torch.maximum(step_within(32767 / WEIGHT_NORM, queries), largest(pairs) / 127)
    queries = in_steps(queries, step) * step
    for row, table in enumerate(ops._tables(layer)):
        path = [*range(rows.prefixes[row]), *rows.ancestor_slots[row]]
        start = max(0, len(path) - (window or len(path)))
        slots = torch.tensor([locate(table, slot) for slot in path[start:]])
        heads = turned(ops._store.read(layer, slots).clamp(-65504, 65504))
        scales = step_within(WEIGHT_NORM, heads)
        codes = in_steps(heads, scales)
        scores = torch.einsum("hgd,shd->hgs", queries[row], (codes * scales)[:, 0])
        weights = ops._softmax(scores, options) * scales[:, 1, :, 0].T[:, None]
        blocks = pad(weights, (start, -len(path) % BLOCK)).unflatten(-1, (-1, BLOCK))
        step = largest_sum(blocks) / 254 if in_shorts else largest(blocks) / largest_weight
        weights = (in_steps(blocks, step) * step).flatten(-2)[..., start : len(path)]
        attended[row] = turned(torch.einsum("hgs,shd->hgd", weights, codes[:, 1]))[..., : attended.shape[-1]]
    return attended.flatten(1)
