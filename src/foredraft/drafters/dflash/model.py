"""DFlash's drafter (arXiv 2602.06036), for every back end and for training.

Its cache holds keys and values made from the target's states, one for each committed token. A block is the newest
token followed by masks. Its rows see that cache and one another, and each mask's row predicts its own place.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from foredraft.drafters.dflash.config import BlockConfig
from foredraft.models.decoder import cache_shape, feed_forward
from foredraft.models.weights import Layer
from foredraft.ops.logits import Logits
from foredraft.ops.protocol import Backend, Matrix, Norm, Ops, Value
from foredraft.ops.rows import Rows


@dataclass(frozen=True, kw_only=True)
class BlockWeights:
    fuse: Matrix
    fused_norm: Norm
    keys_values: list[Matrix]
    """Each layer's key and value projections, without its queries."""
    layers: list[Layer]
    norm: Norm
    embedding: Matrix

    @property
    def nbytes(self) -> int:
        """Without the embedding, which is as a rule the target's."""
        return sum(each.nbytes for each in (self.fuse, *self.keys_values)) + sum(each.nbytes for each in self.layers)


class BlockModel:
    """A drafter that is ready to run. `draft_vocab` gives the token of each logit, unless the head is whole."""

    def __init__(
        self,
        config: BlockConfig,
        weights: BlockWeights,
        head: Matrix,
        draft_vocab: NDArray[np.int64] | None,
        backend: Backend,
        pages: int,
    ) -> None:
        def logits(ops: Ops[Value]) -> list[Value]:
            return [ops.linear(fill_blocks(ops, config, weights), head, norm=weights.norm)]

        def context(ops: Ops[Value]) -> list[Value]:
            extend_context(ops, config, weights)
            return []

        self.config = config
        self.backend = backend
        self.draft_vocab = draft_vocab
        self.nbytes = weights.nbytes + head.nbytes
        self._parts = config, weights, head, draft_vocab, backend
        store = backend.kv_store(cache_shape(config.decoder), pages)
        self._logits, self._context = backend.compile(logits, store), backend.compile(context, store)

    def with_cache(self, pages: int) -> "BlockModel":
        """The same weights with a cache of their own."""
        return BlockModel(*self._parts, pages)

    def write_kv(self, rows: Rows) -> None:
        """Add committed tokens to the cache, from rows whose vectors are the target's states."""
        self._context(rows)

    def run(self, rows: Rows) -> Logits:
        """Rows of blocks to logits [outputs, shortlist]."""
        return self._logits(rows)[0]


def extend_context(ops: Ops[Value], config: BlockConfig, weights: BlockWeights) -> None:
    fused = ops.linear(ops.input_embeds(len(config.aux_hidden_layers) * config.decoder.hidden_size), weights.fuse)
    rope_table = ops.rope_table(config.decoder.rope_frequencies)
    for index, (layer, keys_values) in enumerate(zip(weights.layers, weights.keys_values, strict=True)):
        ops.write_kv(ops.linear(fused, keys_values, norm=weights.fused_norm), rope_table, index, layer.key_norm)


def fill_blocks(ops: Ops[Value], config: BlockConfig, weights: BlockWeights) -> Value:
    """The states of the rows that ask for logits, before the final norm."""
    x = ops.embed(weights.embedding)
    rope_table = ops.rope_table(config.decoder.rope_frequencies)
    for index, layer in enumerate(weights.layers):
        qkv = ops.linear(x, layer.qkv, norm=layer.attention_norm)
        heads = ops.attention(qkv, rope_table, index, layer.query_norm, layer.key_norm)
        if layer is weights.layers[-1]:
            x, heads = ops.gather_output_rows(x), ops.gather_output_rows(heads)
        x = feed_forward(ops, layer, ops.linear(heads, layer.out, residual=x))
    return x
