"""The base classes of the drafters whose models grow trees on the back end."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from foredraft.drafters.base import Budget, Context
from foredraft.drafters.draft import Draft
from foredraft.drafters.grow.growth import Advice, Growth, Plan
from foredraft.drafters.grow.payoff import Payoff, Prices, paying, repayments, steady_choice
from foredraft.drafters.grow.rates import Rates, is_from_lookup
from foredraft.drafters.grow.seeds import Seeds
from foredraft.drafters.grow.sequences import Sequences, Verified
from foredraft.drafters.lookup.drafter import DrafterWithLookup, LookupDrafter
from foredraft.ops.arrays import Array, rounded_up
from foredraft.ops.launch import Handle
from foredraft.ops.protocol import Backend
from foredraft.ops.row_arrays import RowArrays
from foredraft.ops.tree import RateTable, Tree, room_for
from foredraft.ops.verification import Review
from foredraft.sampling.batch import batch_sampler
from foredraft.sampling.protocol import BatchSampler

_FREE_ROWS, _MOST_NODES = 64, 8  # On a GPU, a level has about the first number of rows, and the second for a request.
_LAG_PER_TOKEN_LEFT = 16  # A probe does not catch up on more tokens than this for each that a reply may still have.
_LEVELS = (0, 1, 2, 3, 4, 6, 8, 12, 16, 24, 32)  # A priced plan on a GPU has one of these numbers of levels.


class Order(NamedTuple):
    """What a drafter has decided to do in a step."""

    plan: Plan
    contexts: Sequence[Context]
    """Those that the model drafts for."""
    inputs: Any = None
    """What `fill` needs from the host, as an input of a launch. An array for the batch needs `Batch.size` entries."""


class Batch(NamedTuple):
    """The sequences of one step's drafting."""

    contexts: Sequence[Context]
    """All of them, in the order of the arrays."""
    size: int
    """The length of the arrays, with their padding."""
    drafting: Sequence[Context]
    """Those that may have a draft."""
    max_depth: int
    max_rows: int


class Grown(NamedTuple):
    tree: Handle[Tree]
    passes: Handle[tuple[int, ...]]
    """The rows of the passes that are still to be charged to the budget."""
    notes: Handle[Any]
    order: Order
    depth: int
    """The depth of the trees' arrays."""
    most_nodes: int
    """About the most draft tokens in a tree."""


class PassExtension(Protocol):
    """Rows of a drafter's own that run inside one pass of the target. It is an input of a launch."""

    def extra_seconds(self, rows: int) -> float:
        """How much longer a pass of this many target rows will take."""

    def forward(self, rows: RowArrays, first_slots: Array) -> Sequence[Array]:
        """The target's logits, and states [outputs, width] that `absorb` is then given for each last accepted row.

        `first_slots` gives the first slot that the extension may use in each sequence, or -1 if it may use none.
        """


class ModelDrafter(DrafterWithLookup, ABC):
    """A step calls `propose` for lookup's seeds and `order` on the host, and then launches `fill`.

    `fill` and `absorb` follow the rules of ops/arrays.py, and keep state only by writing into arrays that stay in
    place. `absorb` replaces `observe`. A subclass that overrides `propose` must also make `reads_tokens` true.
    """

    def __init__(
        self, backend: Backend, vocab_size: int, *, width: int, lookup: LookupDrafter | None, rates: Rates | None = None
    ) -> None:
        """`vocab_size` is the target's, and each node gets up to `width` children."""
        self.backend = backend
        self.width = width
        self.payoff = Payoff()
        self._vocab_size = vocab_size
        self._lookup = lookup
        self._rates = rates or Rates()

    @abstractmethod
    def order(self, batch: Batch, min_path_prob: float, prices: Prices) -> Order | None:
        """Decide what to draft, if anything. `min_path_prob` is the bar that the seeds alone set."""

    @abstractmethod
    def fill(self, growth: Growth, inputs: Any) -> None:
        """Run the model and call `growth.grow(predict)`. This is the work of a launch, so it is array code.

        At each level, `predict` gets a `Frontier` of nodes and returns their children as `Candidates`.
        """

    def open_seats(self, count: int) -> None:
        """Called once before any step: every seat will be below this number."""

    def extend_pass(
        self, contexts: Iterable[Context], rows: int, reserve: Callable[[Callable[[int], int]], bool]
    ) -> PassExtension | None:
        """Ask for rows of its own in the target's coming pass, in which `rows` rows of these sequences have logits.

        It must first call `reserve` with a function from a sequence's rows to the slots that it needs for them, and
        return None if that returns False.
        """
        return None

    def absorb(self, verified: Verified) -> tuple[()]:
        """Take in the target's hidden states after each pass that gives any. This is the work of a launch."""
        return ()

    @property
    def accuracy(self) -> float:
        return self.payoff.accuracy.value

    @property
    def reads_tokens(self) -> bool:
        return self._lookup is not None

    def propose(self, drafts: dict[Context, Draft], budget: Budget) -> None:
        if self._lookup:
            self._lookup.propose(drafts, budget)

    def grow(self, batch: Batch, sequences: Sequences, drafts: Mapping[Context, Draft], prices: Prices) -> Grown | None:
        """Launch the growth of the batch's trees from the host's `drafts`, unless the model would not pay."""
        if not (order := self.order(batch, prices.min_path_prob(list(drafts.values())), prices)):
            return None
        if prices.has_probed and self.payoff.doubt():
            self._rates.doubt()
        xp, seeds, wanted = self.backend.arrays, Seeds(batch.contexts, drafts, self._lookup), set(order.contexts)
        depth = batch.max_depth if seeds or xp.on_host else rounded_up(xp, min(order.plan.levels, batch.max_depth))
        padding = batch.size - len(batch.contexts)
        tree = seeds.tree(batch.size, room_for(seeds.columns), depth) if seeds else None
        contexts = [*batch.contexts, *[batch.contexts[-1]] * padding]
        unread = sequences.latest.tokens.shape[1] if sequences.latest else 0
        grown, passes, notes = self.backend.launch(
            self._grow,
            order.plan,
            sequences,
            np.array([context in wanted for context in batch.contexts] + [False] * padding),
            tree or depth,
            batch_sampler([context.sampler for context in contexts], self.backend, self._vocab_size, unread + depth),
            self._rates.table(),
            Advice(prices, self.payoff, seeds) if xp.on_host else None,
            order.inputs,
        )
        passes.prefetch()
        notes.prefetch()
        return Grown(grown, passes, notes, order, depth, seeds.columns - 1 + self.most_nodes(order))

    def review(self, review: Review, order: Order) -> None:
        """Learn from how the trees of one `Order` did. The arrays are NumPy's."""
        rated = review.judged & (review.rate_ids >= 0)
        self._rates.record(review.rate_ids[rated], review.hits[rated])
        hits = review.hits[review.judged & (review.first_choices == 1)]
        self.payoff.accuracy.add(int(np.count_nonzero(hits)), len(hits))

    def looked_up(self, review: Review, order: Order) -> int:
        """How many of the accepted tokens in these trees the model would not have reached without lookup."""
        accepted = review.judged & review.hits
        beyond = accepted & (is_from_lookup(review.rate_ids) | (review.depths > order.plan.levels))
        first = np.where(beyond, review.depths, np.inf).min(1, keepdims=True)
        return int((accepted & (review.depths >= first)).sum())

    def read_notes(self, notes: Any, prices: Prices) -> None:
        """Learn from `Growth.notes`, in NumPy's arrays, if `fill` left any. The `prices` are those of its step."""

    def most_nodes(self, order: Order) -> int:
        """The most nodes that the model adds to a tree."""
        return self.width * (1 + (order.plan.levels - 1) * order.plan.nodes)

    def nodes_per_level(self, batch: Batch) -> int:
        """`Plan.nodes` for a tree. The host has no need to fix it."""
        if self.backend.arrays.on_host:
            return batch.max_rows
        return 1 if self.width == 1 and not self._lookup else max(1, min(_MOST_NODES, _FREE_ROWS // batch.size))

    def _grow(
        self,
        plan: Plan,
        sequences: Sequences,
        wanted: Array,
        seeds: Tree | int,
        sampler: BatchSampler,
        rates: RateTable,
        advice: Advice | None,
        inputs: Any,
    ) -> tuple[Tree, tuple[int, ...], Any]:
        xp = self.backend.arrays
        growth = Growth(self.backend, plan, sequences.up_to_date(xp), wanted, seeds, sampler, rates, advice)
        self.fill(growth, inputs)
        return growth.finished(), tuple(growth.passes), growth.notes


class StepwiseDrafter(ModelDrafter):
    """A drafter whose model takes a pass for each level. Its trees grow best first, as EAGLE-2's (arXiv 2406.16858)."""

    _last_levels = 0

    def lag(self, context: Context) -> int | None:
        """How many committed tokens the first pass would compute for a sequence, or None if it can have no draft."""
        return 1

    def prepare(self, batch: Batch, contexts: Sequence[Context]) -> Any:
        """Get ready to draft for these of the batch's sequences, and return `Order.inputs`."""
        return None

    def order(self, batch: Batch, min_path_prob: float, prices: Prices) -> Order | None:
        if 1 - prices.min_path_prob([]) < prices.pass_price(1) / len(batch.drafting):  # Not even perfection would pay.
            return None
        lags = {context: lag for context in batch.drafting if (lag := self.lag(context)) is not None}
        if not lags:
            return None
        nodes, on_host = self.nodes_per_level(batch), self.backend.arrays.on_host
        # The bar rises as the trees grow. A GPU's loop cannot follow that, and catching up cannot be taken back.
        if not on_host or max(lags.values()) > 1 + batch.max_depth:
            forecast = np.repeat(self.payoff.chain(1 + batch.max_depth)[1:], len(lags))
            min_path_prob = max(min_path_prob, prices.least_path_prob(forecast))
        contexts = self._paying(lags, min_path_prob, prices)
        levels = 2 * batch.max_rows if on_host else self._levels(batch, len(contexts), nodes, min_path_prob, prices)
        if not (contexts and levels):  # Now and then, one level shows whether the model has become useful.
            cheapest = min(lags, key=lags.__getitem__)
            if lags[cheapest] > _LAG_PER_TOKEN_LEFT * (cheapest.remaining or lags[cheapest]):
                return None
            if not prices.may_probe(lags[cheapest] + (0 if on_host else batch.size)):
                return None
            contexts, levels = [cheapest], levels or 1
        return Order(Plan(levels, nodes, batch.max_rows), contexts, self.prepare(batch, contexts))

    def _paying(self, lags: Mapping[Context, int], min_path_prob: float, prices: Prices) -> list[Context]:
        """The sequences whose roots are worth a pass. Catching up serves the whole reply, so it pays only its share."""
        profits = self.payoff.chain_profits(min_path_prob, prices)
        rows = {context: 1 + (lag - 1 and lag / repayments(context, profits)) for context, lag in lags.items()}
        contexts = sorted(rows, key=rows.__getitem__)
        gains = self.payoff.gains(np.ones(len(contexts)), min_path_prob)
        return contexts[: paying(gains, prices.pass_prices(np.cumsum(sorted(rows.values()))))]

    def _levels(self, batch: Batch, count: int, nodes: int, min_path_prob: float, prices: Prices) -> int:
        """How many levels a GPU should run. Without prices, that is as many as the depth allows."""
        if not prices.is_priced:
            return batch.max_depth
        gains = count * self.payoff.gains(self.payoff.chain(batch.max_depth), min_path_prob)
        options = [*(levels for levels in _LEVELS if levels < batch.max_depth), batch.max_depth]
        profits = np.concatenate([[0.0], (gains - prices.pass_price(batch.size * nodes)).cumsum()])[options]
        self._last_levels = steady_choice(options, profits, self._last_levels)
        return self._last_levels
