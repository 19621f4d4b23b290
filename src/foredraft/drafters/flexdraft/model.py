"""FlexDraft's drafter (arXiv 2605.20022), for every back end and for training.

Masks enter the target at one of its last layers. They have attention projectors of their own and share all else. A
branch of them sees the target's keys and values and itself, and each mask predicts its own place. The target's rows
never see a mask.
"""

from dataclasses import dataclass
from typing import Generic

import numpy as np
from numpy.typing import NDArray

from foredraft.drafters.flexdraft.config import FlexConfig
from foredraft.models.decoder import Decoder, feed_forward, forward
from foredraft.models.weights import Layer
from foredraft.ops.logits import Logits
from foredraft.ops.protocol import Floats, Matrix, Norm, Ops, Value
from foredraft.ops.rows import Rows


@dataclass(frozen=True)
class Calibration:
    mix: Matrix
    """Of the bonus token's embedding and a mask's state."""
    correct: Matrix
    through_head: bool
    """Whether that gives a change to the state, and not to the logits."""


@dataclass(frozen=True, kw_only=True)
class FlexWeights:
    masks: Matrix
    """A row for each slot of a branch."""
    layers: list[Layer]
    """The target's very own, but for the projectors."""
    calibration: Calibration | None
    norm: Norm
    embedding: Matrix

    @property
    def own_bytes(self) -> int:
        """Of the projectors."""
        return sum(layer.qkv.nbytes + layer.out.nbytes for layer in self.layers)

    @property
    def shared_part(self) -> float:
        """How much of the tuned layers is the target's, by bytes."""
        return 1 - self.own_bytes / sum(layer.nbytes for layer in self.layers)


class Masks(Generic[Value]):
    """The masks of one pass, on their way through the tuned layers. A mask's token is its slot in its branch."""

    def __init__(self, ops: Ops[Value], weights: FlexWeights, frequencies: tuple[float, ...], first: int) -> None:
        """`first` is the cache's number for the first tuned layer."""
        self._ops = ops
        self._weights = weights
        self._layers = dict(enumerate(weights.layers, first))
        self._x = ops.embed(weights.masks)
        self._rotation = ops.rope_table(frequencies)

    @property
    def states(self) -> Value:
        """After the last layer, for the masks that ask for logits."""
        return self._ops.rms_norm(self._x, self._weights.norm)

    def run_alone(self) -> Value:
        for index, layer in self._layers.items():
            self._x = feed_forward(self._ops, layer, self._attend(index))
        return self.states

    def feed_forward_with(self, index: int, layer: Layer, x: Value) -> Value:
        """Finish a layer for the target's rows, and take the masks through it if it is tuned."""
        ops = self._ops
        if index not in self._layers:
            return feed_forward(ops, layer, x)
        x, self._x = ops.unstack(feed_forward(ops, layer, ops.stack(x, self._attend(index))), x)
        return x

    def _attend(self, index: int) -> Value:
        ops, layer, x = self._ops, self._layers[index], self._x
        qkv = ops.linear(x, layer.qkv, norm=layer.attention_norm)
        heads = ops.attention(qkv, self._rotation, index, layer.query_norm, layer.key_norm)
        if index + 1 not in self._layers:
            x, heads = ops.gather_output_rows(x), ops.gather_output_rows(heads)
        return ops.linear(heads, layer.out, residual=x)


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
    """Ready to run, in the target's own cache. `draft_vocab` gives each logit's token, unless the head is whole."""

    def __init__(
        self,
        config: FlexConfig,
        weights: FlexWeights,
        head: Matrix,
        draft_vocab: NDArray[np.int64] | None,
        target: Decoder,
    ) -> None:
        def masks(ops: Ops[Value]) -> Masks[Value]:
            return Masks(ops, weights, target.config.rope_frequencies, target.config.layers - config.layers)

        def beside_target(ops: Ops[Value]) -> list[Value]:
            aux_rows = masks(ops.aux_rows())
            return [*forward(ops, target.config, target.weights, finish=aux_rows.feed_forward_with), aux_rows.states]

        def logits(ops: Ops[Value]) -> list[Value]:
            return [calibrate(ops, weights, ops.input_embeds(config.hidden_size), head)]

        self.config = config
        self.weights = weights
        self.backend = target.backend
        self.draft_vocab = draft_vocab
        mlp = (weights.calibration.mix, weights.calibration.correct) if weights.calibration else ()
        self.nbytes = weights.own_bytes + sum(each.nbytes for each in (*mlp, head) if each is not target.weights.head)
        self._head, self._target = head, target
        self.run_with_target = target.compile(beside_target)
        self._alone = target.compile(lambda ops: [masks(ops).run_alone()])
        self._logits = target.compile(logits)

    def with_cache(self, pages: int) -> "FlexModel":
        """The same weights with a cache of their own, for the tuned layers only."""
        tuned = self._target.some_layers(slice(-self.config.layers, None), pages)
        return FlexModel(self.config, self.weights, self._head, self.draft_vocab, tuned)

    def run_masks(self, rows: Rows) -> Floats:
        """Rows of branches to states [outputs, hidden]."""
        return np.asarray(self._alone(rows)[0])

    def calibrate(self, states: Floats, guides: list[int]) -> Logits:
        """Logits [states, shortlist], given for each state the bonus, or the token before it if the config says so."""
        rows = Rows(input_embeds=states)
        rows.add_sequence([0] * len(guides), guides)  # nothing attends, so any pages will do
        return self._logits(rows)[0]

    def run(self, rows: Rows) -> Logits:
        """All that a draft of its own takes."""
        return self.calibrate(self.run_masks(rows), [0] * len(rows.outputs))
