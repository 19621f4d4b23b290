"""The one decoder definition, for every family and every back end."""

from collections.abc import Sequence
from dataclasses import replace

from foredraft.model.config import ModelConfig
from foredraft.model.weights import Weights
from foredraft.ops.backend import Backend, CacheShape, Floats, Ops, Value
from foredraft.ops.rows import Rows, locate


class Decoder:
    """A model that is ready to run: its weights, and its keys and values for `pages` pages."""

    def __init__(self, config: ModelConfig, weights: Weights, backend: Backend, pages: int) -> None:
        self.config = config
        self.weights = weights
        self.backend = backend
        self._store = backend.kv_store(cache_shape(config), pages)
        self._run = backend.compile(lambda ops: _forward(ops, config, weights), self._store, config.vocab_size)

    def run(self, rows: Rows) -> Floats:
        """Write the rows to the cache, and return logits [outputs, vocabulary]."""
        return self._run(rows)

    def move(self, pages: Sequence[int], slots: Sequence[int], start: int) -> None:
        """Move some of a sequence's slots, given in rising order, to consecutive ones from `start` on."""
        pairs = [(locate(pages, old), locate(pages, new)) for new, old in enumerate(slots, start) if new != old]
        if pairs:
            self._store.copy(*zip(*pairs, strict=True))

    def first_layers(self, count: int, pages: int) -> "Decoder":
        """A shallower model on the same weights, with a cache of its own."""
        weights = replace(self.weights, layers=self.weights.layers[:count])
        return Decoder(replace(self.config, layers=len(weights.layers)), weights, self.backend, pages)


def cache_shape(config: ModelConfig) -> CacheShape:
    return CacheShape(config.layers, config.kv_heads, config.head_dim)


def _forward(ops: Ops[Value], config: ModelConfig, weights: Weights) -> Value:
    x = ops.embed(weights.embedding)
    rotation = ops.rotation(config.rope_frequencies)
    for index, layer in enumerate(weights.layers):
        qkv = ops.linear(x, layer.qkv, norm=layer.attention_norm)
        heads = ops.attention(qkv, rotation, index, layer.query_norm, layer.key_norm)
        if layer is weights.layers[-1]:  # the other rows have left their keys and values, and are done
            x, heads = ops.select(x), ops.select(heads)
        x = ops.linear(heads, layer.out, residual=x)
        x = ops.linear(ops.linear(x, layer.gate_up, norm=layer.mlp_norm), layer.down, residual=x)
    return ops.linear(x, weights.head, norm=weights.norm)
