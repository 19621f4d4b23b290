"""DFlash's drafter (arXiv 2602.06036), for every back end and for training.

Its cache holds keys and values made from the target's states, one for each committed token. A block is the newest
token followed by masks. Its rows see that cache and one another, and each mask's row predicts its own place.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from foredraft.model.block_config import BlockConfig
from foredraft.model.decoder import cache_shape, feed_forward
from foredraft.model.weights import Layer
from foredraft.ops.backend import Backend, Matrix, Norm, Ops, Value
from foredraft.ops.results import Results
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
    """A drafter that is ready to run. `shortlist` gives the token of each of its head's outputs, unless it has all."""

    def __init__(
        self,
        config: BlockConfig,
        weights: BlockWeights,
        head: Matrix,
        shortlist: NDArray[np.int64] | None,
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
        self.shortlist = shortlist
        self.nbytes = weights.nbytes + head.nbytes
        self._parts = config, weights, head, shortlist, backend
        store = backend.kv_store(cache_shape(config.decoder), pages)
        self._logits, self._context = backend.compile(logits, store), backend.compile(context, store)

    def with_cache(self, pages: int) -> "BlockModel":
        """The same weights with a cache of their own."""
        return BlockModel(*self._parts, pages)

    def remember(self, rows: Rows) -> None:
        """Add committed tokens to the cache, from rows whose vectors are the target's states."""
        self._context(rows)

    def run(self, rows: Rows) -> Results:
        """Rows of blocks to logits [outputs, shortlist]."""
        return self._logits(rows)[0]


def extend_context(ops: Ops[Value], config: BlockConfig, weights: BlockWeights) -> None:
    fused = ops.linear(ops.vectors(len(config.taps) * config.decoder.hidden_size), weights.fuse)
    rotation = ops.rotation(config.decoder.rope_frequencies)
    for index, (layer, keys_values) in enumerate(zip(weights.layers, weights.keys_values, strict=True)):
        ops.remember(ops.linear(fused, keys_values, norm=weights.fused_norm), rotation, index, layer.key_norm)


def fill_blocks(ops: Ops[Value], config: BlockConfig, weights: BlockWeights) -> Value:
    """The states of the rows that ask for logits, before the final norm."""
    x = ops.embed(weights.embedding)
    rotation = ops.rotation(config.decoder.rope_frequencies)
    for index, layer in enumerate(weights.layers):
        qkv = ops.linear(x, layer.qkv, norm=layer.attention_norm)
        heads = ops.attention(qkv, rotation, index, layer.query_norm, layer.key_norm)
        if layer is weights.layers[-1]:
            x, heads = ops.select(x), ops.select(heads)
        x = feed_forward(ops, layer, ops.linear(heads, layer.out, residual=x))
    return x
