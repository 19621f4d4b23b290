"""FlexDraft's parallel mode (arXiv 2605.20022), in which the mask tokens run inside the target's verification pass.

That saves reading again the weights that the masks share with the target. But the pass cannot know which draft token
will be the last one accepted, so it needs a branch of masks after every node.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from foredraft.drafters.base import Context
from foredraft.drafters.block.blocks import Blocks, block_rows
from foredraft.drafters.block.drafter import BlockInputs
from foredraft.drafters.block.flexdraft.drafter import FlexDrafter
from foredraft.drafters.block.flexdraft.model import FlexModel
from foredraft.drafters.block.flexdraft.runner import FlexRunner, mask_tokens
from foredraft.drafters.grow.drafter import Batch, Order, PassExtension
from foredraft.drafters.grow.growth import Growth
from foredraft.drafters.grow.payoff import Prices
from foredraft.drafters.grow.sequences import Verified
from foredraft.drafters.loading.settings import DraftSettings
from foredraft.drafters.loading.timing import Cost, Measure
from foredraft.drafters.lookup.drafter import LookupDrafter
from foredraft.ops.arrays import Array
from foredraft.ops.row_arrays import RowArrays


@dataclass(frozen=True)
class MaskCost:
    """Predicts what mask tokens cost in each mode."""

    alone: Cost
    """The cost of a pass through the tuned layers only."""
    shared: float
    """The fraction of those layers' weights that masks share with the target's rows."""

    def extra_seconds(self, rows: int, masks: int) -> float:
        """How much longer a pass of `rows` rows takes with a branch of `masks` mask tokens after each row."""
        added = rows * masks
        return self.shared * (self.alone(rows + added) - self.alone(rows)) + (1 - self.shared) * self.alone(added)

    def parallel_is_faster(self, requests: int, rows: int, masks: int) -> bool:
        """Compares that with a separate pass, which needs only one branch for each request."""
        return self.extra_seconds(rows, masks) < self.alone(requests * masks)


class MaskBranches(NamedTuple):
    """The `PassExtension` that puts a branch of `masks` mask tokens after each row that has logits."""

    model: FlexModel
    cost: MaskCost
    masks: int

    def extra_seconds(self, rows: int) -> float:
        return self.cost.extra_seconds(rows, self.masks)

    def forward(self, rows: RowArrays, first_slots: Array) -> Sequence[Array]:
        xp, nodes, count = self.model.backend.arrays, rows.take(rows.outputs), len(rows.outputs)
        places, starts = nodes.slots - (nodes.prefixes - 1), first_slots[nodes.sequences]
        slots = xp.where((nodes.slots >= 0) & (starts >= 0), starts + places * self.masks, -1)
        # In a recurrent layer a branch starts from the pass's first state, replays its root too, and saves nothing.
        first_states = None if rows.states is None else rows.states[:, :1]
        firsts = nodes._replace(
            positions=nodes.positions + 1, slots=slots, states=first_states, most_replayed=rows.most_replayed + 1
        )
        sizes, wanted = xp.full((count,), self.masks), xp.full((count, self.masks - 1), True)
        branches, outputs = block_rows(xp, firsts, mask_tokens(xp, count, self.masks), sizes, wanted)
        logits, *_, states = self.model.run_with_target(rows._replace(aux_rows=branches))
        return logits, states[outputs].reshape(count, -1)


class _Kept(NamedTuple):
    depths: Array
    """[requests]: how many mask states each has from the target's last pass."""
    is_enough: bool
    """Whether all that are drafted for have some."""


class ParallelFlexDrafter(FlexDrafter):
    """Adds its masks to every pass in parallel mode. In auto mode, it does so only when that is the faster way."""

    def __init__(self, runner: FlexRunner, lookup: LookupDrafter | None, settings: DraftSettings) -> None:
        super().__init__(runner, lookup, settings)
        self._max_depth = min(settings.max_depth, runner.block_size - 1)
        self._always = settings.mode == "parallel"
        self._owners: WeakValueDictionary[int, Context] = WeakValueDictionary()  # of the seats whose states are fresh

    def time_passes(self, measure: Measure) -> None:
        self._cost = MaskCost(measure(self.runner.timed_pass(masks_only=True)), self.runner.model.weights.shared_part)

    def open_seats(self, count: int) -> None:
        self._states = self.backend.arrays.full((count, self._max_depth, self.runner.model.config.hidden_size), 0.0)
        self._depths = [0] * count

    def extend_pass(
        self, contexts: Iterable[Context], rows: int, reserve: Callable[[Callable[[int], int]], bool]
    ) -> PassExtension | None:
        seats, masks = {each.seat: each for each in contexts}, 1 + min(self.best_depth, self._max_depth)
        for seat in seats:
            self._owners.pop(seat, None)
        is_wanted = self._always or (self.pays and self._cost.parallel_is_faster(len(seats), rows, masks))
        if not (is_wanted and reserve(lambda own_rows: own_rows * masks)):
            return None
        for seat, context in seats.items():
            self._owners[seat], self._depths[seat] = context, masks - 1
        return MaskBranches(self.runner.model, self._cost, masks)

    def absorb(self, verified: Verified) -> tuple[()]:
        """Keep the states of the branch after each sequence's last accepted row."""
        assert verified.rows.input_embeds is not None
        states = verified.rows.input_embeds[verified.rows.outputs].reshape(
            len(verified.seats), -1, self._states.shape[2]
        )
        self._states[verified.seats, : states.shape[1]] = states
        return ()

    def order(self, batch: Batch, min_path_prob: float, prices: Prices) -> Order | None:
        """The states that it has kept are paid for, so they are used even when a pass would not be worth running."""
        order = super().order(batch, min_path_prob, prices)
        kept = {each: self._depths[each.seat] for each in batch.drafting if self._owners.get(each.seat) is each}
        if not kept:
            return order
        others = [each for each in order.contexts if each not in kept] if order else []
        depth = max(*kept.values(), order.inputs.depth if order and others else 0)
        depths = np.zeros(batch.size, np.int64)
        depths[: len(batch.contexts)] = [kept.get(each, 0) for each in batch.contexts]
        plan = self._plan(batch, self._gains(len(kept) + len(others), min_path_prob)[:depth], prices)
        return Order(plan, [*kept, *others], BlockInputs(depth, _Kept(depths, not others)))

    def fill(self, growth: Growth, inputs: BlockInputs) -> None:
        if not inputs.own:
            return super().fill(growth, inputs)
        xp, blocks = growth.xp, Blocks.at_roots(growth, inputs.depth)
        kept, states = (
            inputs.own.depths[blocks.requests],
            self._states[growth.sequences.seats[blocks.requests], : inputs.depth],
        )
        if not inputs.own.is_enough:  # Its time is not that of a usual pass, so it is not charged.
            missing = blocks._replace(real=blocks.real & (kept == 0))
            states = xp.where(kept[:, None, None] > 0, states, self.runner.mask_states(growth, missing, charges=False))
        blocks = blocks._replace(depths=xp.where(kept > 0, xp.minimum(blocks.depths, kept), blocks.depths))
        return self._grow_trees(growth, blocks, self.runner.from_states(growth, blocks, states))
