"""MineDraft's schedule (arXiv 2603.18016): one batch is drafted while the other is verified.

Only the batch that holds drafts is stored. The other is whoever has waited longest, so arrivals, finishes, aborts and
preemptions need no bookkeeping and the halves even out by themselves.

With t to draft a batch and V to verify it, overlap gains at most (t + V) / max(t, V) over doing the two in turn. It
reaches less of that where t is close to V, since a step waits for the later model and both compete for memory. The
alternative is to run both halves as one batch on all the hardware, which is often faster, so overlap is priced first.
"""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from foredraft.engine.budget import Mode
from foredraft.engine.costs import Load
from foredraft.engine.request import Request, mean_length
from foredraft.engine.speculation import Speculation

_MARGIN = 1.05  # Overlap starts once it is predicted to be this much faster, and goes on while it is faster at all.
_FORECAST_STEPS = 8  # While the number of requests stays the same, the choice is made again after so many steps.


class Turn(NamedTuple):
    """What one step does with the decoding requests. Those in neither list wait for a step."""

    verify: Sequence[Request]
    """The requests in the target's pass. If none holds a draft, they are drafted first, while the target waits."""
    draft_meanwhile: Sequence[Request] = ()
    """The requests that are drafted while the target runs."""


def take_turns(requests: Sequence[Request], drafted: Collection[Request]) -> Turn:
    """Verify half of the requests and draft the other half. Those that have waited longest go first."""
    half, queue = (len(requests) + 1) // 2, sorted(requests, key=lambda request: request.last_step)
    verify = [request for request in queue if request in drafted] or queue[:half]
    taken = set(verify)
    return Turn(verify, [request for request in queue if request not in taken][:half])


class Overlap:
    """Decides at each step whether to overlap. `accuracy` gives the drafter's recent acceptance rate."""

    def __init__(self, speculation: Speculation, accuracy: Callable[[], float]) -> None:
        self._accuracy = accuracy
        self._speculation = speculation
        self._overlapping = False
        self._count = self._steps = 0

    def arrange(self, decoding: Sequence[Request], held: Sequence[Request], mode: Mode) -> Turn:
        """`held` were drafted during the last pass. Requests that want no drafts are in every pass."""
        requests, drafted = [request for request in decoding if request.params.speculate], set(held)
        self._steps += 1
        if len(requests) != self._count or self._steps % _FORECAST_STEPS == 0:
            self._count = len(requests)
            self._overlapping = self._count > 1 and self._should_overlap(Load(self._count, mean_length(requests)))
        overlaps = self._overlapping and mode is not Mode.PLAIN
        if not overlaps and drafted.isdisjoint(requests):
            return Turn(decoding)
        verify, meanwhile = take_turns(requests, drafted)
        others = [request for request in decoding if not request.params.speculate]
        return Turn([*verify, *others], meanwhile if overlaps else ())

    def _should_overlap(self, load: Load) -> bool:
        speculation = self._speculation
        if speculation.overlapped is None or speculation.always_overlap:
            return speculation.always_overlap
        accuracy, half = self._accuracy(), load._replace(sequences=load.sequences / 2)
        speculation.overlapped.planner.age(half)
        in_turn = speculation.in_turn.planner.best_rate(load, accuracy, overlapped=False)
        overlapped = speculation.overlapped.planner.best_rate(half, accuracy, overlapped=True)
        return overlapped > in_turn * (1 if self._overlapping else _MARGIN)
