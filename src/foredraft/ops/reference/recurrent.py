"""The recurrent layers in plain PyTorch, on the records of their tokens."""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import torch
from torch.nn import functional

from foredraft.ops.protocol import DeltaRule
from foredraft.ops.rows import Rows, locate


class Token(NamedTuple):
    """A token of one sequence, which follows `prefix` slots and then the slots of `ancestors`, its own being last."""

    prefix: int
    ancestors: tuple[int, ...]

    @property
    def parent(self) -> "Token":
        return Token(self.prefix, self.ancestors[:-1]) if self.ancestors else Token(self.prefix - 1, ())

    def last_slots(self, count: int) -> list[int]:
        """The last slots of its path. Places before the start of the text are negative."""
        return [*range(self.prefix - count, self.prefix), *self.ancestors][-count:]


def row_tokens(rows: Rows) -> list[Token]:
    """A row's path ends at its own slot, even if it attends to later rows of its block."""
    return [
        Token(prefix, tuple(slots[: slots.index(own) + 1] if own in slots else slots))
        for prefix, slots, own in zip(rows.prefixes, rows.ancestor_slots, rows.slots, strict=True)
    ]


def convolve(
    records: torch.Tensor, tables: Sequence[Sequence[int]], tokens: Sequence[Token], kernel: torch.Tensor
) -> torch.Tensor:
    """The causal convolution [tokens, channels] of the records' first channels with `kernel` [taps, channels]."""
    slots = [
        [-1 if slot < 0 else locate(table, slot) for slot in token.last_slots(len(kernel))]
        for table, token in zip(tables, tokens, strict=True)
    ]
    index = torch.tensor(slots, device=records.device)
    return (torch.where(index[..., None] < 0, 0, records[index][..., : kernel.shape[1]]) * kernel).sum(1)


def gated_delta(rows: Rows, records: torch.Tensor, states: torch.Tensor, rule: DeltaRule) -> torch.Tensor:
    """Each row's Sᵀq, as [rows, value heads, value_dim]. `states` is [states, value heads, key_dim, value_dim]."""
    outputs = []
    for sequence, pairs in groupby(zip(rows.sequences, row_tokens(rows), strict=True), lambda pair: pair[0]):
        wanted, table = [token for _, token in pairs], (rows.transient_tables or rows.tables)[sequence]
        (start, first), *saves = rows.states[sequence] if rows.states else [(0, 0)]
        committed = [Token(end + 1, ()) for end in range(start, max(token.prefix for token in wanted))]
        drafts = (Token(prefix, slots[: end + 1]) for prefix, slots in wanted for end in range(len(slots)))
        tokens = [*committed, *dict.fromkeys(drafts)]

        after, read = {Token(start, ()): states[first] if start else torch.zeros_like(states[0])}, {}
        filtered = convolve(records, [table] * len(tokens), tokens, torch.as_tensor(rule.kernel).to(records))
        controls = records[[locate(table, *token.last_slots(1)) for token in tokens], filtered.shape[1] :]
        inputs = delta_inputs(filtered, controls, rule)
        for token, query, key, value, log_decay, strength in zip(tokens, *inputs, strict=True):
            parent = after[token.parent] if token.ancestors else after.pop(token.parent)
            state = log_decay.exp()[:, None, None] * parent
            error = strength[:, None] * (value - torch.einsum("hk,hkv->hv", key, state))
            after[token] = state + key[:, :, None] * error[:, None]
            read[token] = torch.einsum("hk,hkv->hv", query, after[token])
            for end, place in saves:
                if token == Token(end, ()):
                    states[place] = after[token]
        outputs += [read[token] for token in wanted]
    return torch.stack(outputs)


class DeltaInputs(NamedTuple):
    """The first three are [..., value heads, size], and the others are [..., value heads]."""

    queries: torch.Tensor
    keys: torch.Tensor
    values: torch.Tensor
    log_decays: torch.Tensor
    strengths: torch.Tensor


def delta_inputs(filtered: torch.Tensor, controls: torch.Tensor, rule: DeltaRule) -> DeltaInputs:
    """What the delta rule needs of some tokens, from their convolution [..., channels] and their b and a."""
    rates, dt_bias = (torch.as_tensor(each).to(controls) for each in (rule.rates, rule.dt_bias))
    heads, values_width = len(rates), len(rates) * len(rule.norm.weight)
    key_dim, group = (filtered.shape[-1] - values_width) // (2 * rule.key_heads), heads // rule.key_heads
    queries, keys, values = functional.silu(filtered).split([rule.key_heads * key_dim] * 2 + [values_width], -1)
    b, a = controls.chunk(2, -1)

    def unit(x: torch.Tensor) -> torch.Tensor:
        x = x.unflatten(-1, (-1, key_dim))
        x = x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6)
        return x.tile(group, 1) if rule.tiled else x.repeat_interleave(group, -2)

    return DeltaInputs(
        queries=unit(queries) * key_dim**-0.5,
        keys=unit(keys),
        values=values.unflatten(-1, (heads, -1)),
        log_decays=-rates * functional.softplus(a + dt_bias),
        strengths=b.sigmoid(),
    )
