"""EAGLE-3's arithmetic, for every back end.

The row at position t pairs a state g with token t + 1, and predicts token t + 2:

    g      = fc(the target's hidden states at t, side by side), or the parent row's `out` after a draft token
    r      = g + attention(concat(norm(embed(token)), hidden_norm(g)))
    out    = r + mlp(norm(r))
    logits = head(norm(out))
"""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from foredraft.cache.kv import KVCache
from foredraft.drafters.state.eagle.config import EagleConfig
from foredraft.drafters.state.eagle.weights import EagleWeights
from foredraft.models.layers import LayerRunner
from foredraft.ops.cache_spec import without_windows
from foredraft.ops.logits import Logits
from foredraft.ops.protocol import Backend, Floats, Matrix, Norm, Ops, Value
from foredraft.ops.rows import Rows


@dataclass(frozen=True, kw_only=True)
class EagleParts:
    config: EagleConfig
    weights: EagleWeights
    embedding: Matrix
    head: Matrix
    draft_vocab: NDArray[np.int64] | None
    """The token id of each output of the head, or None if it covers the whole vocabulary."""


class EagleModel:
    """A drafter that is ready to run, with a KV cache of `pages` pages."""

    def __init__(self, parts: EagleParts, backend: Backend, pages: int) -> None:
        self.config = parts.config
        self.window = parts.config.decoder.sliding_window
        self._parts = parts
        cache = KVCache(without_windows(parts.config.decoder.cache), pages, backend)
        self._extend_context = cache.compile(lambda ops: _extend_context(ops, parts))
        self._forward = cache.compile(lambda ops: _forward(ops, parts))

    def write_kv(self, rows: Rows, states: Floats) -> Floats:
        """Add committed rows to the KV cache, from the target's hidden states [rows, states * target hidden].

        Returns g for the rows in `rows.outputs`, as [outputs, hidden].
        """
        weights = self._parts.weights
        if weights.joined_norm:
            states = _rms_norm(states, weights.joined_norm)
        if norms := weights.state_norms:
            states = np.hstack([*map(_rms_norm, np.hsplit(states, len(norms)), norms)])
        return np.asarray(self._extend_context(replace(rows, input_embeds=states))[0])

    def run(self, rows: Rows, states: Floats) -> tuple[Logits, Floats]:
        """From each row's g [rows, hidden], return logits [rows, vocabulary] and the g of each row's children."""
        logits, out = self._forward(replace(rows, input_embeds=states))
        vocab_size, draft_vocab = self.config.decoder.vocab_size, self._parts.draft_vocab
        if draft_vocab is None:
            return logits, np.asarray(out)
        spread = np.full((len(rows), vocab_size), -np.inf, np.float32)
        spread[:, draft_vocab] = np.asarray(logits)
        return spread, np.asarray(out)


def _extend_context(ops: Ops[Value], parts: EagleParts) -> list[Value]:
    """With only one layer, a row's key and value do not depend on other rows, so nothing needs to attend."""
    config, weights = parts.config, parts.weights
    state = ops.linear(ops.input_embeds(config.num_states * config.target_hidden_size), weights.fuse)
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


def _rms_norm(x: Floats, norm: Norm) -> Floats:
    """The back ends cannot normalise part of a row, and the target's hidden states pass through the host anyway."""
    return np.asarray(x / np.sqrt(np.square(x).mean(1, keepdims=True) + norm.eps) * norm.weight, np.float32)
