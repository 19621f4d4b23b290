"""MineDraft's schedule (arXiv 2603.18016): one batch is drafted while the other is verified.

The batches are not stored. A request that holds a draft is due to be verified, and one that holds none is due to
be drafted, so arrivals, finishes, aborts and preemptions need no bookkeeping and the halves even out by themselves.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from foredraft.engine.request import Request
from foredraft.engine.speculation import Speculation

_MARGIN = 1.1  # by which overlap must promise to win before it starts. It then goes on while it wins at all.


@dataclass(frozen=True)
class OverlapPlan:
    """What one step does with the requests that want drafts. The others rest."""

    verify: Sequence[Request]
    """Those among them that hold no draft get one first, while the target waits."""
    draft_meanwhile: Sequence[Request] = ()


def take_turns(requests: Sequence[Request]) -> OverlapPlan:
    """Half are verified and half drafted, longest waiting first. No request is ever verified undrafted."""
    if all(request.draft for request in requests):  # the other batch has emptied; the next step splits this one
        return OverlapPlan(requests)
    half = (len(requests) + 1) // 2
    queue = sorted(requests, key=lambda request: request.last_step)
    verify = [request for request in queue if request.draft][:half] or queue[:half]
    return OverlapPlan(verify, [request for request in queue if not request.draft and request not in verify][:half])


class Schedule:
    def __init__(self, speculation: Speculation) -> None:
        self._speculation = speculation
        self._overlapping = False

    def arrange(self, requests: Sequence[Request]) -> OverlapPlan:
        self._overlapping = len(requests) > 1 and self._should_overlap(len(requests))
        return take_turns(requests) if self._overlapping else OverlapPlan(requests)

    def _should_overlap(self, count: int) -> bool:
        speculation = self._speculation
        if speculation.overlapped is None or speculation.always_overlap:
            return speculation.always_overlap
        accuracy = speculation.drafter.accuracy
        in_turn = speculation.in_turn.planner.best_rate(count, accuracy, overlapped=False)
        overlapped = speculation.overlapped.planner.best_rate(count / 2, accuracy, overlapped=True)
        return overlapped > in_turn * (1 if self._overlapping else _MARGIN)
