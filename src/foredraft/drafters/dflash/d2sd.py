"""D²SD (Zhang et al., arXiv 2606.04446): a second block drafter rewrites a draft from where it is likely to fail.

The rewritten tails join the first draft in one trie, so the target verifies a shared prefix once.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from foredraft.drafters.acceptance import Average
from foredraft.drafters.base import Budget, Context, VerifiedTokens
from foredraft.drafters.blocks import Block
from foredraft.drafters.dflash.drafter import DFlashDrafter, DFlashProposer
from foredraft.drafters.draft import Draft, Node

_HOPED_YIELD = 0.3


def boundary_posterior(confidences: Sequence[float]) -> list[float]:
    """The chance that exactly i drafts are kept, for each i short of them all."""
    reached = accumulate(confidences, lambda reach, confidence: reach * confidence, initial=1.0)
    return [reach * (1 - confidence) for reach, confidence in zip(reached, confidences, strict=False)]


def likeliest(posterior: Sequence[float], count: int) -> list[int]:
    """The top boundaries, best first. The earlier wins a tie."""
    return sorted(range(len(posterior)), key=lambda kept: -posterior[kept])[:count]


class _Branch(NamedTuple):
    block: Block
    accept_prob: float
    """That the first draft fails just there."""


class D2SDDrafter(DFlashDrafter):
    """Each sequence gets `branches` branches if `fixed`, and otherwise those among them that pay."""

    def __init__(self, first: DFlashProposer, second: DFlashProposer, *, branches: int, fixed: bool) -> None:
        super().__init__(first)
        self._second = second
        self._branches = branches
        self._fixed = fixed
        self._yield = Average(_HOPED_YIELD, weight=4, window=64)  # the tokens that a branch adds, for its chance
        self.scratch_slots = min(branches, first.model.config.block_size - 1) * first.model.config.block_size

    def observe(self, all_verified: Sequence[VerifiedTokens]) -> None:
        super().observe(all_verified)
        self._second.observe(all_verified)

    def propose(self, drafts: dict[Context, Draft], budget: Budget) -> None:
        branches = [branch for block, chain in self._draft(drafts, budget) for branch in self._offer(block, chain)]
        if not branches:
            return
        everything = list(drafts.values())
        min_path_prob = budget.min_path_prob(everything)
        if not self._fixed:
            paying = self._paying(branches, self._yield.value, min_path_prob, budget)
            hopeful = not paying and self._paying(branches, _HOPED_YIELD, min_path_prob, budget)
            branches = hopeful if hopeful and budget.may_probe(_rows(hopeful)) else paying
        if not branches:
            return
        before = budget.worth(everything)
        self._second.draft([branch.block for branch in branches], min_path_prob, budget)
        if (stake := sum(max(0, branch.accept_prob - min_path_prob) for branch in branches)) > 0:
            self._yield.add((budget.worth(everything) - before) / stake)

    def _offer(self, block: Block, chain: list[Node]) -> list[_Branch]:
        chain = chain[: self._second.model.config.block_size - 1]
        posterior, stems = boundary_posterior([node.accept_prob for node in chain]), [block.anchor, *chain]
        return [
            _Branch(Block(block.context, block.draft, stems[kept], len(chain), chain[kept]), posterior[kept])
            for kept in likeliest(posterior, min(self._branches, block.context.free_slots // (1 + len(chain))))
        ]

    def _paying(
        self, branches: list[_Branch], expected_yield: float, min_path_prob: float, budget: Budget
    ) -> list[_Branch]:
        """The likeliest, as many as leave the most tokens after paying for the pass. Their order is kept."""
        least, best_profit, gain, rows = 2.0, 0.0, 0.0, 0
        for branch in sorted(branches, key=lambda branch: -branch.accept_prob):
            gain += expected_yield * (branch.accept_prob - min_path_prob)
            rows += _rows([branch])
            if (profit := gain - budget.pass_price(rows)) > best_profit and branch.accept_prob > min_path_prob:
                least, best_profit = branch.accept_prob, profit
        return [branch for branch in branches if branch.accept_prob >= least]


def _rows(branches: list[_Branch]) -> int:
    return sum(1 + branch.block.depth for branch in branches)
