"""The MTP head's arithmetic, for every back end. It shares the target's embedding and head.

The row at position t pairs a state h with token t + 1, and predicts token t + 2:

    h      = the target's state at t after its final norm, or the parent row's `out` after a draft token
    out    = norm(layer(fc(concat(norm(embed(token)), norm(h)))))
    logits = head(out)
"""

from dataclasses import dataclass

from foredraft.cache.kv import KVCache
from foredraft.drafters.state.model import Prediction, StateModel
from foredraft.drafters.state.mtp.shortlist import Shortlist
from foredraft.models.blocks.attention import load_keys_values
from foredraft.models.layers import LayerRunner
from foredraft.models.loaders import WeightLoader
from foredraft.models.spec import ModelSpec
from foredraft.models.weights import Layer, Weights, load_final_norm, load_layer
from foredraft.ops.arrays import Array
from foredraft.ops.protocol import Backend, Matrix, Norm, Ops, Value
from foredraft.ops.row_arrays import RowArrays


@dataclass(frozen=True, kw_only=True)
class MtpWeights:
    embedding_norm: Norm
    hidden_norm: Norm
    fuse: Matrix
    layer: Layer
    keys_values: list[Matrix]
    """The layer's key and value projections, without its queries."""
    norm: Norm

    @property
    def nbytes(self) -> int:
        return self.layer.nbytes + sum(matrix.nbytes for matrix in (self.fuse, *self.keys_values))


def load_mtp_weights(loader: WeightLoader) -> MtpWeights:
    """The loader's spec is a `ModelSpec.mtp_spec`."""
    names, hidden = loader.spec.names, loader.spec.hidden_size
    return MtpWeights(
        embedding_norm=loader.norm(names.mtp_embedding_norm, hidden),
        hidden_norm=loader.norm(names.mtp_hidden_norm, hidden),
        fuse=loader.matrix({names.mtp_fuse: hidden}, 2 * hidden),
        layer=load_layer(loader, 0, fuses_norms=False),
        keys_values=load_keys_values(loader, 0),
        norm=load_final_norm(loader),
    )


class MtpModel(StateModel):
    """Its states are h, and its KV cache has `pages` pages."""

    def __init__(self, spec: ModelSpec, weights: MtpWeights, target: Weights, backend: Backend, pages: int) -> None:
        def fused(ops: Ops[Value], state: Value) -> Value:
            embedded = ops.rms_norm(ops.embed(target.embedding), weights.embedding_norm)
            return ops.linear(ops.concat([embedded, ops.rms_norm(state, weights.hidden_norm)]), weights.fuse)

        def extend_context(ops: Ops[Value]) -> list[Value]:
            """With only one layer, a row's key and value do not depend on other rows, so nothing needs to attend."""
            state, layer = ops.rms_norm(ops.input_embeds(spec.hidden_size), target.norm), weights.layer
            LayerRunner(ops).write_kv(layer, 0, fused(ops, state), weights.keys_values, layer.attention_norm)
            return [ops.gather_output_rows(state)]

        def forward(ops: Ops[Value]) -> list[Value]:
            runner = LayerRunner(ops)
            x = runner.attend(weights.layer, 0, fused(ops, ops.input_embeds(spec.hidden_size)))
            out = ops.rms_norm(runner.feed_forward(weights.layer, x), weights.norm)
            return [ops.linear_blocks(out, target.head, self.shortlist.most), out]

        super().__init__(backend, spec.vocab_size, spec.hidden_size)
        self.shortlist = Shortlist(backend.arrays, spec.vocab_size)
        self.cache = cache = KVCache(spec.cache, pages, backend)
        self._extend_context, self._forward = cache.compile(extend_context), cache.compile(forward)

    def absorb(self, rows: RowArrays) -> Array:
        self.shortlist.add(rows.tokens * (rows.slots >= 0))  # Padding counts as token 0, which is always listed.
        return self._extend_context(rows)[0]

    def predict(self, rows: RowArrays) -> Prediction:
        blocks, tokens = self.shortlist.listed()
        logits, out = self._forward(rows._replace(blocks=blocks))
        return Prediction(logits[:, : len(tokens)], tokens, out)

    def forget(self) -> None:
        self.shortlist.forget()
