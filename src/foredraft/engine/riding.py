"""FlexDraft's two schedules (arXiv 2605.20022): its masks ride in the target's pass, or make a pass of their own.

Riding saves reading the tuned layers' shared weights again. But the pass cannot know which guess will be the last one
kept, so it carries a branch of masks after each.
"""

from dataclasses import dataclass

from foredraft.engine.costs import CostCurve
from foredraft.ops.backend import Runner


@dataclass(frozen=True)
class Fares:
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
class Riding:
    run: Runner
    """The target's pass with late rows. It gives the logits, and the states of the late rows that ask."""
    fares: Fares
    always: bool
    """Otherwise masks ride only in steps where that is the faster way."""
