"""FlexDraft (Zhang et al., arXiv 2605.20022): the target's last layers fill a block of masks.

The masks never see the newest token, so the pass that makes that token can carry them. If it did not, they get a pass
of their own here. Either way the calibration then brings the token in.
"""

import time
from collections.abc import Sequence
from itertools import accumulate
from weakref import WeakKeyDictionary

import numpy as np

from foredraft.drafters.base import Budget, Context
from foredraft.drafters.blocks import Block, Filler
from foredraft.drafters.dflash import DFlashDrafter
from foredraft.drafters.draft import Draft
from foredraft.drafters.lookup import LookupDrafter
from foredraft.model.flex import FlexModel
from foredraft.ops.backend import Floats
from foredraft.ops.rows import Rows


class FlexFiller(Filler[FlexModel]):
    def __init__(self, model: FlexModel, vocabulary: int, *, width: int, lookup: LookupDrafter | None) -> None:
        super().__init__(model, vocabulary, width=width, lookup=lookup)
        self.carried: WeakKeyDictionary[Context, tuple[int, Floats]] = WeakKeyDictionary()
        """A branch's states from the target's last pass, and the length of the text that they are for."""

    def has_branch(self, context: Context) -> bool:
        return context in self.carried and self.carried[context][0] == len(context.tokens)

    def fill(self, blocks: Sequence[Block], budget: Budget) -> list[Floats]:
        started = time.perf_counter()
        states = {b.context: self.carried[b.context][1][: b.depth] for b in blocks if self.has_branch(b.context)}
        rows = Rows()
        if missing := [block for block in blocks if block.context not in states]:
            for block in missing:
                bonus = len(block.context.tokens) - 1
                rows.add_sequence(block.context.table.pages)
                rows.add_masks(1 + block.depth, bonus, bonus)
            fresh = _split(self.model.run_masks(rows), [block.depth for block in missing])
            states |= {block.context: each for block, each in zip(missing, fresh, strict=True)}
        each = [states[block.context] for block in blocks]
        bonuses = [block.context.tokens[-1] for block in blocks for _ in states[block.context]]
        logits = self.model.calibrate(np.concatenate(each), bonuses)
        if len(missing) == len(blocks):
            budget.charge(len(rows), time.perf_counter() - started)
        return _split(logits, list(map(len, each)))


class FlexDrafter(DFlashDrafter):
    """Verifies only the guesses whose chance of being kept is at least `threshold`."""

    def __init__(self, filler: FlexFiller, lookup: LookupDrafter | None, *, threshold: float) -> None:
        super().__init__(filler, lookup)
        self._flex = filler
        self._threshold = threshold
        self.scratch_slots = filler.model.config.block_size

    def propose(self, drafts: dict[Context, Draft], budget: Budget) -> None:
        super().propose(drafts, budget)
        for draft in drafts.values():
            draft.max_rows = min(draft.max_rows, sum(node.score >= self._threshold for node in draft.guesses))

    def carry(self, context: Context, length: int, states: Floats) -> None:
        """Keep the states of the branch that fits the text, now that it has this length."""
        self._flex.carried[context] = length, states

    def _choose(self, drafts: dict[Context, Draft], bar: float, budget: Budget) -> list[Block]:
        """A branch that was carried is paid for already, so it is used even where a pass would not be made."""
        chosen = {block.context: block for block in super()._choose(drafts, bar, budget)}
        for context, draft in drafts.items():
            if self._flex.has_branch(context):
                chosen[context] = Block(context, draft, draft.root, draft.max_depth)
        return list(chosen.values())


def _split(rows: Floats, counts: Sequence[int]) -> list[Floats]:
    return [rows[end - count : end] for count, end in zip(counts, accumulate(counts), strict=True)]
