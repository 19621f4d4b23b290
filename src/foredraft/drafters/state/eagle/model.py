"""EAGLE-3's arithmetic, for every back end.

The row at position t pairs a state g with token t + 1, and predicts token t + 2:

    g      = fc(the target's hidden states at t, side by side), or the parent row's `out` after a draft token
    r      = g + attention(concat(norm(embed(token)), hidden_norm(g)))
    out    = r + mlp(norm(r))
    logits = head(norm(out))
"""

from dataclasses import dataclass

from foredraft.cache.kv import KVCache
from foredraft.drafters.loading.draft_vocab import DraftVocab
from foredraft.drafters.state.eagle.config import EagleConfig
from foredraft.drafters.state.eagle.weights import EagleWeights
from foredraft.drafters.state.model import Prediction, StateModel
from foredraft.models.layers import LayerRunner
from foredraft.ops.arrays import Array
from foredraft.ops.protocol import Backend, Matrix, Ops, Value
from foredraft.ops.row_arrays import RowArrays


@dataclass(frozen=True, kw_only=True)
class EagleParts:
    config: EagleConfig
    weights: EagleWeights
    embedding: Matrix
    head: Matrix
    draft_vocab: DraftVocab | None
    """The token id of each output of the head, or None if it covers the whole vocabulary."""


class EagleModel(StateModel):
    """Its states are g, and its KV cache has `pages` pages."""

    def __init__(self, parts: EagleParts, backend: Backend, pages: int) -> None:
        spec = parts.config.decoder
        super().__init__(backend, spec.vocab_size, spec.hidden_size)
        self._vocabulary = None if parts.draft_vocab is None else backend.arrays.upload(parts.draft_vocab)
        self.cache = cache = KVCache(spec.cache, pages, backend)
        self._extend_context = cache.compile(lambda ops: _extend_context(ops, parts))
        self._forward = cache.compile(lambda ops: _forward(ops, parts))

    def absorb(self, rows: RowArrays) -> Array:
        return self._extend_context(rows)[0]

    def predict(self, rows: RowArrays) -> Prediction:
        logits, out = self._forward(rows)
        return Prediction(logits, self._vocabulary, out)


def _extend_context(ops: Ops[Value], parts: EagleParts) -> list[Value]:
    """With only one layer, a row's key and value do not depend on other rows, so nothing needs to attend."""
    config, weights = parts.config, parts.weights
    width = config.target_hidden_size
    states = ops.input_embeds(config.num_states * width)
    if weights.joined_norm:
        states = ops.rms_norm(states, weights.joined_norm)
    if norms := weights.state_norms:
        states = ops.concat([ops.rms_norm(ops.columns(states, i * width, width), norm) for i, norm in enumerate(norms)])
    state = ops.linear(states, weights.fuse)
    inputs = _beside_embedding(ops, parts, ops.rms_norm(state, weights.hidden_norm))
    LayerRunner(ops).write_kv(weights.layer, 0, inputs, weights.keys_values, None)
    return [ops.gather_output_rows(state)]


def _forward(ops: Ops[Value], parts: EagleParts) -> list[Value]:
    config, weights, runner = parts.config, parts.weights, LayerRunner(ops)
    state = ops.input_embeds(config.decoder.hidden_size)
    normed = ops.rms_norm(state, weights.hidden_norm)
    residual = normed if config.norm_before_residual else state
    x = runner.attend(weights.layer, 0, residual, inputs=_beside_embedding(ops, parts, normed))
    out = runner.feed_forward(weights.layer, x)
    logits = ops.linear(out, parts.head, norm=weights.norm if config.norm_before_head else None)
    return [logits, ops.rms_norm(out, weights.norm) if config.norm_output else out]


def _beside_embedding(ops: Ops[Value], parts: EagleParts, normed_state: Value) -> Value:
    return ops.concat([ops.rms_norm(ops.embed(parts.embedding), parts.weights.layer.attention_norm), normed_state])
