"""A chain of sampled tokens, for rejection sampling. It is grown on the host, which needs whole distributions."""

from collections.abc import Sequence

from foredraft.drafters.acceptance import AcceptanceRate, RateCorrection
from foredraft.drafters.base import Budget, Context
from foredraft.drafters.draft import Draft, Node
from foredraft.drafters.grow.host import HostDrafter
from foredraft.drafters.grow.payoff import INVERSE_TEMPERATURE
from foredraft.drafters.small.runner import DraftModelRunner, DraftState


class SampledChainDrafter(HostDrafter[DraftState]):
    """Whether a token is verified must not depend on which token it is, or the output would be biased.

    So all tokens share one acceptance rate, and tokens that a grammar forces are not added, since they depend on those
    before them.
    """

    draft_kind = "small_model"
    takes_forced = False

    def __init__(self, model: DraftModelRunner) -> None:
        super().__init__(width=1, lookup=None)
        self._model = model
        self._rate = AcceptanceRate(0.7, RateCorrection())

    def _prefill(self, contexts: Sequence[Context]) -> None:
        self._model.read_prompts(contexts)

    def _start(self, context: Context, draft: Draft) -> DraftState | None:
        return DraftState(context, draft) if len(context.tokens) < self._model.context_limit else None

    def _expandable(self, state: DraftState) -> list[Node]:
        room = self._model.context_limit - len(state.context.tokens)
        return [node for node in super()._expandable(state) if len(node.path) < room]

    def _expand(self, nodes: dict[DraftState, list[Node]], budget: Budget) -> None:
        expanded = [(state, node) for state, own in nodes.items() for node in own]
        for (state, node), logits in zip(expanded, self._model.read(nodes, budget), strict=True):
            sampler = state.context.sampler
            for token in sampler.guess(logits, node.path, 1, INVERSE_TEMPERATURE)[0]:
                child = state.draft.add(node, token, self._rate)
                child.probs = sampler.probabilities(logits, node.path) if sampler.temperature else None
                node.top1 = token
