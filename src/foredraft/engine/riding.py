"""FlexDraft's two schedules (arXiv 2605.20022): its masks ride in the target's pass, or make a pass of their own.

Riding saves reading the tuned layers' shared weights again. But the pass cannot know which guess will be the last one
kept, so it carries a branch of masks after each.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from foredraft.cache.pages import PagePool
from foredraft.drafters.draft import Node
from foredraft.drafters.flexdraft.drafter import FlexDrafter
from foredraft.engine.budget import StepBudget
from foredraft.engine.costs import CostCurve
from foredraft.engine.request import Request
from foredraft.ops.protocol import Runner


@dataclass(frozen=True)
class MaskCost:
    alone: CostCurve
    """Of the tuned layers, by the rows that go through them."""
    shared: float
    """The part of that which is due to the weights that masks share with other rows."""

    def extra_seconds(self, rows: int, masks: int) -> float:
        """What a pass of so many rows takes longer for a branch of `masks` after each."""
        riding = rows * masks
        return self.shared * (self.alone(rows + riding) - self.alone(rows)) + (1 - self.shared) * self.alone(riding)

    def riding_is_faster(self, requests: int, rows: int, masks: int) -> bool:
        return self.extra_seconds(rows, masks) < self.alone(requests * masks)


@dataclass(frozen=True, kw_only=True)
class ParallelDrafting:
    drafter: FlexDrafter
    run: Runner
    """The target's pass with late rows. It gives the logits, and the states of the late rows that ask."""
    fares: MaskCost
    max_depth: int
    always: bool
    """Otherwise masks ride only while drafting pays, in steps where that is the faster way."""

    @property
    def masks(self) -> int:
        """In each branch."""
        return 1 + min(self.drafter.best_depth, self.max_depth)

    def choose(
        self, draft_nodes: Mapping[Request, Sequence[Node]], prompts: Mapping[Request, int], budget: StepBudget
    ) -> list[Request]:
        """The requests whose masks are to ride in this step. The budget is told what that costs."""
        riders, masks = list(draft_nodes), self.masks
        rows = len(riders) + sum(map(len, draft_nodes.values()))
        if self.always:
            riders += [request for request, count in prompts.items() if count == request.unread]
        elif not (riders and self.drafter.pays and self.fares.riding_is_faster(len(riders), rows, masks)):
            return []
        budget.surcharge(lambda rows: self.fares.extra_seconds(rows, masks))
        return riders

    def seat(
        self, riders: Sequence[Request], draft_nodes: Mapping[Request, Sequence[Node]], pool: PagePool
    ) -> dict[Request, int]:
        """The masks in a branch, for each rider that gets slots for them. The others get a pass of their own."""
        masks, seated = self.masks, {}
        for request in riders:
            nodes = len(draft_nodes.get(request, ()))
            if pool.grow(request.table, len(request.tokens) + nodes + (1 + nodes) * masks):
                seated[request] = masks
        return seated
