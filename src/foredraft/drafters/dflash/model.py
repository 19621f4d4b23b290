"""DFlash's drafter (arXiv 2602.06036), for every back end and for training.

Its KV cache is made from the target's hidden states, with an entry for each committed token. A block is the newest
token followed by mask tokens. Its rows see that cache and one another, and each mask predicts the token in its place.
"""

from dataclasses import dataclass
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from foredraft.cache.kv import KVCache
from foredraft.drafters.dflash.config import BlockConfig
from foredraft.models.layers import LayerRunner
from foredraft.models.weights import Layer
from foredraft.ops.logits import Logits
from foredraft.ops.protocol import Backend, Matrix, Norm, Ops, Value
from foredraft.ops.rows import Rows


@dataclass(frozen=True, kw_only=True)
class BlockWeights:
    fuse: Matrix
    fused_norm: Norm
    keys_values: list[list[Matrix]]
    """Each layer's key and value projections, without its queries."""
    layers: list[Layer]
    norm: Norm
    embedding: Matrix

    @property
    def nbytes(self) -> int:
        """The size without the embedding, which is usually shared with the target."""
        matrices = [self.fuse, *chain(*self.keys_values)]
        return sum(matrix.nbytes for matrix in matrices) + sum(layer.nbytes for layer in self.layers)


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
            return [ops.linear(forward_blocks(ops, weights), head, norm=weights.norm)]

        def context(ops: Ops[Value]) -> list[Value]:
            extend_context(ops, config, weights)
            return []

        self.config = config
        self.backend = backend
        self.draft_vocab = draft_vocab
        self.nbytes = weights.nbytes + head.nbytes
        self._parts = config, weights, head, draft_vocab, backend
        cache = KVCache(config.decoder.cache, pages, backend)
        self._logits, self._context = cache.compile(logits), cache.compile(context)

    def with_cache(self, pages: int) -> "BlockModel":
        """The same weights with a cache of their own."""
        return BlockModel(*self._parts, pages)

    def write_kv(self, rows: Rows) -> None:
        """Add committed tokens to the cache, from rows whose `input_embeds` are the target's hidden states."""
        self._context(rows)

    def run(self, rows: Rows) -> Logits:
        """Run the rows of blocks, and return logits [outputs, draft vocabulary]."""
        return self._logits(rows)[0]


def extend_context(ops: Ops[Value], config: BlockConfig, weights: BlockWeights) -> None:
    """Turn the target's hidden states [rows, aux layers * hidden] into every layer's keys and values."""
    fused = ops.linear(ops.input_embeds(len(config.aux_hidden_layers) * config.hidden_size), weights.fuse)
    runner = LayerRunner(ops)
    for index, (layer, keys_values) in enumerate(zip(weights.layers, weights.keys_values, strict=True)):
        runner.write_kv(layer, index, fused, keys_values, weights.fused_norm)


def forward_blocks(ops: Ops[Value], weights: BlockWeights) -> Value:
    """The hidden states of the rows that ask for logits, before the final norm."""
    runner, x = LayerRunner(ops), ops.embed(weights.embedding)
    for index, layer in enumerate(weights.layers):
        x = runner.feed_forward(layer, runner.attend(layer, index, x, outputs_only=layer is weights.layers[-1]))
    return x
