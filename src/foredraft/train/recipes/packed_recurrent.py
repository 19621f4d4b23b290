"""The recurrent layers on a packed batch. Each block goes on from the text before its anchor, and no state is stored.

With the decay g(s, t) from token s to token t, gated DeltaNet's state after t is the sum over s <= t of
g(s, t) k_s u_s^T. Its pseudo-values u solve a triangular system (arXiv 2412.06464):

    u_t = strength_t * (v_t - sum over s < t of g(s, t) (k_t . k_s) u_s)

So a block reads the state before its anchor by attention without a softmax, over its text's keys and pseudo-values.
"""

import torch
from torch.nn import functional

from foredraft.ops.protocol import DeltaRule
from foredraft.ops.reference.recurrent import DeltaInputs, delta_inputs
from foredraft.train.data.packing import Batch

_CHUNKS = 8  # A lane is taken in so many parts, since the memory for a part grows with the square of its length.


class ConvolutionContext:
    """The inputs [lanes, length, channels] of a causal convolution, whose `kernel` is [taps, channels]."""

    def __init__(self, batch: Batch, inputs: torch.Tensor, kernel: torch.Tensor) -> None:
        self._batch, self._inputs, self._kernel = batch, inputs, kernel

    def of_lanes(self) -> torch.Tensor:
        """Returns the convolution at every place. None reads the text before its own."""
        length, spare = self._inputs.shape[1], len(self._kernel) - 1
        inputs, texts = functional.pad(self._inputs, (0, 0, spare, 0)), functional.pad(_texts(self._batch), (spare, 0))
        result = self._inputs * self._kernel[-1]
        for tap in range(spare):
            is_same_text = texts[:, tap : tap + length] == texts[:, spare:]
            result += inputs[:, tap : tap + length] * is_same_text[..., None] * self._kernel[tap]
        return result

    def of_blocks(self, own: torch.Tensor) -> torch.Tensor:
        """Returns the convolution of the blocks' inputs [lanes, anchors, size, channels], in that shape."""
        batch, device = self._batch, own.device
        places = batch.anchors[..., None] + torch.arange(1 - len(self._kernel), 0, device=device)
        earlier = self._inputs[torch.arange(len(own), device=device)[:, None, None], places.clamp(min=0)]
        inputs = torch.cat([earlier * (places >= batch.starts[..., None])[..., None], own], 2)
        result = own * self._kernel[-1]
        for tap, weights in enumerate(self._kernel[:-1]):
            result = result + inputs[:, :, tap : tap + own.shape[2]] * weights
        return result


class DeltaContext:
    """The keys and pseudo-values of the lanes in one layer of gated DeltaNet."""

    def __init__(self, batch: Batch, inputs: torch.Tensor, controls: torch.Tensor, rule: DeltaRule) -> None:
        """`inputs` is q, k and v before their convolution, and `controls` is b and a, both [lanes, length, ...]."""
        self._batch, self._rule, self._dtype = batch, rule, inputs.dtype
        self._convolution = ConvolutionContext(batch, inputs, torch.as_tensor(rule.kernel))
        lanes = _by_head(delta_inputs(self._convolution.of_lanes(), controls.float(), rule))
        self._keys, self._totals = lanes.keys.to(self._dtype), lanes.log_decays.cumsum(-1)
        self._values = _pseudo_values(lanes, _texts(batch)[:, None]).to(self._dtype)

    def of_blocks(self, inputs: torch.Tensor, controls: torch.Tensor) -> torch.Tensor:
        """Returns S^T q [lanes, anchors, size, heads, value_dim] for inputs like the lanes', but by anchor and slot.

        Each result is linear in the block's own values and in the state before its anchor. The block's keys fold into
        its queries, so that the state is read once for each row.
        """
        blocks = _by_head(delta_inputs(self._convolution.of_blocks(inputs), controls.float(), self._rule))
        totals = blocks.log_decays.cumsum(-1)
        decays, from_start = _decays(totals), totals.exp()[..., None]
        scores = blocks.queries @ blocks.keys.mT * decays
        weights = _solve(blocks, decays, scores, left=False) * blocks.strengths[..., None, :]
        queries = from_start * blocks.queries - weights @ (from_start * blocks.keys)
        return (weights @ blocks.values + self._read(queries)).movedim(1, 3)

    def _read(self, queries: torch.Tensor) -> torch.Tensor:
        """Multiplies queries [lanes, heads, anchors, size, key_dim] by the state before each anchor."""
        batch, totals, rows = self._batch, self._totals, queries.flatten(2, 3).to(self._dtype)
        at_anchors = totals.take_along_dim((batch.anchors[:, None] - 1).clamp(min=0), 2)
        seen, result = batch.context(), queries.new_zeros(())
        for part in _parts(totals.shape[2]):
            decays = (at_anchors[..., None] - totals[:, :, None, part]).where(seen[:, None, :, part], -torch.inf).exp()
            scores = (rows @ self._keys[:, :, part].mT).unflatten(2, queries.shape[2:4])
            weights = (scores * decays[:, :, :, None].to(self._dtype)).flatten(2, 3)
            result = result + (weights @ self._values[:, :, part]).float()
        return torch.unflatten(result, 2, queries.shape[2:4])


def _pseudo_values(lanes: DeltaInputs, texts: torch.Tensor) -> torch.Tensor:
    """Returns u [lanes, heads, length, value_dim]. The state passes from part to part, but not from text to text."""
    state = lanes.keys.new_zeros(*lanes.keys.shape[:2], lanes.keys.shape[3], lanes.values.shape[3])
    states_text, results = texts[..., :1], []
    for part in _parts(texts.shape[2]):
        tokens, text = DeltaInputs(*(each[:, :, part] for each in lanes)), texts[..., part]
        totals = tokens.log_decays.cumsum(-1)
        decays = _decays(totals) * (text[..., None] == text[..., None, :])
        from_start = (totals.exp() * (text == states_text))[..., None]
        errors = tokens.strengths[..., None] * (tokens.values - from_start * (tokens.keys @ state))
        results.append(_solve(tokens, decays, errors, left=True))
        state = from_start[:, :, -1:] * state + (tokens.keys * decays[:, :, -1, :, None]).mT @ results[-1]
        states_text = text[..., -1:]
    return torch.cat(results, 2)


def _solve(tokens: DeltaInputs, decays: torch.Tensor, other: torch.Tensor, *, left: bool) -> torch.Tensor:
    """Multiplies `other` by the inverse of the pseudo-values' system for these tokens, from the left or the right."""
    system = tokens.strengths[..., None] * (tokens.keys @ tokens.keys.mT) * decays
    return torch.as_tensor(torch.linalg.solve_triangular(system, other, upper=False, left=left, unitriangular=True))


def _decays(totals: torch.Tensor) -> torch.Tensor:
    """Returns g(s, t) as [..., t, s], from the running totals of the log decays. It is 0 where s > t."""
    return (totals[..., None] - totals[..., None, :]).tril().exp().tril()


def _by_head(tokens: DeltaInputs) -> DeltaInputs:
    """Moves the heads to the second axis."""
    return DeltaInputs(*(each.movedim(tokens.strengths.ndim - 1, 1) for each in tokens))


def _texts(batch: Batch) -> torch.Tensor:
    """Numbers the texts of each lane from 1, and returns each place's number. Padding counts as part of the last."""
    return torch.zeros_like(batch.tokens).scatter_(1, batch.starts, 1).cumsum(1)


def _parts(length: int) -> list[slice]:
    """A lane has at least `_CHUNKS` places, so none of these is empty."""
    return [slice(length * index // _CHUNKS, length * (index + 1) // _CHUNKS) for index in range(_CHUNKS)]
