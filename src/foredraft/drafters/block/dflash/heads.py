"""Heads that make a position's scores depend on the token before it.

These are DSpark's Markov head, DFlash2's selector and foredraft's calibration. The block is still drafted in one pass.
A head then corrects a position's logits for each parent that the tree offers.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from foredraft.cache.kv import KVCache
from foredraft.checkpoints.safetensors import Checkpoint
from foredraft.drafters.block.dflash.calibration import Calibration, calibrate
from foredraft.drafters.block.dflash.config import BlockConfig
from foredraft.models.loaders import TypedLoader
from foredraft.ops.protocol import Backend, Floats, Forward, Matrix, Ops, Value
from foredraft.ops.rows import Rows

MARKOV_IN, MARKOV_OUT = "markov_head.markov_w1", "markov_head.markov_w2"
CONFIDENCE = "confidence_head.proj"
PREDECESSORS, SUCCESSORS = "candidate_selector.predecessor_codebook", "candidate_selector.successor_codebook"
SELECTOR_PROJECTION = "candidate_selector.hidden_projection"


class Parents(NamedTuple):
    """The nodes whose children are to be scored. Each field has an entry for each node."""

    positions: list[int]
    """The drafted position that predicts the node's children."""
    tokens: list[int]
    memories: Floats
    """What the head handed on when it scored the node itself, or zeros for a block's anchor."""


class Conditioned(NamedTuple):
    logits: Floats
    """[nodes, draft vocabulary]: the logits of each node's children."""
    confidences: Floats | None = None
    """[nodes]: the predicted probability that the token which is drafted after each node is accepted."""
    memories: Floats | None = None
    """[nodes, memory size]: what a recurrent head hands on to each node's children."""


class PreviousTokenHead(ABC):
    level_bytes: int
    """The bytes of weights that one call of `condition` reads, which set the price of a level of the trees."""
    memory_size = 0

    def __init__(self, config: BlockConfig, backend: Backend, matrices: Sequence[Matrix], forward: Forward) -> None:
        """`forward` is the pass that `_look_up` runs. It attends to nothing, so a cache of one page will do."""
        self.nbytes = sum(matrix.nbytes for matrix in matrices)
        self._run = KVCache(config.decoder.cache, 1, backend).compile(forward)

    def inputs(self, ops: Ops[Value], hidden: Value, logits: Callable[[], Value]) -> list[Value]:
        """What `condition` needs of the drafter's final, normalised hidden states [positions, hidden] and logits."""
        return [logits(), hidden]

    @abstractmethod
    def condition(self, inputs: Sequence[Floats], parents: Parents) -> Conditioned:
        """Score the children of some nodes. The `inputs` have a row for each drafted position."""

    def _look_up(self, tokens: list[int], inputs: Floats | None = None) -> list[Floats]:
        rows = Rows(input_embeds=inputs)
        rows.add_sequence([0] * len(tokens), tokens)
        return [np.asarray(result) for result in self._run(rows)]


class MarkovHead(PreviousTokenHead):
    """After token p, a position's logits gain W2 @ W1[p]. The confidence is sigmoid(w @ [hidden, W1[p]] + b)."""

    def __init__(self, config: BlockConfig, checkpoint: Checkpoint, loader: TypedLoader, backend: Backend) -> None:
        rank, vocabulary = config.markov_rank, config.decoder.vocab_size
        embedding = loader.matrix({MARKOV_IN: vocabulary}, rank)
        output = loader.matrix({MARKOV_OUT: config.draft_vocab_size or vocabulary}, rank)

        def forward(ops: Ops[Value]) -> list[Value]:
            embedded = ops.embed(embedding)
            return [ops.linear(embedded, output), embedded]

        super().__init__(config, backend, [embedding, output], forward)
        self.level_bytes = output.nbytes
        self._confidence = _read_confidence(config, checkpoint) if f"{CONFIDENCE}.weight" in checkpoint else None

    def condition(self, inputs: Sequence[Floats], parents: Parents) -> Conditioned:
        logits, states = inputs
        positions, (biases, embedded) = parents.positions, self._look_up(parents.tokens)
        if self._confidence is None:
            return Conditioned(logits[positions] + biases)
        weight, bias = self._confidence
        features = np.concatenate([states[positions], embedded], axis=1)[:, : len(weight)]
        sigmoid = (1 + np.tanh(((features * weight).sum(1) + bias) / 2)) / 2  # This form cannot overflow.
        return Conditioned(logits[positions] + biases, sigmoid)


class CandidateSelector(PreviousTokenHead):
    """Only a position's `top_k` tokens may be drafted. After token p, token c gains sum(A[p] * (P @ hidden) * B[c])."""

    level_bytes = 0

    def __init__(
        self, config: BlockConfig, draft_vocab: NDArray[np.int64] | None, loader: TypedLoader, backend: Backend
    ) -> None:
        assert config.selector
        rank, vocabulary = config.selector.rank, config.decoder.vocab_size
        codebooks = [loader.matrix({name: vocabulary}, rank) for name in (PREDECESSORS, SUCCESSORS)]
        self._projection = loader.matrix({SELECTOR_PROJECTION: rank}, config.hidden_size)
        super().__init__(config, backend, [*codebooks, self._projection], lambda ops: list(map(ops.embed, codebooks)))
        self._top_k = config.selector.top_k
        self._draft_vocab = draft_vocab
        self._gumbel_top_k = backend.gumbel_top_k

    def inputs(self, ops: Ops[Value], hidden: Value, logits: Callable[[], Value]) -> list[Value]:
        return [logits(), ops.linear(hidden, self._projection)]

    def condition(self, inputs: Sequence[Floats], parents: Parents) -> Conditioned:
        (logits, states), (positions, previous, _) = inputs, parents
        best = {position: self._gumbel_top_k(logits[position], 0, 0, self._top_k, 1)[0] for position in set(positions)}
        candidates = np.array([best[position] for position in positions], np.int64)  # [nodes, top_k]
        tokens = candidates if self._draft_vocab is None else self._draft_vocab[candidates]
        predecessors, successors = self._look_up([*previous, *tokens.ravel().tolist()])
        queries = predecessors[: len(previous)] * states[positions]
        gains = (queries[:, None] * successors[len(previous) :].reshape(*candidates.shape, -1)).sum(2)
        scores = np.full((len(positions), logits.shape[1]), -np.inf, np.float32)
        np.put_along_axis(scores, candidates, logits[np.array(positions)[:, None], candidates] + gains, axis=1)
        return Conditioned(scores)


class CalibrationHead(PreviousTokenHead):
    """Corrects a position's hidden state, and only then applies the LM head. So the block's pass computes no logits."""

    def __init__(
        self, config: BlockConfig, calibration: Calibration, embedding: Matrix, head: Matrix, backend: Backend
    ) -> None:
        def forward(ops: Ops[Value]) -> list[Value]:
            inputs = ops.input_embeds(config.hidden_size + config.calibration_size)
            correction, memory = calibrate(ops, calibration, embedding, inputs)
            return [ops.linear(ops.add(correction, ops.columns(inputs, 0, config.hidden_size)), head), memory]

        super().__init__(config, backend, [calibration.mix, calibration.correct], forward)
        self.level_bytes = self.nbytes + head.nbytes
        self.memory_size = config.calibration_size

    def inputs(self, ops: Ops[Value], hidden: Value, logits: Callable[[], Value]) -> list[Value]:
        return [hidden]

    def condition(self, inputs: Sequence[Floats], parents: Parents) -> Conditioned:
        [states] = inputs
        logits, memories = self._look_up(parents.tokens, np.hstack([states[parents.positions], parents.memories]))
        return Conditioned(logits, memories=memories)


def head_shapes(config: BlockConfig) -> dict[str, list[int]]:
    """The tensors of the drafter's Markov head or selector, without the optional confidence head."""
    vocabulary, shapes = config.decoder.vocab_size, {}
    if rank := config.markov_rank:
        shapes = {MARKOV_IN: [vocabulary, rank], MARKOV_OUT: [config.draft_vocab_size or vocabulary, rank]}
    elif config.selector:
        rank = config.selector.rank
        shapes = {
            PREDECESSORS: [vocabulary, rank],
            SUCCESSORS: [vocabulary, rank],
            SELECTOR_PROJECTION: [rank, config.hidden_size],
        }
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def confidence_shapes(config: BlockConfig, checkpoint: Checkpoint) -> dict[str, list[int]]:
    """The tensors of the confidence head, if there is one. Its width tells whether it reads the previous token."""
    if not config.markov_rank or (name := f"{CONFIDENCE}.weight") not in checkpoint:
        return {}
    reads_token = checkpoint.shape(name)[-1:] != (config.hidden_size,)
    return {name: [1, config.hidden_size + reads_token * config.markov_rank], f"{CONFIDENCE}.bias": [1]}


def _read_confidence(config: BlockConfig, checkpoint: Checkpoint) -> list[Floats]:
    shapes = confidence_shapes(config, checkpoint)
    return [checkpoint.read(name, shape).astype(np.float32).ravel() for name, shape in shapes.items()]
