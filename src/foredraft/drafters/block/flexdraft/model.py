"""FlexDraft's drafter (arXiv 2605.20022), for every back end and for training.

Masks enter the target at one of its last layers. They have attention projectors of their own and share all else. A
branch of them sees the target's keys and values and itself, and each mask predicts its own place. The target's rows
never see a mask. A recurrent layer has no projectors to tune, and a branch goes through it as a chain of draft tokens
does.

The paper's target has plain attention and MLPs. In a tuned layer of another family:

- Output gates, sinks and the heads' norms have trained copies, as the projectors do.
- All masks of a branch see the sliding window that ends at its last mask.
- Each mask chooses its own experts, so a draft reads more weights than in a dense layer.
- Where the target shares an earlier layer's keys and values (Gemma 4), masks read that layer's cache, and have key and
  value projectors of their own.
- Per-layer inputs (Gemma 4) are trained for each slot of a branch, since a mask has no token.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Generic

from foredraft.cache.transient import TransientSize
from foredraft.drafters.block.blocks import lone_rows
from foredraft.drafters.block.flexdraft.config import FlexConfig
from foredraft.models.blocks.attention import AttentionWeights
from foredraft.models.decoder import Decoder, forward
from foredraft.models.layers import LayerRunner
from foredraft.models.weights import Layer
from foredraft.ops.arrays import Array
from foredraft.ops.cache_spec import CacheSpec
from foredraft.ops.protocol import Matrix, Norm, Ops, Value
from foredraft.ops.row_arrays import RowArrays


@dataclass(frozen=True)
class Calibration:
    mix: Matrix
    """The first layer of the MLP. It reads the bonus token's embedding beside a mask's hidden state."""
    correct: Matrix
    through_head: bool
    """Whether the MLP's result is added to the hidden state, and not to the logits."""


@dataclass(frozen=True, kw_only=True)
class FlexWeights:
    masks: Matrix
    """The mask embeddings, with a row for each slot of a branch."""
    per_layer: Matrix | None
    """If the target's layers have inputs of their own, each slot's for all the tuned layers, side by side."""
    layers: list[Layer]
    """The target's last layers, with the drafter's own attention projectors in place of the target's."""
    calibration: Calibration | None
    norm: Norm
    embedding: Matrix

    @property
    def own_bytes(self) -> int:
        """The size of the attention projectors."""
        return sum(layer.mixer.nbytes for layer in self.layers if isinstance(layer.mixer, AttentionWeights))

    @property
    def cache(self) -> CacheSpec:
        return tuple(layer.spec.mixer.cache for layer in self.layers)

    @property
    def shared_part(self) -> float:
        """The share of the bytes that a mask reads which it can read together with the target's rows."""
        return sum(each.ffn.active_bytes for each in self.layers) / sum(each.active_bytes for each in self.layers)


class Masks(Generic[Value]):
    """The mask rows of one pass, on their way through the tuned layers. A mask's token is its slot in its branch."""

    def __init__(self, ops: Ops[Value], weights: FlexWeights, caches: Sequence[int], first: int = 0) -> None:
        """`caches` has the KV cache's number for each tuned layer. `first` is the target's number for the first."""
        self._ops = ops
        self._runner = LayerRunner(ops)
        self._weights = weights
        self._caches = caches
        self._first = first
        self._x = ops.embed(weights.masks)

    @property
    def states(self) -> Value:
        """The normalised hidden states after the last layer, for the masks that ask for logits."""
        return self._ops.rms_norm(self._x, self._weights.norm)

    def run_alone(self) -> Value:
        for index, layer in enumerate(self._weights.layers):
            self._finish(index, self._runner.feed_forward(layer, self._attend(index)))
        return self.states

    def feed_forward_with(self, index: int, layer: Layer, x: Value) -> Value:
        """Run a layer's MLP on the target's rows `x`. In a tuned layer the masks attend, and then share that MLP."""
        if (tuned := index - self._first) < 0:
            return self._runner.feed_forward(layer, x)
        x, masks = self._ops.unstack(self._runner.feed_forward(layer, self._ops.stack(x, self._attend(tuned))), x)
        self._finish(tuned, masks)
        return x

    def _attend(self, index: int) -> Value:
        layer, is_last = self._weights.layers[index], index + 1 == len(self._caches)
        return self._runner.attend(layer, self._caches[index], self._x, outputs_only=is_last)

    def _finish(self, index: int, x: Value) -> None:
        ops, weights, inputs = self._ops, self._weights, None
        if weights.per_layer and (branch := weights.layers[index].per_layer):
            inputs = ops.columns(ops.embed(weights.per_layer), index * branch.size, branch.size)
            inputs = ops.gather_output_rows(inputs) if index + 1 == len(self._caches) else inputs
        self._x = self._runner.finish(weights.layers[index], x, inputs)


def calibrate(ops: Ops[Value], weights: FlexWeights, states: Value, head: Matrix | None) -> Value:
    """Logits, from the masks' states and from rows whose tokens guide them. Training leaves the head out."""

    def through_head(x: Value) -> Value:
        return x if head is None else ops.linear(x, head)

    if (calibration := weights.calibration) is None:
        return through_head(states)
    mixed = ops.silu(ops.linear(ops.concat([ops.embed(weights.embedding), states]), calibration.mix))
    if calibration.through_head:
        return through_head(ops.linear(mixed, calibration.correct, residual=states))
    return ops.linear(mixed, calibration.correct, residual=through_head(states))


class FlexModel:
    """A drafter that runs in the target's KV cache. `vocabulary` maps logits to tokens, unless the head is whole."""

    def __init__(
        self,
        config: FlexConfig,
        weights: FlexWeights,
        head: Matrix,
        vocabulary: Array | None,
        target: Decoder,
    ) -> None:
        def masks(ops: Ops[Value]) -> Masks[Value]:
            return Masks(ops, weights, config.cache_layers(target.config), len(target.config.layers) - config.layers)

        def beside_target(ops: Ops[Value]) -> list[Value]:
            aux_rows = masks(ops.aux_rows())
            return [
                *forward(ops, target.config, target.weights, feed_forward=aux_rows.feed_forward_with),
                aux_rows.states,
            ]

        def logits(ops: Ops[Value]) -> list[Value]:
            return [calibrate(ops, weights, ops.input_embeds(config.hidden_size), head)]

        self.config = config
        self.weights = weights
        self.backend = target.backend
        self.vocabulary = vocabulary
        mlp = (weights.calibration.mix, weights.calibration.correct) if weights.calibration else ()
        self.nbytes = weights.own_bytes + sum(each.nbytes for each in (*mlp, head) if each is not target.weights.head)
        self._head, self._target = head, target
        self.run_with_target = target.cache.compile(beside_target)
        self._alone = target.cache.compile(lambda ops: [masks(ops).run_alone()])
        self._logits = target.cache.compile_without_cache(logits)

    def with_cache(self, pages: int, transient: TransientSize | None) -> "FlexModel":
        """The same weights with a cache of their own, for the tuned layers only."""
        layers, target = self.weights.layers, self._target
        spec = replace(target.config, layers=tuple(layer.spec for layer in layers))
        tuned = Decoder(spec, replace(target.weights, layers=layers), self.backend, pages, transient=transient)
        return FlexModel(self.config, self.weights, self._head, self.vocabulary, tuned)

    def run_masks(self, rows: RowArrays) -> Array:
        """Run the rows of branches, and return their hidden states [outputs, hidden]."""
        return self._alone(rows)[0]

    def calibrate(self, states: Array, guides: Array) -> Array:
        """Logits [states, draft vocabulary], guided by the bonus token or by the token before each slot."""
        return self._logits(lone_rows(self.backend.arrays, guides, states))[0]

    def run(self, rows: RowArrays) -> Array:
        """Run both parts of a sequential draft, for timing."""
        return self.calibrate(self.run_masks(rows), rows.tokens[rows.outputs])
