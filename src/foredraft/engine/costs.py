"""Cost curves: how long a model's pass takes, as a function of its rows and of their contexts' length."""

import math
import statistics
import time
from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from foredraft.cache.table import pages_for
from foredraft.drafters.loading.timing import MOST_TIMED_ROWS, TimedPass
from foredraft.ops.arrays import Array
from foredraft.ops.protocol import Backend
from foredraft.ops.row_arrays import RowArrays, to_arrays
from foredraft.ops.rows import PAGE_SIZE, Rows

_ROW_COUNTS = (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 16, 24)
_ACCELERATED_ROW_COUNTS = (1, 8, 16, 32, 64, 128, MOST_TIMED_ROWS)
_ROUNDS = 5
_SECONDS = 2.0  # Once there have been two rounds, no further round starts after this long.
# Attention is timed for one row and for the first number of rows, after the second number of tokens.
_PROBE, _ACCELERATED_PROBE = (16, 4096), (64, 16384)
_PROBE_BYTES = 512 << 20  # The context is shorter if its keys and values would take more than this.

_LARGEST_ERROR, _LARGEST_STEP, _LEARNING_RATE, _FADE = 2.0, 0.06, 0.2, 0.15

# Timings are refuted when this many real passes in a row take less than this fraction of the time that they predict.
_REFUTING_PASSES, _REFUTING_RATIO = 8, 0.8


class AttentionCost(NamedTuple):
    """The seconds that each token of context adds to a pass."""

    per_sequence: float = 0.0
    """For reading a sequence's keys and values, which its rows share."""
    per_row: float = 0.0


class Load(NamedTuple):
    """The sequences in a pass, and the mean number of tokens in their contexts."""

    sequences: float = 0
    context: float = 0

    @property
    @lru_cache(maxsize=16)  # noqa: B019  A step asks dozens of times, and the cache holds only numbers.
    def kind(self) -> tuple[int, int]:
        """Loads of one kind share what is learnt. They differ by under 2 times in sequences, and 4 times in context."""
        return (math.ceil(self.sequences) - 1).bit_length(), ((int(self.context) >> 10).bit_length() + 1) // 2


NO_LOAD, NO_ATTENTION = Load(), AttentionCost()


class _Fit:
    """What the real passes under one kind of load have shown."""

    def __init__(self, timings: Sequence[float]) -> None:
        self.shape = list(timings)
        self.restart(1.0)

    def restart(self, level: float) -> None:
        self.level, self.levels, self.is_fresh = level, deque([level] * 3, maxlen=15), False


class CostCurve:
    """Predicts seconds = level * (shape(rows) + context * (per_sequence * sequences + per_row * rows)).

    The shape starts as the timings, and is linear between the timed row counts. Real passes correct both factors. The
    level is the median ratio of recent passes to their predictions, so one slow pass cannot move it, and it is also
    multiplied by the level of the `parent`. What the level does not explain slowly moves the shape near that size.

    Each kind of load has corrections of its own, so that none can spoil the prices for another. `NO_LOAD` stands for
    the load of the latest real pass.

    `on_refuted` is called, once, if real passes are so much faster than the timings that the machine must have been
    busy when those were taken. A context counts for no more than `window` tokens.
    """

    def __init__(
        self,
        seconds: Mapping[int, float],
        parent: "CostCurve | None" = None,
        on_refuted: Callable[[], None] | None = None,
        attention: AttentionCost = NO_ATTENTION,
        window: float = math.inf,
    ) -> None:
        self._parent = parent
        self._on_refuted = on_refuted
        self._attention = attention
        self._window = window
        self._largest_timed = largest = max(seconds)
        # A larger pass is bound by arithmetic, so its time should be proportional to its rows.
        seconds = {**seconds, **{factor * largest: factor * seconds[largest] for factor in (2, 4)}}
        self._rows = sorted(seconds)
        self._timings = timings = [seconds[rows] for rows in self._rows]
        self._fits: dict[tuple[int, int], _Fit] = defaultdict(lambda: _Fit(timings))
        self._latest = _Fit(timings)
        self._fast_passes = 0

    def __call__(self, rows: float, load: Load = NO_LOAD) -> float:
        return self._level(load) * self._predict(self._fit(load).shape, rows, load)

    def many(self, rows: NDArray[np.integer | np.floating], load: Load = NO_LOAD) -> NDArray[np.float64]:
        """The same for each of these numbers of rows."""
        (per_sequence, per_row), rows = self._attention, rows.astype(np.float64)
        attending = min(load.context, self._window) * (per_sequence * np.minimum(load.sequences, rows) + per_row * rows)
        products = np.interp(rows, self._rows, self._fit(load).shape) * np.maximum(1, rows / self._rows[-1])
        return np.asarray(self._level(load) * (products + attending))

    def timing(self, rows: float, load: Load) -> float:
        """The prediction without any corrections."""
        return self._predict(self._timings, rows, load)

    def observe(self, rows: int, seconds: float, load: Load = NO_LOAD) -> None:
        """Correct the curve with the duration of a real pass, unless that is 0 or NaN."""
        if not seconds > 0:
            return
        fit = self._latest = self._fit(load)
        fit.levels.append(fit.level * seconds / self(rows, load))
        fit.level, fit.is_fresh = statistics.median(fit.levels), True
        self._reshape(fit.shape, rows, fit.levels[-1] / fit.level)
        if self._on_refuted and rows <= self._largest_timed:
            is_fast = seconds < _REFUTING_RATIO * self.timing(rows, load)
            self._fast_passes = self._fast_passes + 1 if is_fast else 0
            if self._fast_passes == _REFUTING_PASSES:
                self._on_refuted()
                self._on_refuted = None

    def fade(self, load: Load, like: "CostCurve | None" = None) -> None:
        """Move the shape back towards the timings, and a level that no pass has confirmed towards `like`'s, or 1.

        A pass that seems too costly would otherwise never run again to correct them.
        """
        fit = self._fit(load)
        fit.shape = [own + _FADE * (timing - own) for own, timing in zip(fit.shape, self._timings, strict=True)]
        if not fit.is_fresh:
            fit.restart(math.sqrt(fit.level * (like._fit(load).level if like else 1)))
        fit.is_fresh = False

    def on_share(self, share: float) -> "CostCurve":
        """An optimistic curve for this fraction of the cores, on which only arithmetic slows and not memory."""
        row_seconds = self._timings[-1] / self._rows[-1] / share
        timed = zip(self._rows, self._timings, strict=True)
        seconds = {rows: max(timing, rows * row_seconds) for rows, timing in timed if rows <= self._largest_timed}
        attention = self._attention._replace(per_row=self._attention.per_row / share)
        return CostCurve(seconds, self, attention=attention, window=self._window)

    def slowed(self, factor: float) -> "CostCurve":
        """A curve that starts at so many times this one, and has corrections of its own."""
        seconds = {rows: factor * self.timing(rows, NO_LOAD) for rows in self._rows if rows <= self._largest_timed}
        attention = AttentionCost(*(factor * each for each in self._attention))
        return CostCurve(seconds, self, attention=attention, window=self._window)

    def _fit(self, load: Load) -> _Fit:
        return self._fits[load.kind] if load.sequences else self._latest

    def _level(self, load: Load) -> float:
        return self._fit(load).level * (self._parent._level(load) if self._parent else 1.0)

    def _predict(self, seconds: Sequence[float], rows: float, load: Load) -> float:
        per_sequence, per_row = self._attention
        attending = min(load.context, self._window) * (per_sequence * min(load.sequences, rows) + per_row * rows)
        if rows >= self._rows[-1]:
            return seconds[-1] * rows / self._rows[-1] + attending
        above, weight = self._locate(rows)
        return seconds[above - 1] + weight * (seconds[above] - seconds[above - 1]) + attending

    def _locate(self, rows: float) -> tuple[int, float]:
        """The index of the next row count up, and how far `rows` lies towards it from the one below."""
        above = max(1, bisect_left(self._rows, rows))
        low, high = self._rows[above - 1], self._rows[above]
        return above, (rows - low) / (high - low)

    def _reshape(self, shape: list[float], rows: int, ratio: float) -> None:
        """Move the shape a small step towards a pass that took `ratio` times its prediction, and keep it rising."""
        if not 1 / _LARGEST_ERROR < ratio < _LARGEST_ERROR:  # The machine was busy, or has just changed its speed.
            return
        step = min(max(ratio - 1, -_LARGEST_STEP), _LARGEST_STEP) * _LEARNING_RATE
        above, weight = self._locate(min(rows, self._rows[-1]))
        for index, share in ((above - 1, 1 - weight), (above, weight)):
            timing = self._timings[index]
            moved = min(max(shape[index] * (1 + share * step), timing / _LARGEST_ERROR), timing * _LARGEST_ERROR)
            shape[:] = [
                *(min(each, moved) for each in shape[:index]),
                moved,
                *(max(each, moved) for each in shape[index + 1 :]),
            ]


def row_counts(backend: Backend) -> Sequence[int]:
    """The sizes of pass that are timed on this back end."""
    return _ACCELERATED_ROW_COUNTS if backend.accelerated else _ROW_COUNTS


def time_pass(timed: TimedPass) -> dict[int, float]:
    """The seconds that a pass takes at each of `row_counts`, with no context."""
    counts = sorted(row_counts(timed.backend), reverse=True)
    falling = accumulate(_time(timed, [(count, 0) for count in counts]), min)  # Fewer rows never truly cost more.
    return {count: seconds * timed.scale for count, seconds in zip(counts, falling, strict=True)}


def time_attention(timed: TimedPass) -> AttentionCost:
    """What the context adds to a pass, from passes of one row and of many, with a long context and with none."""
    rows, context = _ACCELERATED_PROBE if timed.backend.accelerated else _PROBE
    context = min(context, max(1, _PROBE_BYTES // max(1, timed.page_bytes)) * PAGE_SIZE)
    seconds = _time(timed, [(count, length) for count in (1, rows) for length in (0, context)])
    scale = timed.attention_scale / context
    one, many = (max(0.0, long - short) * scale for short, long in (seconds[:2], seconds[2:]))
    per_row = min(many / rows, max(0.0, many - one) / (rows - 1))
    return AttentionCost(many - rows * per_row, per_row)


class _Timer:
    """Launches a pass as a step does, and leaves its results on the device. Its graphs last as long as it does."""

    def __init__(self, timed: TimedPass, pages: int) -> None:
        self._timed = timed
        self._pages = list(range(pages))
        self._run = timed.prepare(pages)

    def seconds(self, count: int, context: int) -> float:
        """NaN if the pass compiled a kernel or captured a graph."""
        rows = Rows(outputs=list(range(count)))
        tokens = [index * self._timed.vocab_size // count for index in range(count)]  # Cost may depend on the tokens.
        rows.add_sequence(self._pages, tokens, context)
        [done] = self._timed.backend.launch(self._work, to_arrays(rows))
        done.read()
        return done.seconds

    def _work(self, rows: RowArrays) -> tuple[Array]:
        self._run(rows)
        return (rows.tokens[:1],)


def _time(timed: TimedPass, cases: Sequence[tuple[int, int]]) -> list[float]:
    """The seconds of a pass for each pair of a row count and a context length.

    The cases are timed in interleaved rounds. Noise only ever adds time, so each keeps its best round.
    """
    timer = _Timer(timed, pages_for(max(map(sum, cases))))
    rounds: list[list[float]] = []
    deadline = time.perf_counter() + _SECONDS
    while len(rounds) < 2 or (len(rounds) < _ROUNDS and time.perf_counter() < deadline):
        seconds = [timer.seconds(*case) for case in cases]
        if any(map(math.isnan, seconds)):  # A round with one-off costs does not count, nor does its time.
            deadline = time.perf_counter() + _SECONDS
        else:
            rounds.append(seconds)
    return list(map(min, zip(*rounds, strict=True)))
