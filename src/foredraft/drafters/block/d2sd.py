"""D²SD (Zhang et al., arXiv 2606.04446): a second block drafter rewrites a draft from where it is likely to fail.

Each rewritten ending is a branch of the first draft's tree, so the target verifies their shared prefix once.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from foredraft.drafters.acceptance import Average
from foredraft.drafters.base import Budget, Context, VerifiedTokens
from foredraft.drafters.block.dflash.drafter import DFlashDrafter, DFlashProposer
from foredraft.drafters.block.proposer import Block
from foredraft.drafters.draft import Draft, Node

_PRIOR_YIELD = 0.3  # The prior of the tokens that a branch adds, for each unit of probability that it is needed.


def boundary_posterior(confidences: Sequence[float]) -> list[float]:
    """Entry i is the probability that exactly i draft tokens are accepted: c[0] * ... * c[i - 1] * (1 - c[i])."""
    reached = accumulate(confidences, lambda reach, confidence: reach * confidence, initial=1.0)
    return [reach * (1 - confidence) for reach, confidence in zip(reached, confidences, strict=False)]


def likeliest(posterior: Sequence[float], count: int) -> list[int]:
    """The `count` likeliest numbers of accepted tokens, likeliest first. The smaller number wins a tie."""
    return sorted(range(len(posterior)), key=lambda accepted: -posterior[accepted])[:count]


class _Branch(NamedTuple):
    block: Block
    needed_prob: float
    """The probability that the first draft is rejected exactly where this branch starts."""


class D2SDDrafter(DFlashDrafter):
    """Gives each sequence `branches` branches if `fixed` is set, and otherwise only those of them that pay."""

    def __init__(self, first: DFlashProposer, second: DFlashProposer, *, branches: int, fixed: bool) -> None:
        super().__init__(first)
        self.proposers.append(second)
        self._second = second
        self._branches = branches
        self._fixed = fixed
        self._yield = Average(_PRIOR_YIELD, weight=4, window=64)
        self.scratch_slots = min(branches, first.model.config.block_size - 1) * first.model.config.block_size

    def observe(self, verified: Sequence[VerifiedTokens]) -> None:
        super().observe(verified)
        if self._second.model is not self._proposer.model:  # One model has one KV cache for both passes.
            self._second.observe(verified)

    def propose(self, drafts: dict[Context, Draft], budget: Budget) -> None:
        branches = [branch for block, chain in self._draft(drafts, budget) for branch in self._offer(block, chain)]
        if not branches:
            return
        everything = list(drafts.values())
        min_path_prob = budget.min_path_prob(everything)
        if not self._fixed:
            paying = self._paying(branches, self._yield.value, min_path_prob, budget)
            by_prior = not paying and self._paying(branches, _PRIOR_YIELD, min_path_prob, budget)
            branches = by_prior if by_prior and budget.may_probe(_rows(by_prior)) else paying
        if not branches:
            return
        before = budget.worth(everything)
        self._second.draft([branch.block for branch in branches], min_path_prob, budget)
        if (needed := sum(max(0, branch.needed_prob - min_path_prob) for branch in branches)) > 0:
            self._yield.add((budget.worth(everything) - before) / needed)

    def _offer(self, block: Block, chain: list[Node]) -> list[_Branch]:
        """The branches that start where the first draft's `chain` is likeliest to be rejected."""
        chain = chain[: self._second.model.config.block_size - 1]
        posterior, anchors = boundary_posterior([node.accept_prob for node in chain]), [block.anchor, *chain]
        return [
            _Branch(
                Block(block.context, block.draft, anchors[accepted], len(chain), chain[accepted]), posterior[accepted]
            )
            for accepted in likeliest(posterior, min(self._branches, block.context.free_slots // (1 + len(chain))))
        ]

    def _paying(
        self, branches: list[_Branch], expected_yield: float, min_path_prob: float, budget: Budget
    ) -> list[_Branch]:
        """The likeliest branches, as many as gain most after paying for the second pass, in their original order."""
        least, best_profit, gain, rows = 2.0, 0.0, 0.0, 0
        for branch in sorted(branches, key=lambda branch: -branch.needed_prob):
            gain += expected_yield * (branch.needed_prob - min_path_prob)
            rows += _rows([branch])
            if (profit := gain - budget.pass_price(rows)) > best_profit and branch.needed_prob > min_path_prob:
                least, best_profit = branch.needed_prob, profit
        return [branch for branch in branches if branch.needed_prob >= least]


def _rows(branches: list[_Branch]) -> int:
    return sum(1 + branch.block.depth for branch in branches)
