"""The one decoder definition, for every family and every back end."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from foredraft.models.config import ModelConfig
from foredraft.models.weights import Layer, Weights
from foredraft.ops.logits import Logits
from foredraft.ops.protocol import Backend, CacheShape, Forward, Ops, Runner, Value
from foredraft.ops.rows import Rows, locate


class Decoder:
    """A model that is ready to run: its weights, and its keys and values for `pages` pages.

    A tap is a layer after which the residual stream is handed out, as a drafter may ask.
    """

    def __init__(
        self, config: ModelConfig, weights: Weights, backend: Backend, pages: int, aux_hidden_layers: Sequence[int] = ()
    ) -> None:
        self.config = config
        self.weights = weights
        self.backend = backend
        self.nbytes = weights.nbytes
        self._store = backend.kv_store(cache_shape(config), pages)
        self._run = self.compile(lambda ops: forward(ops, config, weights, aux_hidden_layers))

    def compile(self, function: Forward) -> Runner:
        """A pass that uses this model's cache."""
        return self.backend.compile(function, self._store)

    def run(self, rows: Rows) -> Logits:
        """Write the rows to the cache, and return logits [outputs, vocabulary]."""
        return self.forward(rows)[0]

    def forward(self, rows: Rows) -> Sequence[Logits]:
        """The logits, and then, if there are taps, their states side by side: [rows, taps * hidden]."""
        return self._run(rows)

    def move(self, pages: Sequence[int], slots: Sequence[int], start: int) -> None:
        """Move some of a sequence's slots, given in rising order, to consecutive ones from `start` on."""
        pairs = [(locate(pages, old), locate(pages, new)) for new, old in enumerate(slots, start) if new != old]
        if pairs:
            self._store.copy(*zip(*pairs, strict=True))

    def some_layers(self, layers: slice, pages: int) -> "Decoder":
        """A shallower model on the same weights, with a cache of its own."""
        weights = replace(self.weights, layers=self.weights.layers[layers])
        return Decoder(replace(self.config, layers=len(weights.layers)), weights, self.backend, pages)


def cache_shape(config: ModelConfig) -> CacheShape:
    return CacheShape(config.layers, config.kv_heads, config.head_dim)


def forward(
    ops: Ops[Value],
    config: ModelConfig,
    weights: Weights,
    aux_hidden_layers: Sequence[int] = (),
    finish: Callable[[int, Layer, Value], Value] | None = None,
) -> list[Value]:
    """`finish` stands in for each layer's `feed_forward`."""
    x = ops.embed(weights.embedding)
    rope_table = ops.rope_table(config.rope_frequencies)
    last, states = len(weights.layers) - 1, []
    for index, layer in enumerate(weights.layers):
        qkv = ops.linear(x, layer.qkv, norm=layer.attention_norm)
        heads = ops.attention(qkv, rope_table, index, layer.query_norm, layer.key_norm)
        if (
            index == last and last not in aux_hidden_layers
        ):  # the other rows have left their keys and values, and are done
            x, heads = ops.gather_output_rows(x), ops.gather_output_rows(heads)
        x = ops.linear(heads, layer.out, residual=x)
        x = finish(index, layer, x) if finish else feed_forward(ops, layer, x)
        states.append(x)
    logits = ops.linear(ops.gather_output_rows(x) if last in aux_hidden_layers else x, weights.head, norm=weights.norm)
    return [logits, ops.concat([states[tap] for tap in aux_hidden_layers])] if aux_hidden_layers else [logits]


def feed_forward(ops: Ops[Value], layer: Layer, x: Value) -> Value:
    return ops.linear(ops.linear(x, layer.gate_up, norm=layer.mlp_norm), layer.down, residual=x)
