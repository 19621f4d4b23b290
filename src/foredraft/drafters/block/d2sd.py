"""D²SD (Zhang et al., arXiv 2606.04446): a second block drafter rewrites a draft from where it is likely to fail.

Each rewritten ending is a branch of the first draft's tree, so the target verifies their shared prefix once.

The second pass adds almost nothing to a tree of siblings if the first drafter has a previous-token head, since that
head already tells a sibling's children what came before them. Without such a head it adds a few percent.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from foredraft.drafters.acceptance import Average
from foredraft.drafters.block.blocks import Blocks
from foredraft.drafters.block.drafter import BlockDrafter, BlockInputs
from foredraft.drafters.block.round import CLASSES, BlockRound, with_confidence
from foredraft.drafters.block.runner import BlockRunner
from foredraft.drafters.grow.drafter import Batch, Order
from foredraft.drafters.grow.growth import Growth
from foredraft.drafters.grow.payoff import Numbers, Prices, paying
from foredraft.drafters.grow.sequences import Verified
from foredraft.drafters.lookup.drafter import LookupDrafter
from foredraft.ops.arrays import HOST, Array, Arrays, needed
from foredraft.ops.tree import Candidates, Frontier, Tree
from foredraft.sampling.protocol import Ranked

_PRIOR_YIELD = 0.3  # The prior of the tokens that a branch adds, for each unit of probability that it is needed.


def boundary_posterior(xp: Arrays, chain_probs: Array) -> Array:
    """Entry i of a row is the probability that exactly i tokens are accepted, of a chain with these `path_probs`."""
    return xp.concat([xp.full((len(chain_probs), 1), 1.0), chain_probs[:, :-1]], 1) - chain_probs


def likeliest(xp: Arrays, posterior: Array, count: int) -> Array:
    """Each row's `count` likeliest numbers of accepted tokens, likeliest first. The smaller number wins a tie."""
    return xp.argsort(-posterior)[:, :count]


class _Notes(NamedTuple):
    """What a second pass brought."""

    before: Array
    after: Array
    """This and `before` are `Growth.path_probs`."""
    needed_probs: Array
    """For each branch, the probability that the first draft is rejected exactly where it starts."""


class D2SDDrafter(BlockDrafter):
    """Gives each sequence `branches` branches if `fixed` is set, and otherwise only those of them that pay.

    The host chooses among the branches once it has the first draft. A GPU fixes their number from earlier drafts.
    """

    def __init__(
        self,
        first: BlockRunner,
        second: BlockRunner,
        *,
        width: int,
        lookup: LookupDrafter | None,
        branches: int,
        fixed: bool,
    ) -> None:
        super().__init__(first, width=width, lookup=lookup, rounds=2)
        self.second = second
        self._branches = branches
        self._fixed = fixed
        self._yield = Average(_PRIOR_YIELD, weight=4, window=64)
        self.scratch_slots = min(branches, first.block_size - 1) * first.block_size

    def absorb(self, verified: Verified) -> tuple[()]:
        if self.second is not self.runner:  # One model has one KV cache for both passes.
            self.second.absorb(verified)
        return super().absorb(verified)

    def order(self, batch: Batch, min_path_prob: float, prices: Prices) -> Order | None:
        if not (order := super().order(batch, min_path_prob, prices)):
            return None
        depth = min(order.inputs.depth, self.second.block_size - 1)
        count = min(self._branches, depth, order.plan.levels)
        if not (self._fixed or self.backend.arrays.on_host):
            chain_probs = self._chain_probs[:, :depth]
            bar = max(min_path_prob, prices.least_path_prob(np.repeat(chain_probs.mean(0), len(order.contexts))))
            best = np.sort(boundary_posterior(HOST, chain_probs))[:, : -count - 1 : -1]
            surpluses = len(order.contexts) * np.maximum(best - bar, 0).mean(0)
            count = self._paying(surpluses[surpluses > 0], batch.size * (1 + depth), prices)
        return order._replace(inputs=order.inputs._replace(own=count))

    def most_nodes(self, order: Order) -> int:
        """Each of a request's branches starts at another depth."""
        return super().most_nodes(order) + self.width * sum(order.plan.levels - n for n in range(order.inputs.own))

    def fill(self, growth: Growth, inputs: BlockInputs) -> None:
        super().fill(growth, inputs)
        if not inputs.own:
            return
        xp, depth = growth.xp, min(inputs.depth, self.second.block_size - 1)
        chain, each = growth.tree.first_chain(xp)[:, :depth], xp.arange(growth.sequences.count)[:, None]
        posterior = xp.where(chain > 0, boundary_posterior(xp, growth.tree.path_probs[each, chain]), -1.0)
        accepted = likeliest(xp, posterior, inputs.own)
        needed_probs, free_slots = posterior[each, accepted], growth.sequences.capacities - growth.sequences.lengths + 1
        is_chosen = (needed_probs >= 0) & (xp.arange(accepted.shape[1]) < (free_slots // (1 + depth))[:, None])
        before = None if self._fixed else growth.path_probs()
        if growth.advice and before is not None:
            is_chosen &= needed_probs >= self._least_paying(
                needed_probs[is_chosen], before, depth, growth.advice.prices
            )
        if xp.on_host and not is_chosen.any():
            return
        _Branches(growth, self.second, chain, accepted, is_chosen, depth, self.width).grow(
            has_siblings=self._has_siblings
        )
        if before is not None:
            growth.notes = _Notes(before, growth.path_probs(), needed_probs * is_chosen)

    def read_notes(self, notes: _Notes, prices: Prices) -> None:
        if (surplus := np.maximum(notes.needed_probs - prices.least_path_prob(notes.before), 0).sum()) > 0:
            self._yield.add((prices.worth_of(notes.after) - prices.worth_of(notes.before)) / float(surplus))

    def _least_paying(self, needed_probs: Numbers, path_probs: Numbers, depth: int, prices: Prices) -> float:
        """How likely to be needed the last of these branches is that pays."""
        bar = prices.least_path_prob(path_probs)
        best = np.sort(needed_probs[needed_probs > bar])[::-1]
        count = self._paying(best - bar, 1 + depth, prices)
        return float(best[count - 1]) if count else np.inf

    def _paying(self, surpluses: Numbers, rows: int, prices: Prices) -> int:
        """How many branches of so many rows pay for the second pass, given how far each is above the bar."""
        totals: NDArray[np.int64] = rows * np.arange(1, 1 + len(surpluses))
        pass_prices = prices.pass_prices(totals)
        if count := paying(self._yield.value * surpluses, pass_prices):
            return count
        count = paying(_PRIOR_YIELD * surpluses, pass_prices)  # Now and then it tries whether the yield has risen.
        return count if count and prices.may_probe(rows * count) else 0


class _Branches(BlockRound):
    """The second round. A node belongs to the block at the place where its path leaves the first draft's chain."""

    def __init__(
        self,
        growth: Growth,
        runner: BlockRunner,
        chain: Array,
        accepted: Array,
        is_chosen: Array,
        depth: int,
        width: int,
    ) -> None:
        """`accepted` and `is_chosen` are [requests, branches], and give the depths of the anchors on the `chain`."""
        xp, (count, most) = growth.xp, accepted.shape
        entries = needed(xp, is_chosen.reshape(-1))
        requests, depths, real = entries // most, accepted.reshape(-1)[entries], is_chosen.reshape(-1)[entries]
        shown = growth.tree.path_tokens(xp, requests, chain[requests, depths - 1] * (depths > 0))
        ends = xp.minimum(growth.sequences.max_depths[requests], depth)
        blocks = Blocks(requests, entries % most, real, shown, ends, depth, most)
        super().__init__(growth, runner, blocks, runner.fill(growth, blocks), count=width + 1)
        self._chain = xp.where(chain > 0, chain, -1)
        self._numbers = xp.full((count, 1 + chain.shape[1]), -1)  # the block whose anchor is at each depth
        self._numbers[requests, depths] = xp.where(real, xp.arange(len(entries)), -1)

    def grow(self, *, has_siblings: bool) -> None:
        xp, growth, each = self._xp, self._growth, self._xp.arange(len(self._chain))[:, None]
        at_anchors = True  # The first level has the anchors, and no other level has any.

        def covers(tree: Tree) -> Array:
            forks = self._forks(tree.ancestors, self._chain[:, None])
            return (self._numbers[each, forks] >= 0) & ((tree.depths == forks) == at_anchors)

        def predict(frontier: Frontier) -> Candidates:
            nonlocal at_anchors
            requests, depths = frontier.requests, frontier.depths
            forks = self._forks(growth.tree.ancestors[requests, frontier.nodes], self._chain[requests])
            positions, offsets = self.filled.positions[self._numbers[requests, forks], depths], depths - forks
            ranked, confidences = self._rank(frontier, positions, offsets)
            if at_anchors:  # A confidence is about the first choice, which is probably the one that is left out.
                (tokens, probs), at_anchors = self._without(ranked, requests, self._chain[requests, depths]), False
            else:
                tokens, probs = ranked.tokens[:, :-1], with_confidence(xp, ranked.probs[:, :-1], confidences)
            return Candidates(tokens, probs, CLASSES + self._classes(frontier, offsets, has_siblings=has_siblings))

        self._run(predict, xp.full((len(each),), self._blocks.depth), covers(growth.tree), covers)

    def _forks(self, ancestors: Array, chain: Array) -> Array:
        """How many nodes of each path are on the chain."""
        return (ancestors[..., : chain.shape[-1]] == chain).sum(-1)

    def _without(self, ranked: Ranked, requests: Array, rejected: Array) -> Ranked:
        """A branch matters only if the chain's next node is rejected. The other tokens share that probability."""
        xp, tree, (tokens, probs) = self._xp, self._growth.tree, ranked
        is_rejected = tokens == tree.tokens[requests, rejected][:, None]
        scales = (1 - tree.accept_probs[requests, rejected]) / xp.maximum(1 - (probs * is_rejected).sum(1), 1e-6)
        moves_up = is_rejected.cumsum(1)[:, :-1] > 0
        tokens, probs = (xp.where(moves_up, each[:, 1:], each[:, :-1]) for each in ranked)
        return Ranked(tokens, probs * scales[:, None])
