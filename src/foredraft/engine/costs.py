"""Cost curves: how long a model's pass takes, as a function of its number of rows."""

import statistics
import time
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate

from foredraft.cache.pages import pages_for
from foredraft.drafters.timing import TimedPass
from foredraft.ops.protocol import Backend
from foredraft.ops.rows import Rows

_ROW_COUNTS = (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 16, 24)
_ACCELERATED_ROW_COUNTS = (1, 8, 16, 32, 64, 128, 256)
_ROUNDS = 5
_SECONDS = 2.0  # Once there have been two rounds, no further round starts after this long.

# Timings are refuted when this many real passes in a row take less than this fraction of the time that they predict.
_REFUTING_PASSES, _REFUTING_RATIO = 8, 0.8


class CostCurve:
    """Predicts seconds(rows) = level * timings(rows), interpolating linearly between the timed row counts.

    The level is the median ratio of recent real passes to their timings, so one slow pass cannot move it. It is also
    multiplied by the level of the `parent`, if there is one. `on_refuted` is called, once, if real passes are so much
    faster than the timings that the machine must have been busy when those were taken.
    """

    def __init__(
        self,
        seconds: Mapping[int, float],
        parent: "CostCurve | None" = None,
        on_refuted: Callable[[], None] | None = None,
    ) -> None:
        self._parent = parent
        self._on_refuted = on_refuted
        self._rows = sorted(seconds)
        self._seconds = [seconds[rows] for rows in self._rows]
        self._levels = deque([1.0] * 3, maxlen=15)
        self._level = 1.0
        self._fast_passes = 0

    def __call__(self, rows: float) -> float:
        return self._level * self._inherited_level() * self._timing(rows)

    def observe(self, rows: int, seconds: float) -> None:
        """Correct the curve with the duration of a real pass."""
        ratio = seconds / self._timing(rows)
        self._levels.append(ratio / self._inherited_level())
        self._level = statistics.median(self._levels)
        if self._on_refuted and rows <= self._rows[-1]:
            self._fast_passes = self._fast_passes + 1 if ratio < _REFUTING_RATIO else 0
            if self._fast_passes == _REFUTING_PASSES:
                self._on_refuted()
                self._on_refuted = None

    def on_share(self, share: float) -> "CostCurve":
        """An optimistic curve for this fraction of the cores, on which only arithmetic slows and not memory."""
        row_seconds = self._seconds[-1] / self._rows[-1] / share
        return CostCurve({rows: max(self._timing(rows), rows * row_seconds) for rows in self._rows}, self)

    def _inherited_level(self) -> float:
        return self._parent._level if self._parent else 1.0

    def _timing(self, rows: float) -> float:
        if rows >= self._rows[-1]:  # So large a pass is bound by arithmetic, and its time is proportional to its rows.
            return self._seconds[-1] * rows / self._rows[-1]
        above = max(1, bisect_left(self._rows, rows))
        (low, high), (fast, slow) = self._rows[above - 1 : above + 1], self._seconds[above - 1 : above + 1]
        return fast + (slow - fast) * (rows - low) / (high - low)


def row_counts(backend: Backend) -> Sequence[int]:
    """The sizes of pass that are timed on this back end."""
    return _ACCELERATED_ROW_COUNTS if backend.accelerated else _ROW_COUNTS


def time_pass(timed: TimedPass) -> dict[int, float]:
    """The seconds that a pass takes at each of `row_counts`.

    The sizes are timed in interleaved rounds. Noise only ever adds time, so each size keeps its best round.
    """
    counts = sorted(row_counts(timed.backend), reverse=True)
    run = timed.prepare(pages_for(counts[0]))

    def seconds(count: int) -> float:
        rows = Rows(outputs=list(range(count)))
        tokens = [index * timed.vocab_size // count for index in range(count)]  # Cost may depend on the tokens.
        rows.add_sequence(list(range(pages_for(count))), tokens)
        started = time.perf_counter()
        run(rows)
        return (time.perf_counter() - started) * timed.scale

    deadline = time.perf_counter() + _SECONDS
    rounds: list[list[float]] = []
    while len(rounds) < 2 or (len(rounds) < _ROUNDS and time.perf_counter() < deadline):
        rounds.append([seconds(count) for count in counts])
    falling = accumulate(map(min, zip(*rounds, strict=True)), min)  # Fewer rows never truly cost more.
    return dict(zip(counts, falling, strict=True))
