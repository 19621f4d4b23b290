"""The one loop that grows draft trees: choose the likeliest nodes, ask the draft model about them, add its answers.

On a GPU the plan fixes every shape, so that the whole loop is one graph. On the host, reading a value is free. There
the loop takes only the nodes that are worth their time, stops when none is, and lets lookup continue the new leaves.
"""

from collections.abc import Callable
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from foredraft.drafters.grow.payoff import Payoff, Prices, paying
from foredraft.drafters.grow.seeds import Seeds
from foredraft.drafters.grow.sequences import Sequences
from foredraft.ops.arrays import Array
from foredraft.ops.protocol import Backend
from foredraft.ops.row_arrays import RowArrays
from foredraft.ops.tree import Bounds, Candidates, Frontier, RankedNodes, RateTable, Tree, room_for, roots
from foredraft.sampling.protocol import BatchSampler, Ranked


class Plan(NamedTuple):
    """The shapes of one step's drafting."""

    levels: int
    """The most levels in a round. A level may also widen the tree, so it is at most this deep below its seeds."""
    nodes: int
    """The most nodes of a request that one level expands."""
    max_rows: int
    """The most draft tokens that may be verified for a request."""


class Advice(NamedTuple):
    """What the loop consults between its levels, which it can do only on the host."""

    prices: Prices
    payoff: Payoff
    seeds: Seeds


class Growth:
    """One step's trees while they grow. A draft model's `fill` calls `grow`, and its levels use the other members."""

    def __init__(
        self,
        backend: Backend,
        plan: Plan,
        sequences: Sequences,
        wanted: Array,
        seeds: Tree | int,
        sampler: BatchSampler,
        rates: RateTable,
        advice: Advice | None,
    ) -> None:
        """Without `seeds`, it is given the depth of the trees."""
        self.xp = xp = backend.arrays
        self.plan = plan
        self.sequences = sequences
        self.wanted = wanted & (sequences.max_depths > 0)
        """[requests]: those that the model drafts for. The others keep only their seeds."""
        self.tree = roots(xp, sequences.count, seeds, room_for(1)) if isinstance(seeds, int) else seeds
        self.sampler = sampler
        self.advice = advice
        self.passes: list[int] = []
        """The rows of each pass that has been charged."""
        self.notes: Any = None
        """Any arrays that the drafter wants to see on the host, in `read_notes`."""
        self._ops = backend.trees
        self._rates = rates
        self._limits = sequences.row_limits(xp, plan.max_rows)
        self._columns = advice.seeds.columns if advice else 1 if isinstance(seeds, int) else seeds.tokens.shape[1]
        self._is_seeded = bool(advice.seeds) if advice else self._columns > 1
        self._round = 0
        self._standing: tuple[RankedNodes, float] | None = None
        self.tree.tokens[:, 0] = sequences.last_tokens

    def grow(
        self,
        predict: Callable[[Frontier], Candidates],
        *,
        pass_share: float = 1.0,
        needs_parents: bool = True,
        needs_slots: bool = True,
        least_nodes: int = 1,
        max_depths: Array | None = None,
        starts: Array | None = None,
        covers: Callable[[Tree], Array] | None = None,
    ) -> None:
        """Run one round of levels, each of which calls `predict` once.

        A level takes `pass_share` of the time of the drafter's pass. With `needs_parents`, a node waits for a level
        after its parent's, and with `needs_slots` it takes a free slot. `least_nodes` may raise `Plan.nodes`, and
        `max_depths` may lower each request's depth. `starts` is a mask [requests, nodes] of those that the first level
        expands whatever that costs, by default the roots. `covers` gives the mask of the nodes that the round may
        expand at all.
        """
        xp, sequences, nodes = self.xp, self.sequences, max(self.plan.nodes, least_nodes)
        depths = xp.minimum(sequences.max_depths, self.tree.ancestors.shape[2])
        bounds = Bounds(
            depths=self.wanted * (depths if max_depths is None else xp.minimum(depths, max_depths)),
            rows=self._limits,
            slots=sequences.capacities - sequences.lengths + 1 if needs_slots else self._limits * self.plan.levels,
            most_rows=self.plan.max_rows,
            needs_parents=needs_parents,
        )
        width = 1 if starts is None and (needs_parents or not self._is_seeded) else nodes
        starts = self.tree.depths == 0 if starts is None else starts
        if self._round:
            self.tree = self.tree._replace(orders=xp.full(self.tree.orders.shape, -1))
        self._round, self._standing, outputs = self._round + 1, None, 0
        for levels_left in reversed(range(self.plan.levels)):
            covered = covers(self.tree) if covers else None
            frontier = self._frontier(bounds, min(width, self._columns), outputs, covered, starts, pass_share)
            if frontier is None:
                break
            self._add(frontier, predict(frontier), levels_left)
            width, starts, outputs = nodes, None, outputs + len(frontier.nodes)

    def rows(self, frontier: Frontier) -> RowArrays:
        """A row for each node. The nodes take the free slots in the order in which they are expanded."""
        return self.sequences.tree_rows(self.xp, frontier, frontier.orders, frontier.path_orders)

    def top_k(
        self, logits: Array, frontier: Frontier, count: int, inverse_temperature: float, vocabulary: Array | None = None
    ) -> Ranked:
        """The tokens that the target is likeliest to draw after each node, by the model's logits [nodes, width]."""
        paths = self.sequences.paths(self.xp, frontier.requests, frontier.path_tokens)
        return self.sampler.top_k(logits, paths, count, inverse_temperature, vocabulary)

    def charge(self, rows: int) -> None:
        """Report a pass of the draft model."""
        if self.advice:
            self.advice.prices.charge(rows)
        else:
            self.passes.append(rows)

    def path_probs(self) -> Array:
        """[requests, nodes]: those of the draft tokens that could be verified, likeliest first and padded with 0."""
        return self._ops.rank(self.tree, self._limits, self.plan.max_rows).path_probs[:, 1:]

    def finished(self) -> Tree:
        """The trees, in arrays no larger than they need be."""
        if not self.xp.on_host:
            return self.tree
        tree = Tree(*(field[:, : self._columns] for field in self.tree))
        return tree._replace(ancestors=tree.ancestors[:, :, : tree.depths.max()])

    def _frontier(
        self, bounds: Bounds, width: int, outputs: int, covered: Array | None, starts: Array | None, pass_share: float
    ) -> Frontier | None:
        ops, tree, advice = self._ops, self.tree, self.advice
        if not advice:
            return ops.frontier(tree, bounds, width=width, first_output=outputs, covered=covered, starts=starts)
        ranking, _ = self._rank(advice)
        chosen = ops.expandable(tree, ranking, bounds, width, covered, starts)
        if advice.prices.is_priced:
            self._drop_unprofitable(advice, chosen, starts, pass_share)
        return ops.take(tree, ranking, chosen, width, outputs) if np.count_nonzero(chosen) else None

    def _rank(self, advice: Advice) -> tuple[RankedNodes, float]:
        """The trees' ranking and the `min_path_prob` that it sets, which are kept until the trees change."""
        if not self._standing:
            ranking = self._ops.rank(self.tree, self._limits, self.plan.max_rows)
            self._standing = ranking, advice.prices.least_path_prob(ranking.path_probs[:, 1:])
        return self._standing

    def _drop_unprofitable(self, advice: Advice, chosen: Array, starts: Array | None, pass_share: float) -> None:
        """Leave in `chosen` the starts, and the likeliest other nodes that gain most over the price of their level."""
        (columns, probs), min_path_prob = self._rank(advice)
        required, optional = [], []
        for request, rank in zip(*(axis.tolist() for axis in chosen.nonzero()), strict=True):
            prob = probs.item(request, rank)
            if starts is not None and starts.item(request, columns.item(request, rank)):
                required.append(prob)
            elif prob < min_path_prob:
                chosen[request, rank] = False
            else:
                optional.append((prob, request, rank))
        if optional and pass_share:
            optional.sort(key=itemgetter(0), reverse=True)
            gains = advice.payoff.gains(np.array(required + [prob for prob, _, _ in optional]), min_path_prob)
            prices = pass_share * advice.prices.pass_prices(np.arange(1, 1 + len(gains)))
            for _, request, rank in optional[paying(gains, prices, len(required)) - len(required) :]:
                chosen[request, rank] = False

    def _add(self, frontier: Frontier, candidates: Candidates, levels_left: int) -> None:
        merges, first = self._is_seeded or self._round > 1, self._columns
        width = candidates.tokens.shape[1] + merges
        self._columns += frontier.most * width
        if self._columns > self.tree.tokens.shape[1]:  # A GPU runs all the levels, so it makes room for them at once.
            later = 0 if self.xp.on_host else levels_left * min(self.plan.nodes, self.plan.max_rows) * width
            self.tree = self.tree.with_columns(self.xp, room_for(self._columns + later))
        if advice := self._is_seeded and self.advice:
            advice.seeds.hint(self.tree, frontier)
        self._ops.expand(
            self.tree, frontier, candidates, self._rates, first_column=first, round_number=self._round, merges=merges
        )
        self._standing = None
        if advice:
            self.tree, filled = advice.seeds.continue_leaves(self.tree, *self._rank(advice), self._columns)
            if filled > self._columns:
                self._columns, self._standing = filled, None
