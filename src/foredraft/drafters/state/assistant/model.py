"""The assistant's arithmetic, for every back end.

Its layers have only queries, so it keeps no cache and reads no prompt. Every row has the newest token's position, and
sees the tokens before that one:

    h      = the state from which the target chose the newest token, or the parent row's `out` after a draft token
    x      = norm(layers(pre_projection(concat(the target's embedding of the token, h))))
    out    = post_projection(x)
    logits = head(x), only for the clusters whose centroids score best against x
"""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from foredraft.cache.kv import KVCache
from foredraft.drafters.state.assistant.config import AssistantConfig
from foredraft.drafters.state.partial_head import block_count, spread
from foredraft.models.decoder import Decoder
from foredraft.models.layers import LayerRunner
from foredraft.models.loaders import WeightLoader
from foredraft.models.weights import Layer, load_final_norm, load_layer
from foredraft.ops.logits import Floats, Logits
from foredraft.ops.protocol import Matrix, Norm, Ops, Value
from foredraft.ops.rows import BLOCK_OUTPUTS, Rows

_ROWS_AT_ONCE = 8  # So many rows compute the clusters that any of them has chosen.


@dataclass(frozen=True, kw_only=True)
class AssistantWeights:
    """Everything but the head."""

    pre_projection: Matrix
    layers: list[Layer]
    norm: Norm
    post_projection: Matrix
    centroids: Matrix | None

    @property
    def nbytes(self) -> int:
        matrices = filter(None, (self.pre_projection, self.post_projection, self.centroids))
        return sum(matrix.nbytes for matrix in matrices) + sum(layer.nbytes for layer in self.layers)


@dataclass(frozen=True)
class Head:
    matrix: Matrix
    tokens: NDArray[np.int64]
    """The token of each of its outputs, which lie cluster after cluster."""


def load_assistant_weights(loader: WeightLoader, config: AssistantConfig) -> AssistantWeights:
    hidden, theirs, clusters = loader.spec.hidden_size, config.target_hidden_size, config.clusters
    return AssistantWeights(
        pre_projection=loader.matrix({f"{config.prefix}pre_projection": hidden}, 2 * theirs),
        layers=[load_layer(loader, index) for index in range(len(loader.spec.layers))],
        norm=load_final_norm(loader),
        post_projection=loader.matrix({f"{config.prefix}post_projection": theirs}, hidden),
        centroids=loader.matrix({"masked_embedding.centroids": clusters.total}, hidden) if clusters else None,
    )


class AssistantModel:
    """An assistant that is ready to run in `cache`, which has the layers of the target's."""

    def __init__(
        self, config: AssistantConfig, weights: AssistantWeights, head: Head, target: Decoder, cache: KVCache
    ) -> None:
        def forward(ops: Ops[Value]) -> list[Value]:
            embedded = ops.scale(ops.embed(target.weights.embedding), target.config.embedding_scale)
            x = ops.linear(ops.concat([embedded, ops.input_embeds(config.target_hidden_size)]), weights.pre_projection)
            runner = LayerRunner(ops)
            for index, layer in enumerate(weights.layers):
                x = ops.scale(runner.feed_forward(layer, runner.attend(layer, index, x)), layer.scale)
            x = ops.rms_norm(x, weights.norm)
            return [ops.linear(x, weights.centroids or head.matrix), ops.linear(x, weights.post_projection), x]

        def some_logits(ops: Ops[Value]) -> list[Value]:
            most = min(block_count(len(head.tokens)), _ROWS_AT_ONCE * self._chosen * (block_count(self._size) + 1))
            return [ops.linear_blocks(ops.input_embeds(config.decoder.hidden_size), head.matrix, most)]

        total, self._chosen = config.clusters or (1, 1)
        self._size = len(head.tokens) // total
        self._tokens = head.tokens
        self._forward = cache.compile(forward)
        self._some_logits = cache.compile_without_cache(some_logits) if config.clusters else None

    def run(self, rows: Rows, states: Floats) -> tuple[Logits, Floats]:
        """From each row's h [rows, target hidden], return logits [rows, vocabulary] and the h of its children."""
        scores, out, x = self._forward(replace(rows, input_embeds=states))
        if not self._some_logits:
            return scores, np.asarray(out)
        best = np.argpartition(np.asarray(scores), -self._chosen)[:, -self._chosen :]
        hidden, parts = np.asarray(x), (slice(at, at + _ROWS_AT_ONCE) for at in range(0, len(rows), _ROWS_AT_ONCE))
        return np.concatenate([self._logits(hidden[part], best[part]) for part in parts]), np.asarray(out)

    def _logits(self, hidden: Floats, clusters: NDArray[np.intp]) -> Floats:
        assert self._some_logits
        starts = self._size * np.unique(clusters)
        spans = (range(start // BLOCK_OUTPUTS, block_count(start + self._size)) for start in starts.tolist())
        rows = Rows(input_embeds=hidden, blocks=sorted(set().union(*spans)))
        rows.add_sequence([0], [0] * len(hidden))
        return spread(self._some_logits(rows)[0], rows.blocks, self._tokens)
