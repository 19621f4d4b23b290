"""The assistant's arithmetic, for every back end.

Its layers have only queries, so it keeps no cache and reads no prompt. Every row has the newest token's position, and
sees the tokens before that one:

    h      = the state from which the target chose the newest token, or the parent row's `out` after a draft token
    x      = norm(layers(pre_projection(concat(the target's embedding of the token, h))))
    out    = post_projection(x)
    logits = head(x), only for the clusters whose centroids score best against x
"""

from dataclasses import dataclass

from foredraft.cache.kv import KVCache
from foredraft.drafters.state.assistant.config import AssistantConfig
from foredraft.drafters.state.assistant.head import ClusteredHead, Head
from foredraft.drafters.state.model import Prediction, StateModel
from foredraft.models.decoder import Decoder
from foredraft.models.layers import LayerRunner
from foredraft.models.loaders import WeightLoader
from foredraft.models.weights import Layer, load_final_norm, load_layer
from foredraft.ops.arrays import Array
from foredraft.ops.protocol import Matrix, Norm, Ops, Value
from foredraft.ops.row_arrays import RowArrays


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


def load_assistant_weights(loader: WeightLoader, config: AssistantConfig) -> AssistantWeights:
    hidden, theirs, clusters = loader.spec.hidden_size, config.target_hidden_size, config.clusters
    return AssistantWeights(
        pre_projection=loader.matrix({f"{config.prefix}pre_projection": hidden}, 2 * theirs),
        layers=[load_layer(loader, index) for index in range(len(loader.spec.layers))],
        norm=load_final_norm(loader),
        post_projection=loader.matrix({f"{config.prefix}post_projection": theirs}, hidden),
        centroids=loader.matrix({"masked_embedding.centroids": clusters.total}, hidden) if clusters else None,
    )


class AssistantModel(StateModel):
    """Its states are h, and it runs in `cache`, which has the layers of the target's."""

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

        super().__init__(target.backend, config.decoder.vocab_size, config.target_hidden_size)
        xp, hidden = target.backend.arrays, config.decoder.hidden_size
        self._forward = cache.compile(forward)
        self._clustered = ClusteredHead(head, config.clusters, hidden, cache, xp) if config.clusters else None

    def absorb(self, rows: RowArrays) -> Array:
        assert rows.input_embeds is not None
        return rows.input_embeds[rows.outputs]

    def predict(self, rows: RowArrays) -> Prediction:
        scores, out, x = self._forward(rows)
        logits, vocabulary = self._clustered.logits(rows, x, scores) if self._clustered else (scores, None)
        return Prediction(logits, vocabulary, out)

    def own_rows(self, rows: RowArrays) -> RowArrays:
        """Nodes never see one another, and none writes to its slot."""
        newest = rows.prefixes - 1
        return rows._replace(positions=newest, prefixes=newest, ancestor_slots=rows.ancestor_slots[:, :0])
