"""Decides, from the real time that whole steps take, whether a step drafts and whether the host waits to help.

The row budget sees only the passes. A step also takes the host's time for drafts, lookup and sampling, and a GPU idles
while the host waits for the tokens that lookup needs. So drafting, and waiting for lookup, each keep an account of what
they have gained over doing without. Each kind of load has its own accounts, whose unit is the time of a plain step.
"""

import math
import time
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from foredraft.drafters.acceptance import Average
from foredraft.engine.budget import Mode
from foredraft.engine.costs import Load
from foredraft.engine.planner import MeasuredPlanner

_TRIAL_SHARE = 0.006  # This fraction of the time may be lost to trying a choice that does not pay.
_MOST_OWED = 4.0
_FIRST_WAIT_DEBT = 0.5  # A new kind of load runs ahead for some steps, before it first waits for lookup.
_NO_DRIFT = 1.2  # Up to this factor, passes may differ from their prediction because they have drafts.
_OUTLIER = 1.5
_GAIN_WINDOW, _LUCK_WINDOW = 24, 12
# While drafting pays, plain steps are timed so often that they cost this fraction of the time, within these limits.
_TIMING_SHARE, _LEAST_INTERVAL, _MOST_INTERVAL = 0.002, 8, 512
_RESTING_INTERVAL = 8  # After so many plain steps in a row, only one in so many is measured, which spares the host.


class Report(NamedTuple):
    """What a step did. One with a prefill or particles has no report, as it is not typical."""

    tokens: int
    expected_tokens: float
    looked_up: int
    """How many of the tokens it would not have had without lookup."""
    device_seconds: float
    slowness: float
    """How many times as long as predicted the target's pass took."""
    has_drafts: bool
    has_probed: bool


class Modes:
    """Gives each step its mode. This base class measures nothing, and always drafts as well as it can."""

    def __init__(self, fullest: Mode) -> None:
        self._fullest = fullest

    def choose(self, load: Load, *, has_tokens: bool = True, has_prompts: bool = False) -> Mode:
        """The mode for a step. Without `has_tokens`, the step before has not been read. Asking changes nothing."""
        return self._fullest

    def resume(self) -> None:
        """Start the clock. It runs only during the engine's steps, which may be far apart."""

    def pause(self) -> None:
        pass

    def launched(self, mode: Mode) -> None:
        pass

    def measures(self, mode: Mode) -> bool:
        """Whether the times of the step that is being committed should be reported."""
        return True

    def committed(self, load: Load, mode: Mode, report: Report | None, first_runs: int) -> None:
        """Count the time since the last commit as this step's. `first_runs` is the back end's."""


class _Terms(NamedTuple):
    credit: float
    most_saved: float
    first_owed: float
    """The most debt after a choice that has paid is closed."""
    backoff: float
    """Each trial that fails multiplies that limit by this."""


_USUAL_TERMS = _Terms(credit=0.0, most_saved=2.0, first_owed=1.0, backoff=4)
# A text has hard stretches and easy ones, which even out only in a batch. A lone request must outlast the hard ones.
_LONE_TERMS = _Terms(credit=3.0, most_saved=24.0, first_owed=0.15, backoff=2)


class _Account:
    """A choice stays open while its recent steps gain, or its balance covers their losses.

    Every step adds `_TRIAL_SHARE` to the balance. A choice that loses therefore costs no more than that share, and
    reopens for a trial as soon as its debt has been paid.
    """

    def __init__(self, *, trial_steps: int, debt: float = 0.0, terms: _Terms = _USUAL_TERMS) -> None:
        self._trial_steps = trial_steps
        self._terms, self._most_owed = terms, terms.first_owed
        self._open()
        self._balance, self.is_open = terms.credit - debt, not debt

    def earn_allowance(self) -> None:
        self._balance = min(self._balance + _TRIAL_SHARE, self._terms.most_saved)
        if self._balance >= 0 and not self.is_open:
            self._open()

    def pay(self, profit: float) -> None:
        """Add a step that says nothing about the others, such as a probe."""
        self._balance = max(self._balance + profit, -_MOST_OWED)
        self._earned += profit

    def settle(self, profit: float, steady_profit: float) -> None:
        """Add a step. `steady_profit` is its profit with luck spread over several steps."""
        self.pay(profit)
        self._steps += 1
        if self._steps > 1:  # The first step may have had to catch up.
            self.gain.add(min(max(steady_profit, -1.0), 1.0))
        if self._steps >= self._trial_steps and self.gain.value <= 0 and self._balance < 0:
            after_failure = min(self._terms.backoff * self._most_owed, _MOST_OWED)
            self._most_owed = after_failure if self._earned < 0 else self._terms.first_owed
            self.is_open, self._balance = False, max(self._balance, -self._most_owed)

    def _open(self) -> None:
        self.is_open, self._steps, self._earned = True, 0, 0.0
        self.gain = Average(0.0, weight=0, window=_GAIN_WINDOW)


@dataclass
class _Books:
    """All that is known about one kind of load."""

    drafting: _Account
    waiting: _Account = field(default_factory=lambda: _Account(trial_steps=1, debt=_FIRST_WAIT_DEBT))
    plain: Average | None = None
    """The time of a plain step, relative to that of its pass in the timings at start-up."""
    level: float = 1.0
    """What the target's pass took, relative to those timings, when that was measured."""
    steps_since_plain: int = 0
    luck: float = 0.0
    """The tokens for each sequence that came beyond those expected, and that `steady_profit` has not yet counted."""

    def plain_time(self, level: float) -> float:
        """`plain`, at the speed that the passes now show the machine to have. At first it is that of the pass alone."""
        drift = level / self.level
        return self.plain.value * drift / min(max(drift, 1 / _NO_DRIFT), _NO_DRIFT) if self.plain else level

    def time_plain(self, value: float, level: float) -> None:
        """Add a plain step. Earlier ones are forgotten if the machine's speed has changed much since."""
        if not (self.plain and 1 / _OUTLIER < level / self.level < _OUTLIER):
            self.plain = Average(value, weight=0, window=6)
        self.level = level
        self.plain.add(min(value, _OUTLIER * self.plain.value))

    def must_time_plain(self) -> bool:
        interval = min(max(self.drafting.gain.value / _TIMING_SHARE, _LEAST_INTERVAL), _MOST_INTERVAL)
        return self.steps_since_plain >= interval


class MeasuredModes(Modes):
    def __init__(self, fullest: Mode, planner: MeasuredPlanner, *, ahead: Mode | None) -> None:
        """`ahead` is the fullest mode in which the host can run ahead, or None if it never does."""
        super().__init__(fullest)
        self._planner = planner
        self._ahead = ahead
        self._books: dict[tuple[int, int], _Books] = {}
        self._lap_started = self._paused = time.perf_counter()
        self._launched: list[Mode] = []  # since the last commit
        self._plain_steps = 0  # in a row
        self._first_runs = deque([0, 0], maxlen=2)  # A capture also upsets the time of the step after it.

    def choose(self, load: Load, *, has_tokens: bool = True, has_prompts: bool = False) -> Mode:
        books = self._books_for(load)
        if not books.drafting.is_open or self._planner.has_dear_rows(load):
            return Mode.PLAIN
        if books.must_time_plain() and not has_prompts:
            return Mode.PLAIN
        return self._fullest if self._ahead is None or (has_tokens and books.waiting.is_open) else self._ahead

    def resume(self) -> None:
        self._lap_started += time.perf_counter() - self._paused

    def pause(self) -> None:
        self._paused = time.perf_counter()

    def launched(self, mode: Mode) -> None:
        self._launched.append(mode)

    def measures(self, mode: Mode) -> bool:
        is_due = self._plain_steps < _RESTING_INTERVAL or self._plain_steps % _RESTING_INTERVAL == 0
        return is_due or mode is not Mode.PLAIN

    def committed(self, load: Load, mode: Mode, report: Report | None, first_runs: int) -> None:
        now, launched, is_warm = time.perf_counter(), self._launched, first_runs == self._first_runs[0]
        seconds, self._lap_started, self._launched = now - self._lap_started, now, []
        self._first_runs.append(first_runs)
        self._plain_steps = self._plain_steps + 1 if mode is Mode.PLAIN else 0
        if not (is_warm and seconds > 0):
            return
        books = self._books_for(load)
        if report and not math.isnan(report.device_seconds):
            timing = self._planner.target.timing(load.sequences, load)
            level = self._planner.target(load.sequences, load) / timing
            if mode is not Mode.PLAIN or report.has_drafts:
                plain = books.plain_time(level * report.slowness) * timing
                self._settle(books, load, mode, report, seconds / plain, report.device_seconds / plain)
            elif launched == [Mode.PLAIN]:  # Otherwise the time includes the host's work for more steps, or for none.
                books.time_plain(seconds / timing, level)
        books.steps_since_plain = 0 if mode is Mode.PLAIN else books.steps_since_plain + 1
        books.drafting.earn_allowance()
        books.waiting.earn_allowance()
        self._planner.age(load)

    def _books_for(self, load: Load) -> _Books:
        if (kind := load.kind) not in self._books:
            self._books[kind] = _Books(_Account(trial_steps=3, terms=_USUAL_TERMS if kind[0] else _LONE_TERMS))
        return self._books[kind]

    def _settle(self, books: _Books, load: Load, mode: Mode, report: Report, cost: float, device_cost: float) -> None:
        """The costs are those of the whole step and of its launches."""
        tokens, expected = report.tokens / load.sequences, report.expected_tokens / load.sequences
        if report.has_probed:
            books.drafting.pay(tokens - cost)
            return
        books.luck += tokens - expected
        instalment = books.luck / _LUCK_WINDOW
        books.luck -= instalment
        books.drafting.settle(tokens - cost, expected + instalment - cost)
        if mode is Mode.LOOKUP and self._ahead is Mode.MODEL:
            profit = report.looked_up / load.sequences / self._planner.speedup(load) - (cost - device_cost)
            books.waiting.settle(profit, profit)
