"""Heads that make a position's scores depend on the token before it.

These are DSpark's Markov head, DFlash2's selector and foredraft's calibration. The block is still drafted in one pass.
A head then corrects a position's logits for each parent that the tree offers.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from foredraft.cache.kv import KVCache
from foredraft.drafters.block.blocks import lone_rows
from foredraft.drafters.block.dflash.calibration import Calibration, calibrate
from foredraft.drafters.block.dflash.config import BlockConfig
from foredraft.drafters.block.dflash.head_weights import Confidence, Markov, Selector
from foredraft.drafters.block.runner import Parents, Scores
from foredraft.ops.arrays import Array
from foredraft.ops.protocol import Backend, Forward, Matrix, Ops, Value


class PreviousTokenHead(ABC):
    level_bytes: int
    """The bytes of weights that one call of `score` reads, which set the price of a level of the trees."""
    memory_size = 0

    def __init__(
        self, config: BlockConfig, backend: Backend, vocabulary: Array | None, matrices: Sequence[Matrix]
    ) -> None:
        """`vocabulary` gives the token of each of the model's logits, unless its head is whole."""
        self.nbytes = sum(matrix.nbytes for matrix in matrices)
        self._xp, self._vocabulary = backend.arrays, vocabulary
        self._cache = KVCache(config.decoder.cache, 1, backend)  # Its passes attend to nothing.

    def inputs(self, ops: Ops[Value], hidden: Value, logits: Callable[[], Value]) -> list[Value]:
        """What it needs of the drafter's final, normalised hidden states [positions, hidden] and logits."""
        return [logits(), hidden]

    def prepare(self, inputs: Sequence[Array]) -> Sequence[Array]:
        """Turn the `inputs` into `Filled.values`, doing once whatever does not depend on a position's parent."""
        return inputs

    @abstractmethod
    def score(self, values: Sequence[Array], parents: Parents) -> Scores: ...

    def _compile(self, forward: Forward) -> Callable[..., Sequence[Array]]:
        """A pass from tokens, and from embeddings if it reads any."""
        xp, run = self._xp, self._cache.compile(forward)
        return lambda *inputs: run(lone_rows(xp, *inputs))


class MarkovHead(PreviousTokenHead):
    """After token p, a position's logits gain W2 @ W1[p]. The confidence is sigmoid(w @ [hidden, W1[p]] + b)."""

    def __init__(
        self,
        config: BlockConfig,
        backend: Backend,
        vocabulary: Array | None,
        weights: Markov,
        confidence: Confidence | None,
    ) -> None:
        def forward(ops: Ops[Value]) -> list[Value]:
            embedded = ops.embed(weights.embedding)
            return [ops.linear(embedded, weights.output), embedded]

        super().__init__(config, backend, vocabulary, weights)
        self.level_bytes = weights.output.nbytes
        self._run = self._compile(forward)
        self._confidence = confidence and Confidence(*map(backend.arrays.upload, confidence))

    def score(self, values: Sequence[Array], parents: Parents) -> Scores:
        xp, (logits, states), (biases, embedded) = self._xp, values, self._run(parents.tokens)
        scores = Scores(logits[parents.positions] + biases, self._vocabulary)
        if not self._confidence:
            return scores
        weight, bias = self._confidence
        features = xp.concat([states[parents.positions], embedded], 1)[:, : len(weight)]
        sigmoid = (1 + xp.tanh(((features * weight).sum(1) + bias) / 2)) / 2  # This form cannot overflow.
        return scores._replace(confidences=sigmoid)


class CandidateSelector(PreviousTokenHead):
    """Only a position's `top_k` tokens may be drafted. After token p, token c gains sum(A[p] * (P @ hidden) * B[c])."""

    level_bytes = 0

    def __init__(self, config: BlockConfig, backend: Backend, vocabulary: Array | None, weights: Selector) -> None:
        assert config.selector
        super().__init__(config, backend, vocabulary, weights)
        self._projection = weights.projection
        self._top_k = config.selector.top_k
        self._predecessors = self._compile(lambda ops: [ops.embed(weights.predecessors)])
        self._successors = self._compile(lambda ops: [ops.embed(weights.successors)])

    def inputs(self, ops: Ops[Value], hidden: Value, logits: Callable[[], Value]) -> list[Value]:
        return [logits(), ops.linear(hidden, self._projection)]

    def prepare(self, inputs: Sequence[Array]) -> Sequence[Array]:
        """The candidates' logits and tokens [positions, top_k], and (P @ hidden) * B[c] as [positions, top_k, rank]."""
        xp, (logits, states) = self._xp, inputs
        columns = xp.largest(logits, min(self._top_k, logits.shape[1]))
        tokens = columns if self._vocabulary is None else self._vocabulary[columns]
        successors = self._successors(tokens.reshape(-1))[0].reshape(*tokens.shape, -1)
        return logits[xp.arange(len(logits))[:, None], columns], tokens, states[:, None] * successors

    def score(self, values: Sequence[Array], parents: Parents) -> Scores:
        logits, tokens, keys = (each[parents.positions] for each in values)
        return Scores(logits + (keys * self._predecessors(parents.tokens)[0][:, None]).sum(2), tokens)


class CalibrationHead(PreviousTokenHead):
    """Corrects a position's hidden state, and only then applies the LM head. So the block's pass computes no logits."""

    def __init__(
        self,
        config: BlockConfig,
        backend: Backend,
        vocabulary: Array | None,
        weights: Calibration,
        embedding: Matrix,
        head: Matrix,
    ) -> None:
        def forward(ops: Ops[Value]) -> list[Value]:
            inputs = ops.input_embeds(config.hidden_size + config.calibration_size)
            correction, memory = calibrate(ops, weights, embedding, inputs)
            return [ops.linear(ops.add(correction, ops.columns(inputs, 0, config.hidden_size)), head), memory]

        super().__init__(config, backend, vocabulary, [weights.mix, weights.correct])
        self.level_bytes = self.nbytes + head.nbytes
        self.memory_size = config.calibration_size
        self._run = self._compile(forward)

    def inputs(self, ops: Ops[Value], hidden: Value, logits: Callable[[], Value]) -> list[Value]:
        return [hidden]

    def score(self, values: Sequence[Array], parents: Parents) -> Scores:
        logits, memories = self._run(
            parents.tokens, self._xp.concat([values[0][parents.positions], parents.memories], 1)
        )
        return Scores(logits, self._vocabulary, memories=memories)
