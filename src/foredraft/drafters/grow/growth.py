"""The one loop that grows draft trees: choose the likeliest nodes, ask the draft model about them, add its answers.

On a GPU the plan fixes every shape, so that the whole loop is one graph. On the host, reading a value is free. There
the loop takes only the nodes that are worth their time, stops when none is, and lets lookup continue the new leaves.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from foredraft.drafters.grow.payoff import Payoff, Prices, paying
from foredraft.drafters.grow.seeds import Seeds
from foredraft.drafters.grow.sequences import Sequences
from foredraft.drafters.grow.verification import row_limits
from foredraft.ops.arrays import Array
from foredraft.ops.protocol import Backend
from foredraft.ops.row_arrays import RowArrays
from foredraft.ops.tree import Bounds, Candidates, Frontier, RateTable, Tree, room_for
from foredraft.sampling.batch import BatchSampler, Ranked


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
        tree: Tree,
        sampler: BatchSampler,
        rates: RateTable,
        advice: Advice | None,
    ) -> None:
        self.xp = xp = backend.arrays
        self.plan = plan
        self.sequences = sequences
        self.wanted = wanted & (sequences.max_depths > 0)
        """[requests]: those that the model drafts for. The others keep only their seeds."""
        self.tree = tree
        self.sampler = sampler
        self.advice = advice
        self.passes: list[int] = []
        """The rows of each pass that has been charged."""
        self._ops = backend.trees
        self._rates = rates
        self._limits = row_limits(xp, sequences, plan.max_rows)
        self._columns = tree.tokens.shape[1]
        self._is_seeded = bool(advice.seeds) if advice else self._columns > 1
        self._round = 0
        tree.tokens[:, 0] = sequences.last_tokens

    def grow(
        self,
        predict: Callable[[Frontier], Candidates],
        *,
        pass_share: float = 1.0,
        needs_parents: bool = True,
        max_depths: Array | None = None,
        starts: Array | None = None,
        covers: Callable[[Tree], Array] | None = None,
    ) -> None:
        """Run one round of levels, each of which calls `predict` once.

        A level takes `pass_share` of the time of the drafter's pass. With `needs_parents`, a node waits for a level
        after its parent's. `max_depths` may lower each request's depth. `starts` is a mask [requests, nodes] of those
        that the first level expands whatever that costs, by default the roots. `covers` gives the mask of the nodes
        that the round may expand at all.
        """
        xp, sequences = self.xp, self.sequences
        depths = xp.minimum(sequences.max_depths, self.tree.ancestors.shape[2])
        bounds = Bounds(
            depths=self.wanted * (depths if max_depths is None else xp.minimum(depths, max_depths)),
            rows=self._limits,
            slots=sequences.capacities - sequences.lengths + 1,
            most_rows=self.plan.max_rows,
            needs_parents=needs_parents,
        )
        width = 1 if starts is None and (needs_parents or not self._is_seeded) else self.plan.nodes
        starts = self.tree.depths == 0 if starts is None else starts
        if self._round:
            self.tree = self.tree._replace(orders=xp.full(self.tree.orders.shape, -1))
        self._round, outputs = self._round + 1, 0
        for _ in range(self.plan.levels):
            frontier = self._ops.frontier(
                self.tree,
                bounds,
                width=width,
                first_output=outputs,
                covered=covers(self.tree) if covers else None,
                starts=starts,
                keep=self.advice and partial(self._worth_expanding, self.advice, pass_share, starts),
            )
            if not len(frontier.nodes):
                break
            self._add(frontier, predict(frontier))
            width, starts, outputs = self.plan.nodes, None, outputs + len(frontier.nodes)

    def tokens(self, frontier: Frontier) -> Array:
        return self.tree.tokens[frontier.requests, frontier.nodes]

    def depths(self, frontier: Frontier) -> Array:
        return self.tree.depths[frontier.requests, frontier.nodes]

    def orders(self, frontier: Frontier) -> tuple[Array, Array]:
        """`Tree.orders` of the nodes, and [nodes, depth] of their paths, padded with 0. They number free slots."""
        ancestors = self.tree.ancestors[frontier.requests, frontier.nodes]
        orders = self.xp.maximum(self.tree.orders, 0)
        return orders[frontier.requests, frontier.nodes], orders[frontier.requests[:, None], ancestors]

    def rows(self, frontier: Frontier) -> RowArrays:
        """A row for each node, which sees the committed tokens and its own path. A root has its token's slot."""
        xp, (orders, path_orders) = self.xp, self.orders(frontier)
        lengths = self.sequences.lengths[frontier.requests]
        return self.sequences.rows(
            xp,
            frontier.requests,
            self.tokens(frontier),
            positions=lengths - 1 + self.depths(frontier),
            slots=xp.where(frontier.real, lengths - 1 + orders, -1),
            prefixes=lengths,
            ancestor_slots=xp.where(path_orders > 0, lengths[:, None] - 1 + path_orders, -1),
            most_rows=frontier.most,
        )

    def parent_outputs(self, frontier: Frontier) -> Array:
        """`Tree.outputs` of the nodes' parents, by which a model finds what it computed there. A root has any."""
        parents = self.xp.maximum(self.tree.parents[frontier.requests, frontier.nodes], 0)
        return self.tree.outputs[frontier.requests, parents]

    def top_k(
        self, logits: Array, frontier: Frontier, count: int, inverse_temperature: float, vocabulary: Array | None = None
    ) -> Ranked:
        """The tokens that the target is likeliest to draw after each node, by the model's logits [nodes, width]."""
        path_tokens = self.tree.path_tokens(self.xp, frontier.requests, frontier.nodes)
        paths = self.sequences.paths(self.xp, frontier.requests, path_tokens)
        return self.sampler.top_k(logits, paths, count, inverse_temperature, vocabulary)

    def charge(self, rows: int) -> None:
        """Report a pass of the draft model."""
        if self.advice:
            self.advice.prices.charge(rows)
        else:
            self.passes.append(rows)

    def path_probs(self) -> Array:
        """[requests, nodes]: those of the draft tokens that could be verified, likeliest first and padded with 0."""
        return self.tree.ranked(self.xp, self._limits, self.plan.max_rows)[1][:, 1:]

    def finished(self) -> Tree:
        """The trees, in arrays no larger than they need be."""
        if not self.xp.on_host:
            return self.tree
        tree = Tree(*(field[:, : self._columns] for field in self.tree))
        return tree._replace(ancestors=tree.ancestors[:, :, : tree.depths.max()])

    def _worth_expanding(
        self, advice: Advice, pass_share: float, starts: Array | None, columns: Array, probs: Array, chosen: Array
    ) -> Array:
        """Keep the starts and the likeliest other nodes, as many as gain most over the price of their level."""
        min_path_prob = advice.prices.least_path_prob(self.path_probs())
        scores, least = probs * (chosen & (probs >= min_path_prob)), 0
        if starts is not None:
            is_start = chosen & starts[np.arange(len(columns))[:, None], columns]
            scores, least = scores + 2 * is_start, np.count_nonzero(is_start)
        if (count := np.count_nonzero(scores)) == least or not pass_share:
            return scores > 0
        best = (-scores).ravel().argsort(kind="stable")[:count]
        gains = advice.payoff.gains(probs.ravel()[best], min_path_prob)
        prices = pass_share * advice.prices.pass_prices(np.arange(1, 1 + count))
        scores.flat[best[paying(gains, prices, least) :]] = 0
        return scores > 0

    def _add(self, frontier: Frontier, candidates: Candidates) -> None:
        merges, first = self._is_seeded or self._round > 1, self._columns
        self._columns += frontier.most * (candidates.tokens.shape[1] + merges)
        if self._columns > self.tree.tokens.shape[1]:
            self.tree = self.tree.with_columns(self.xp, room_for(self._columns))
        if advice := self._is_seeded and self.advice:
            advice.seeds.hint(self.tree, frontier.requests, frontier.nodes)
        self._ops.expand(
            self.tree, frontier, candidates, self._rates, first_column=first, round_number=self._round, merges=merges
        )
        if advice:
            self._continue_leaves(advice)

    def _continue_leaves(self, advice: Advice) -> None:
        columns, probs = self.tree.ranked(self.xp, self._limits, self.plan.max_rows)
        min_path_prob = advice.prices.least_path_prob(probs[:, 1:])
        is_unexpanded = self.tree.orders[np.arange(len(columns))[:, None], columns] < 0
        requests, ranks = (is_unexpanded & (probs >= min_path_prob) & (probs > 0)).nonzero()
        self.tree, self._columns = advice.seeds.continue_leaves(
            self.tree, requests, columns[requests, ranks], min_path_prob, self._columns
        )
