"""MineDraft's schedule (arXiv 2603.18016): one batch is drafted while the other is verified.

The batches are not stored. A request that holds a draft is due to be verified, and one that holds none is due to
be drafted, so arrivals, finishes, aborts and preemptions need no bookkeeping and the halves even out by themselves.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from foredraft.engine.request import Request
from foredraft.engine.speculation import Speculation

_MARGIN = 1.1  # Overlap starts once it is predicted to be this much faster, and goes on while it is faster at all.
_FORECAST_STEPS = 8  # While the number of requests stays the same, the choice is made again after so many steps.


@dataclass(frozen=True)
class OverlapPlan:
    """What one step does with the decoding requests that want drafts. Those in neither list wait for a step."""

    verify: Sequence[Request]
    """The requests in the target's pass. Any that holds no draft is drafted first, while the target waits."""
    draft_meanwhile: Sequence[Request] = ()
    """The requests that are drafted while the target runs."""


def take_turns(requests: Sequence[Request]) -> OverlapPlan:
    """Verify half of the requests and draft the other half. Those that have waited longest go first."""
    if all(request.draft for request in requests):  # The other batch has emptied, and the next step splits this one.
        return OverlapPlan(requests)
    half = (len(requests) + 1) // 2
    queue = sorted(requests, key=lambda request: request.last_step)
    verify = [request for request in queue if request.draft][:half] or queue[:half]
    return OverlapPlan(verify, [request for request in queue if not request.draft and request not in verify][:half])


class Overlap:
    """Decides at each step whether to overlap. `accuracy` gives the drafter's recent acceptance rate."""

    def __init__(self, speculation: Speculation, accuracy: Callable[[], float]) -> None:
        self._accuracy = accuracy
        self._speculation = speculation
        self._overlapping = False
        self._count = self._steps = 0

    def arrange(self, requests: Sequence[Request]) -> OverlapPlan:
        self._steps += 1
        if len(requests) != self._count or self._steps % _FORECAST_STEPS == 0:
            self._count = len(requests)
            self._overlapping = self._count > 1 and self._should_overlap(self._count)
        return take_turns(requests) if self._overlapping else OverlapPlan(requests)

    def _should_overlap(self, count: int) -> bool:
        speculation = self._speculation
        if speculation.overlapped is None or speculation.always_overlap:
            return speculation.always_overlap
        accuracy = self._accuracy()
        in_turn = speculation.in_turn.planner.best_rate(count, accuracy, overlapped=False)
        overlapped = speculation.overlapped.planner.best_rate(count / 2, accuracy, overlapped=True)
        return overlapped > in_turn * (1 if self._overlapping else _MARGIN)
