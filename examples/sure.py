"""A drafter with a model. It follows a small model's first choice until that model is unsure.

`read` first prefills whatever the model has not yet seen. `sampler.guess` ranks the logits with the request's own
Gumbel noise, so that sampled tokens are drafted as well as greedy ones.
"""

from foredraft.drafters.acceptance import AcceptanceRate, RateCorrection
from foredraft.drafters.base import Budget, Context, Drafter
from foredraft.drafters.draft import Draft
from foredraft.drafters.small.runner import DraftModelRunner, DraftState


class SureDrafter(Drafter):
    draft_kind = "small_model"

    def __init__(self, model: DraftModelRunner) -> None:
        self._model = model
        self._rate = AcceptanceRate(0.7, RateCorrection())

    def propose(self, drafts: dict[Context, Draft], budget: Budget) -> None:
        tips = {
            DraftState(context, draft): [draft.root]
            for context, draft in drafts.items()
            if len(context.tokens) + draft.max_depth < self._model.context_limit
        }
        while tips:
            read, tips = zip(tips.items(), self._model.read(tips, budget), strict=True), {}  # One pass for the batch.
            for (state, [node]), logits in read:
                [token], [prob] = state.context.sampler.guess(logits, node.path, 1)
                child = state.draft.add(node, token, self._rate)
                if prob > 0.5 and len(child.path) < state.draft.max_depth and not child.forbidden:
                    tips[state] = [child]
