"""The drafter of every model that predicts a block of positions in one pass."""

from typing import Any, NamedTuple

import numpy as np

from foredraft.drafters.block.blocks import Blocks
from foredraft.drafters.block.round import CLASSES, BlockRound
from foredraft.drafters.block.runner import BlockRunner, Filled
from foredraft.drafters.grow.drafter import Batch, ModelDrafter, Order
from foredraft.drafters.grow.growth import Growth, Plan
from foredraft.drafters.grow.payoff import Numbers, Prices, paying, steady_choice
from foredraft.drafters.grow.rates import Rates
from foredraft.drafters.grow.sequences import Verified
from foredraft.drafters.lookup.drafter import LookupDrafter
from foredraft.ops.verification import Review

_REMEMBERED_BLOCKS = 64
_PROBE_WEIGHT = 8  # Probes are so rare that each stands for this many blocks.


class BlockInputs(NamedTuple):
    depth: int
    """The most draft tokens in a block."""
    own: Any = None
    """Whatever else a subclass needs."""


class BlockDrafter(ModelDrafter):
    """Chooses a block depth from the step's prices, and drafts one block for each sequence.

    Each position offers its `width` best tokens. `rounds` is for subclasses that grow the trees more than once.
    """

    draft_kind = "dflash"

    def __init__(
        self, runner: BlockRunner, *, width: int = 1, lookup: LookupDrafter | None = None, rounds: int = 1
    ) -> None:
        rates = Rates(models=rounds, classes=CLASSES)
        super().__init__(runner.backend, runner.target_vocabulary, width=width, lookup=lookup, rates=rates)
        self.runner = runner
        depths = np.arange(1, runner.block_size)
        # [blocks, depth]: `Review.chain_probs` of recent blocks, oldest first. The priors range from poor to sure.
        self._chain_probs = np.resize(np.linspace(0.2, 0.95, 8), _REMEMBERED_BLOCKS)[:, None] ** depths
        self.best_depth, self.pays = len(depths), True
        """The most profitable block depth at the last step's prices, and whether such a block was worth its pass."""
        self._levels = 0

    def absorb(self, verified: Verified) -> tuple[()]:
        self.runner.absorb(verified)
        return ()

    def order(self, batch: Batch, min_path_prob: float, prices: Prices) -> Order | None:
        """Blocks of the depth that gains most after paying for the drafter's pass, or none if no depth pays."""
        contexts, on_host, deepest = batch.drafting, self.backend.arrays.on_host, self.runner.block_size - 1
        rows = (len(contexts) if on_host else batch.size) * np.arange(2, 2 + deepest)
        gains, pass_prices = self._gains(len(contexts), min_path_prob), prices.pass_prices(rows)
        depth = deepest if self.runner.has_cheap_masks else self._best(gains, pass_prices, prices, self.best_depth)
        self.best_depth = depth
        self.pays = bool(gains[:depth].sum() >= pass_prices[depth - 1])
        could_pay = len(contexts) * (1 - min_path_prob) > prices.pass_price(2)  # A perfect drafter would.
        probed_rows = 1 + deepest if on_host else int(rows[-1])
        if (not self.pays or depth < deepest) and could_pay and prices.may_probe(probed_rows):
            contexts, depth = contexts if self.pays else contexts[:1], deepest
        elif not self.pays:
            return None
        depth = min(depth, batch.max_depth)
        return Order(self._plan(batch, gains[:depth], prices), contexts, BlockInputs(depth))

    def fill(self, growth: Growth, inputs: BlockInputs) -> None:
        blocks = Blocks.at_roots(growth, inputs.depth)
        self._grow_trees(growth, blocks, self.runner.fill(growth, blocks))

    def review(self, review: Review, order: Order) -> None:
        """A chain is taken to go on from its last node at the model's usual accuracy.

        Beyond its block, what deeper blocks once showed is kept if it is better. So hard text cannot keep them shallow.
        """
        super().review(review, order)
        is_drafted = ((review.first_choices == 1) & (review.depths == 1)).any(1)
        known = review.chain_probs[is_drafted].repeat(1 if self.pays else _PROBE_WEIGHT, 0)[-_REMEMBERED_BLOCKS:]
        if count := len(known):
            places, oldest = np.arange(self.runner.block_size - 1), self._chain_probs[:count]
            grown = np.minimum(places, np.maximum((known > 0).sum(1) - 1, 0)[:, None])
            chains = known[np.arange(count)[:, None], grown] * self.accuracy ** (places - grown)
            newest = np.maximum(chains, oldest * (places >= order.inputs.depth))
            self._chain_probs = np.concatenate([self._chain_probs[count:], newest])

    def _grow_trees(self, growth: Growth, blocks: Blocks, filled: Filled) -> None:
        BlockRound(growth, self.runner, blocks, filled, count=self.width).grow(has_siblings=self._has_siblings)

    @property
    def _has_siblings(self) -> bool:
        return self.width > 1 or self._lookup is not None

    def _gains(self, sequences: int, min_path_prob: float) -> Numbers:
        """[depth]: the accepted tokens to expect from each position of the blocks, less the price of verifying them."""
        return np.asarray(sequences * np.maximum(self._chain_probs - min_path_prob, 0).sum(0) / _REMEMBERED_BLOCKS)

    def _plan(self, batch: Batch, gains: Numbers, prices: Prices) -> Plan:
        """The host stops when a level would not pay. A GPU runs the levels whose `gains` are expected to."""
        nodes = self.nodes_per_level(batch)
        if self.backend.arrays.on_host:
            return Plan(2 * batch.max_rows, nodes, batch.max_rows)
        if not self.runner.level_share:
            return Plan(len(gains), nodes, batch.max_rows)
        level_price = self.runner.level_share * prices.pass_price(batch.size * nodes)
        self._levels = self._best(gains, level_price * np.arange(1.0, 1 + len(gains)), prices, self._levels)
        return Plan(self._levels, nodes, batch.max_rows)

    def _best(self, gains: Numbers, totals: Numbers, prices: Prices, last: int) -> int:
        """The most profitable number of positions, at least 1, given the total price of each number."""
        if self.backend.arrays.on_host or not prices.is_priced:
            return paying(gains, totals, 1)
        return steady_choice(range(1, 1 + len(gains)), gains.cumsum() - totals, last)
