"""DFlash's drafter (arXiv 2602.06036), which DSpark and DFlash2 build on, for every back end and for training.

Its KV cache is made from the target's hidden states, with an entry for each committed token. A block is the newest
token followed by mask tokens. Its rows see that cache and one another, and each mask predicts the token in its place.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, groupby

from foredraft.cache.kv import KVCache
from foredraft.drafters.block.dflash.config import BlockConfig
from foredraft.drafters.block.dflash.convolution import ConvolvedLayerRunner, Filters
from foredraft.drafters.block.dflash.heads import PreviousTokenHead
from foredraft.drafters.block.dflash.windows import restrict
from foredraft.models.layers import LayerRunner
from foredraft.models.weights import Layer
from foredraft.ops.arrays import Array
from foredraft.ops.cache_spec import without_windows
from foredraft.ops.protocol import Backend, Matrix, Norm, Ops, Value
from foredraft.ops.row_arrays import RowArrays


@dataclass(frozen=True, kw_only=True)
class BlockWeights:
    fuse: Matrix
    fused_norm: Norm
    keys_values: list[list[Matrix]]
    """Each layer's key and value projections, without its queries."""
    layers: list[Layer]
    norm: Norm
    embedding: Matrix
    filters: Sequence[tuple[Filters, ...]] = ()
    """DFlash2's convolutions for each layer."""

    @property
    def nbytes(self) -> int:
        """The size without the embedding, which is usually shared with the target."""
        matrices = [self.fuse, *chain(*self.keys_values), *(each.offsets for each in chain(*chain(*self.filters)))]
        return sum(matrix.nbytes for matrix in matrices) + sum(layer.nbytes for layer in self.layers)


class BlockModel:
    """A drafter that is ready to run. `vocabulary` gives the token of each logit, unless the head is whole."""

    def __init__(
        self,
        config: BlockConfig,
        weights: BlockWeights,
        head: Matrix,
        vocabulary: Array | None,
        backend: Backend,
        pages: int,
        previous_token_head: PreviousTokenHead | None = None,
    ) -> None:
        def stage(layers: range, ops: Ops[Value]) -> list[Value]:
            x = forward_blocks(ops, config, weights, layers)
            if layers.stop < len(weights.layers):
                return [x]

            def logits() -> Value:
                result = ops.linear(x, head, norm=weights.norm)
                result = result if config.output_multiplier == 1 else ops.scale(result, config.output_multiplier)
                return ops.soft_cap(result, config.logit_softcap) if config.logit_softcap else result

            if previous_token_head:
                return previous_token_head.inputs(ops, ops.rms_norm(x, weights.norm), logits)
            return [logits()]

        def context(ops: Ops[Value]) -> list[Value]:
            extend_context(ops, config, weights)
            return []

        self.config = config
        self.backend = backend
        self.vocabulary = vocabulary
        self.previous_token_head = previous_token_head
        self.nbytes = weights.nbytes + head.nbytes + (previous_token_head.nbytes if previous_token_head else 0)
        self._parts = config, weights, head, vocabulary, backend
        self.cache = cache = KVCache(without_windows(config.decoder.cache), pages, backend)
        self._context = cache.compile(context)
        self._stages = [(layers.start, cache.compile(partial(stage, layers))) for layers in _stages(config)]

    def with_cache(self, pages: int) -> "BlockModel":
        """The same weights with a cache of their own."""
        return BlockModel(*self._parts, pages, self.previous_token_head)

    def write_kv(self, rows: RowArrays) -> None:
        """Add committed tokens to the cache, from rows whose `input_embeds` are the target's hidden states."""
        self._context(rows._replace(transient_tables=None, states=None))

    def forward(self, rows: RowArrays) -> Sequence[Array]:
        """Run the rows of blocks, for logits [outputs, draft vocabulary] or the `inputs` of a `previous_token_head`."""
        xp, config, rows = self.backend.arrays, self.config, rows._replace(transient_tables=None)
        results: Sequence[Array] = ()
        for first, run in self._stages:
            window, inputs = config.decoder.layers[first].attention.window, results[0] if first else None
            results = run(restrict(xp, rows._replace(input_embeds=inputs), window, causal=config.causal[first]))
        return results


def _stages(config: BlockConfig) -> list[range]:
    """The rows of a pass say what they see, so each run of layers that see the same is a pass of its own."""
    layers = config.decoder.layers
    runs = groupby(range(len(layers)), lambda index: (layers[index].attention.window, config.causal[index]))
    return [range(run[0], run[-1] + 1) for run in (list(indices) for _, indices in runs)]


def extend_context(ops: Ops[Value], config: BlockConfig, weights: BlockWeights) -> None:
    """Turn the target's hidden states [rows, aux layers * hidden] into every layer's keys and values."""
    fused = ops.linear(ops.input_embeds(len(config.aux_hidden_layers) * config.hidden_size), weights.fuse)
    runner = LayerRunner(ops)
    for index, (layer, keys_values) in enumerate(zip(weights.layers, weights.keys_values, strict=True)):
        runner.write_kv(layer, index, fused, keys_values, weights.fused_norm)


def forward_blocks(ops: Ops[Value], config: BlockConfig, weights: BlockWeights, layers: range | None = None) -> Value:
    """The hidden states of the rows that ask for logits, before the final norm.

    `layers` runs only some layers. Unless they include the first, their input is `Rows.input_embeds`, and unless they
    include the last, the result has every row.
    """
    layers, last = layers or range(len(weights.layers)), len(weights.layers) - 1
    x = ops.input_embeds(config.hidden_size) if layers.start else ops.embed(weights.embedding)
    if not layers.start and config.decoder.embedding_scale != 1:
        x = ops.scale(x, config.decoder.embedding_scale)
    runner = ConvolvedLayerRunner(ops)
    for index in layers:
        layer = weights.layers[index]
        if weights.filters:
            x = runner.run(layer, index, x, weights.filters[index])
            x = ops.gather_output_rows(x) if index == last else x
        else:
            x = runner.feed_forward(layer, runner.attend(layer, index, x, outputs_only=index == last))
    return x
