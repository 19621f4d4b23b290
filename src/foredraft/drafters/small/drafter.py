"""Drafts with a small model that has the target's vocabulary."""

from abc import abstractmethod

from foredraft.drafters.acceptance import AcceptanceRate, RateCorrection
from foredraft.drafters.base import Budget, Context
from foredraft.drafters.draft import Draft, Node
from foredraft.drafters.lookup.drafter import LookupDrafter
from foredraft.drafters.small.runner import DraftModelRunner, DraftState
from foredraft.drafters.small.translating.best_first import INVERSE_TEMPERATURE, BestFirstDrafter, State
from foredraft.ops.logits import Logits


class TopTokensDrafter(BestFirstDrafter[State]):
    """A node's children are the model's likeliest tokens after it, under the request's own sampling noise."""

    @abstractmethod
    def _read(self, nodes: dict[State, list[Node]], budget: Budget) -> Logits:
        """Run the nodes in one pass, and return logits [nodes, the target's vocabulary]."""

    def _expand(self, nodes: dict[State, list[Node]], budget: Budget) -> None:
        logits = iter(self._read(nodes, budget))
        expanded = [(state, node, next(logits)) for state, own in nodes.items() for node in own]
        for state, node, row in expanded:
            state.context.sampler.expect(row, len(node.path), self._width, INVERSE_TEMPERATURE)
        for state, node, row in expanded:
            self._branch(state, node, row)

    def _branch(self, state: State, node: Node, logits: Logits) -> None:
        """Give `node` its children, from the model's logits [vocabulary] after it."""
        if node.forced:
            return
        tokens, probs = state.context.sampler.guess(logits, node.path, self._width, INVERSE_TEMPERATURE)
        self._estimator.add(state.context, state.draft, node, dict(zip(tokens, probs, strict=True)))
        if tokens:
            node.top1 = tokens[0]


class TreeDrafter(TopTokensDrafter[DraftState]):
    """Drafts with a whole language model, whose KV cache may lag behind the target's."""

    draft_kind = "small_model"

    def __init__(self, model: DraftModelRunner, *, width: int, lookup: LookupDrafter | None) -> None:
        super().__init__(width=width, lookup=lookup)
        self._model = model

    def _prefill(self, context: Context) -> None:
        if len(context.tokens) < self._model.context_limit:
            self._model.catch_up(context, min(context.table.num_computed_tokens, len(context.tokens) - 1))

    def _start(self, context: Context, draft: Draft) -> DraftState | None:
        return DraftState(context, draft) if len(context.tokens) < self._model.context_limit else None

    def _expandable(self, state: DraftState) -> list[Node]:
        room = self._model.context_limit - len(state.context.tokens)
        return [node for node in super()._expandable(state) if len(node.path) < room]

    def _read(self, nodes: dict[DraftState, list[Node]], budget: Budget) -> Logits:
        return self._model.read(nodes, budget)


class SampledChainDrafter(TreeDrafter):
    """A chain of sampled tokens, for rejection sampling.

    Whether a token is verified must not depend on which token it is, or the output would be biased. So all tokens
    share one acceptance rate, and tokens that a grammar forces are not added, since they depend on those before them.
    """

    takes_forced = False

    def __init__(self, model: DraftModelRunner) -> None:
        super().__init__(model, width=1, lookup=None)
        self._rate = AcceptanceRate(0.7, RateCorrection())

    def _branch(self, state: DraftState, node: Node, logits: Logits) -> None:
        sampler = state.context.sampler
        for token in sampler.guess(logits, node.path, 1, INVERSE_TEMPERATURE)[0]:
            child = state.draft.add(node, token, self._rate)
            child.probs = sampler.probabilities(logits, node.path) if sampler.temperature else None
            node.top1 = token
