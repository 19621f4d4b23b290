"""FlexDraft's drafter in sequential mode, in which the masks get a pass of their own."""

import numpy as np

from foredraft.drafters.block.blocks import Blocks
from foredraft.drafters.block.drafter import BlockDrafter
from foredraft.drafters.block.flexdraft.runner import FlexRunner
from foredraft.drafters.block.runner import Filled
from foredraft.drafters.grow.drafter import Order
from foredraft.drafters.grow.growth import Growth
from foredraft.drafters.grow.payoff import Numbers
from foredraft.drafters.loading.settings import DraftSettings
from foredraft.drafters.lookup.drafter import LookupDrafter
from foredraft.ops.verification import Review

_SIBLINGS = 3  # How many alternatives to the first draft token count towards a draft's expected gain.
_REMEMBERED_DRAFTS = 32


class FlexDrafter(BlockDrafter):
    """Only draft tokens whose `path_prob` is at least the settings' `threshold` are verified."""

    draft_kind = "flexdraft"
    runner: FlexRunner

    def __init__(self, runner: FlexRunner, lookup: LookupDrafter | None, settings: DraftSettings) -> None:
        super().__init__(runner, width=settings.width, lookup=lookup)
        self._threshold = settings.threshold
        self._sibling_probs = np.zeros((0, _SIBLINGS))  # of recent drafts
        self.scratch_slots = runner.block_size

    def review(self, review: Review, order: Order) -> None:
        super().review(review, order)
        is_first = review.depths == 1
        best = -np.sort(np.pad(-review.path_probs * is_first, ((0, 0), (0, _SIBLINGS))))[is_first.any(1)]
        self._sibling_probs = np.concatenate([self._sibling_probs, best[:, 1 : 1 + _SIBLINGS]])[-_REMEMBERED_DRAFTS:]

    def _grow_trees(self, growth: Growth, blocks: Blocks, filled: Filled) -> None:
        super()._grow_trees(growth, blocks, filled)
        if self._threshold:
            growth.tree.path_probs[:] *= growth.tree.path_probs >= self._threshold

    def _gains(self, sequences: int, min_path_prob: float) -> Numbers:
        """Adds the gain of the first position's siblings, without which so costly a draft might never seem to pay.

        They are counted for one sequence only, since a batch has spare rows for no more.
        """
        gains = super()._gains(sequences, min_path_prob)
        gains[0] += np.maximum(self._sibling_probs - min_path_prob, 0).sum() / max(1, len(self._sibling_probs))
        return gains
