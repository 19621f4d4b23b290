"""A decoder that is ready to run, and its forward pass."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from foredraft.cache.kv import KVCache
from foredraft.cache.transient import TransientSize
from foredraft.models.blocks.per_layer import PerLayerInputs
from foredraft.models.layers import LayerRunner
from foredraft.models.spec import ModelSpec
from foredraft.models.weights import Layer, Weights
from foredraft.ops.arrays import Array
from foredraft.ops.protocol import Backend, Ops, Value
from foredraft.ops.row_arrays import RowArrays
from foredraft.ops.rows import Rows

FINAL_STATES = (-1,)
"""As `aux_hidden_layers`, this asks for the states that the head reads, and only for the rows that have logits."""


class Decoder:
    """A model's weights, with a KV cache of `pages` pages.

    `aux_hidden_layers` are the layers whose output hidden states a drafter needs from every pass.
    """

    def __init__(
        self,
        config: ModelSpec,
        weights: Weights,
        backend: Backend,
        pages: int,
        aux_hidden_layers: Sequence[int] = (),
        transient: TransientSize | None = None,
    ) -> None:
        self.config = config
        self.weights = weights
        self.backend = backend
        self.nbytes = weights.nbytes
        self.gives_states = bool(aux_hidden_layers)
        self.gives_final_states = aux_hidden_layers == FINAL_STATES
        self.cache = KVCache(config.cache, pages, backend, transient)
        self._run = self.cache.compile(lambda ops: forward(ops, config, weights, aux_hidden_layers))

    def run(self, rows: Rows | RowArrays) -> Array:
        """Write the rows to the KV cache, and return logits [outputs, vocabulary]."""
        return self.forward(rows)[0]

    def forward(self, rows: Rows | RowArrays) -> Sequence[Array]:
        """The logits, followed by any auxiliary hidden states side by side, as [rows, aux layers * hidden]."""
        return self._run(rows)

    def some_layers(self, layers: slice, pages: int, transient: TransientSize | None = None) -> "Decoder":
        """A shallower model on the same weights, with a KV cache of its own."""
        weights = replace(self.weights, layers=self.weights.layers[layers])
        config = replace(self.config, layers=self.config.layers[layers])
        return Decoder(config, weights, self.backend, pages, transient=transient)


def forward(
    ops: Ops[Value],
    spec: ModelSpec,
    weights: Weights,
    aux_hidden_layers: Sequence[int] = (),
    feed_forward: Callable[[int, Layer, Value], Value] | None = None,
) -> list[Value]:
    """A drafter whose rows share the target's MLPs gives its own `feed_forward`, which is told each layer's index."""
    runner, x = LayerRunner(ops), ops.embed(weights.embedding)
    if weights.embedding_norm:
        x = ops.rms_norm(x, weights.embedding_norm)
    if spec.embedding_scale != 1:
        x = ops.scale(x, spec.embedding_scale)
    per_layer = PerLayerInputs(ops, weights.per_layer, x) if weights.per_layer else None
    # Once the last layer that keeps anything has written to the cache, only the rows that ask for logits matter.
    last_writer = max(index for index, cache in enumerate(spec.cache) if cache)
    gathers, states = max(aux_hidden_layers, default=-1) < last_writer, {}
    for index, layer in enumerate(weights.layers):
        outputs_only = gathers and index == last_writer
        x = runner.attend(layer, index, x, outputs_only=outputs_only)
        x = feed_forward(index, layer, x) if feed_forward else runner.feed_forward(layer, x)
        if per_layer and outputs_only:
            per_layer.gather_output_rows()
        x = runner.finish(layer, x, per_layer.of_layer(index) if per_layer else None)
        if index in aux_hidden_layers:
            states[index] = x
    logits = ops.linear(x if gathers else ops.gather_output_rows(x), weights.head, norm=weights.norm)
    if spec.logit_cap:
        logits = ops.soft_cap(logits, spec.logit_cap)
    if aux_hidden_layers == FINAL_STATES:
        return [logits, ops.rms_norm(x, weights.norm)]
    return [logits, ops.concat([states[index] for index in aux_hidden_layers])] if aux_hidden_layers else [logits]
