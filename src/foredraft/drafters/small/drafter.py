"""Drafts with a small model that has the target's vocabulary."""

from collections.abc import Sequence

from foredraft.drafters.base import Budget, Context
from foredraft.drafters.grow.drafter import Batch, StepwiseDrafter
from foredraft.drafters.grow.growth import Growth
from foredraft.drafters.grow.payoff import INVERSE_TEMPERATURE
from foredraft.drafters.lookup.drafter import LookupDrafter
from foredraft.drafters.small.runner import Backlog, DraftModelRunner
from foredraft.ops.tree import Candidates, Frontier


class TreeDrafter(StepwiseDrafter):
    """A node's children are the model's likeliest tokens after it, under the request's own sampling noise.

    A chain is the tree of width 1. The model's KV cache may lag behind the target's.
    """

    draft_kind = "small_model"

    def __init__(self, model: DraftModelRunner, *, width: int = 1, lookup: LookupDrafter | None = None) -> None:
        super().__init__(model.decoder.backend, model.target_vocabulary, width=width, lookup=lookup)
        self._model = model

    def read_prompts(self, contexts: Sequence[Context], budget: Budget) -> None:
        """Prefill along with the target if the drafts will repay that. Otherwise a prompt waits until they would."""
        self._model.read_prompts(
            [each for each in contexts if self.payoff.repays_prompt(each, len(each.tokens), budget)]
        )

    def lag(self, context: Context) -> int | None:
        self._model.resume([context])
        fits = len(context.tokens) + context.in_flight < self._model.context_limit
        return max(1, len(context.tokens) - context.table.num_draft_computed_tokens) if fits else None

    def prepare(self, batch: Batch, contexts: Sequence[Context]) -> Backlog:
        return self._model.backlog(batch.contexts, contexts, batch.size)

    def fill(self, growth: Growth, inputs: Backlog) -> None:
        xp, sequences, backlogs = growth.xp, growth.sequences, [inputs]

        def predict(frontier: Frontier) -> Candidates:
            rows = growth.rows(frontier)
            rows = backlogs.pop().before(xp, sequences, rows) if backlogs else rows
            growth.charge(len(rows.tokens))
            logits = self._model.forward(rows, inputs.recurrence)
            return Candidates(*growth.top_k(logits, frontier, self.width, INVERSE_TEMPERATURE))

        growth.grow(predict, needs_parents=False, max_depths=self._model.context_limit - sequences.lengths)
