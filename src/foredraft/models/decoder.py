"""A decoder that is ready to run, and its forward pass."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from foredraft.cache.kv import KVCache
from foredraft.models.layers import LayerRunner
from foredraft.models.spec import ModelSpec
from foredraft.models.weights import Layer, Weights
from foredraft.ops.logits import Logits
from foredraft.ops.protocol import Backend, Ops, Value
from foredraft.ops.rows import Rows


class Decoder:
    """A model's weights, with a KV cache of `pages` pages.

    `aux_hidden_layers` are the layers whose output hidden states a drafter needs from every pass.
    """

    def __init__(
        self, config: ModelSpec, weights: Weights, backend: Backend, pages: int, aux_hidden_layers: Sequence[int] = ()
    ) -> None:
        self.config = config
        self.weights = weights
        self.backend = backend
        self.nbytes = weights.nbytes
        self.cache = KVCache(config.cache, pages, backend)
        self._run = self.cache.compile(lambda ops: forward(ops, config, weights, aux_hidden_layers))

    def run(self, rows: Rows) -> Logits:
        """Write the rows to the KV cache, and return logits [outputs, vocabulary]."""
        return self.forward(rows)[0]

    def forward(self, rows: Rows) -> Sequence[Logits]:
        """The logits, followed by any auxiliary hidden states side by side, as [rows, aux layers * hidden]."""
        return self._run(rows)

    def some_layers(self, layers: slice, pages: int) -> "Decoder":
        """A shallower model on the same weights, with a KV cache of its own."""
        weights = replace(self.weights, layers=self.weights.layers[layers])
        return Decoder(replace(self.config, layers=self.config.layers[layers]), weights, self.backend, pages)


def forward(
    ops: Ops[Value],
    spec: ModelSpec,
    weights: Weights,
    aux_hidden_layers: Sequence[int] = (),
    feed_forward: Callable[[int, Layer, Value], Value] | None = None,
) -> list[Value]:
    """A drafter whose rows share the target's MLPs gives its own `feed_forward`, which is told each layer's index."""
    runner, x = LayerRunner(ops), ops.embed(weights.embedding)
    if spec.embedding_scale != 1:
        x = ops.scale(x, spec.embedding_scale)
    last, states = len(weights.layers) - 1, []
    for index, layer in enumerate(weights.layers):
        x = runner.attend(layer, index, x, outputs_only=index == last and last not in aux_hidden_layers)
        x = feed_forward(index, layer, x) if feed_forward else runner.feed_forward(layer, x)
        states.append(x)
    logits = ops.linear(ops.gather_output_rows(x) if last in aux_hidden_layers else x, weights.head, norm=weights.norm)
    return [logits, ops.concat([states[index] for index in aux_hidden_layers])] if aux_hidden_layers else [logits]
