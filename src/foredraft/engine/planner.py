"""Prices the row budget from measured costs.

With the batch's draft tokens sorted by their probability of acceptance, p[1] >= p[2] >= ..., a step verifies the first

    k = argmax over k of  p[1] + ... + p[k] - rate * (T(rows + k) - T(rows))

where T is the target's cost curve, `rows` is the size of the pass without drafts, and `rate` is the tokens a second
that the engine has recently generated at this load. T also grows with the length of the sequences' contexts.
"""

import operator
from collections import Counter, defaultdict
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from foredraft.drafters.acceptance import Average
from foredraft.drafters.grow.payoff import Numbers, steady_choice
from foredraft.engine.budget import Mode, Planner, StepBudget
from foredraft.engine.costs import CostCurve, Load
from foredraft.engine.scheduler import FIXED_DRAFT_ROWS

# This fraction of the time may go to trying a drafter that does not pay. It is higher for some steps after drafts have
# last been good, as the text may only have a hard stretch.
_PROBE_SHARE, _HOPEFUL_PROBE_SHARE, _HOPEFUL_STEPS = 0.005, 0.015, 128
_MIN_PATH_PROB = 0.02  # A less likely draft token is not worth its bookkeeping, even if its row is free.
_HIDDEN_PRICE = 0.25  # Overlapped drafting costs this fraction of its time, as it takes bandwidth from the target.
_RESTING_PRICE = 0.8  # When a row costs this many tokens, what drafting could gain does not cover its bookkeeping.
_FORECAST_DEPTH = 8
_FADE_STEPS = 64  # The cost curves' corrections for a kind of load fade once in so many of its steps.


class MeasuredPlanner(Planner):
    """Prices rows and drafter passes from the two models' cost curves and the engine's recent throughput."""

    def __init__(
        self, target: CostCurve, drafter: CostCurve | None, padded: Callable[[int], int] | None = None
    ) -> None:
        """`padded` is `Backend.padded`, if the target's back end pads its passes."""
        self.target = target
        self.drafter = drafter
        self.padded = padded
        self.probe_seconds = 0.0
        self._hopeful_steps = 0
        self.last_sizes: dict[int, int] = {}
        """For each padded size of a pass without drafts, the size that it last had with them."""
        self._steps = Counter[tuple[int, int]]()
        # For each kind of load: recent steps' expected tokens and time, relative to a plain step's.
        self._recent: dict[tuple[int, int], tuple[Average, Average]] = defaultdict(
            lambda: (Average(1, weight=1, window=32), Average(1, weight=1, window=32))
        )

    def begin(self, load: Load, rows: int, mode: Mode = Mode.LOOKUP, *, hidden_seconds: float = 0.0) -> StepBudget:
        return _MeasuredBudget(self, load, rows, mode, hidden_seconds)

    def best_rate(self, load: Load, accuracy: float, *, overlapped: bool) -> float:
        def seconds(depth: int) -> float:
            drafting = depth * self.drafter(load.sequences, load) if self.drafter else 0.0
            verifying = self.target(load.sequences * (1 + depth), load)
            return max(drafting, verifying) if overlapped else drafting + verifying

        return load.sequences * best_chain_rate(accuracy, seconds)

    def age(self, load: Load) -> None:
        self._steps[load.kind] += 1
        if self._steps[load.kind] % _FADE_STEPS == 0:
            if self.drafter:
                self.drafter.fade(load, self.target)
            self.target.fade(load)

    def speedup(self, load: Load) -> float:
        """How many times as fast as plain decoding the passes have lately made tokens at this load, and at least 1."""
        tokens, time = self._recent[load.kind]
        return max(1, tokens.value / time.value)

    def has_dear_rows(self, load: Load) -> bool:
        """Whether one more row costs so many tokens that no drafter could pay."""
        plain, one_more = (self.target(load.sequences + more, load) for more in (0, 1))
        return self.speedup(load) * load.sequences * (one_more / plain - 1) > _RESTING_PRICE

    def record(self, load: Load, plain_seconds: float, expected_accepted: float, seconds: float) -> None:
        """Add a step to the recent throughput, and a share of its time to the allowance for probes."""
        tokens, time = self._recent[load.kind]
        tokens.add(1 + expected_accepted / load.sequences)
        time.add(seconds / plain_seconds)
        self._hopeful_steps = _HOPEFUL_STEPS if expected_accepted > load.sequences / 2 else self._hopeful_steps - 1
        self.probe_seconds += seconds * (_HOPEFUL_PROBE_SHARE if self._hopeful_steps > 0 else _PROBE_SHARE)


class _MeasuredBudget(StepBudget):
    """Spends time wherever it is expected to bring more tokens than the engine makes in that time on average.

    Pricing time at the long-run rate is what maximises that rate. Maximising each step's own ratio would waste
    rows on hard text and spare them on easy text.
    """

    is_priced = True

    def __init__(self, planner: MeasuredPlanner, load: Load, rows: int, mode: Mode, hidden_seconds: float) -> None:
        super().__init__(mode)
        self._planner = planner
        self._rows = rows
        self._hidden_seconds = hidden_seconds
        self._load = load
        self._extra_seconds: Callable[[int], float] | None = None
        self._plain_seconds = self.pass_seconds = planner.target(self._padded(int(load.sequences)), load)
        self._rate = planner.speedup(load) * load.sequences / self._plain_seconds
        self._charges: list[tuple[int, float]] = []
        self._known_prices = [0.0]
        self._drafting_seconds = 0.0
        self._draft_rows = 0

    def least_path_prob(self, path_probs: Numbers) -> float:
        if self.mode is Mode.PLAIN:
            return 1.0
        chosen = self._worth_rows(path_probs)
        prices = self._row_prices(len(chosen) + 1)
        next_row = prices[-1] - prices[-2]
        return max(_MIN_PATH_PROB, min(next_row, chosen[-1]) if chosen else next_row)

    def worth_of(self, path_probs: Numbers) -> float:
        chosen = self._worth_rows(path_probs)
        return sum(chosen) - self._row_prices(len(chosen))[-1]

    def pass_price(self, rows: float) -> float:
        return float(self._price(self._planner.drafter(rows, self._load) if self._planner.drafter else 0.0))

    def pass_prices(self, rows: NDArray[np.integer | np.floating]) -> Numbers:
        drafter = self._planner.drafter
        return self._price(drafter.many(rows, self._load)) if drafter else super().pass_prices(rows)

    def may_probe(self, rows: int) -> bool:
        """A probe must also afford a second pass, in which the model may have to catch up."""
        planner, drafter = self._planner, self._planner.drafter
        if drafter is None or planner.probe_seconds < drafter(rows, self._load) + drafter(1, self._load):
            return False
        planner.probe_seconds, self.has_probed = 0.0, True
        return True

    def charge(self, rows: int, seconds: float | None = None) -> None:
        if drafter := self._planner.drafter:
            predicted = drafter(rows, self._load)
            self._charges.append((rows, seconds or predicted))
            self._drafting_seconds += predicted

    def most_rows(self, drafts: int) -> int:
        """The price of rows bounds their total, so one draft may have more than an equal share."""
        return FIXED_DRAFT_ROWS

    def is_resting(self) -> bool:
        return super().is_resting() or self._row_prices(1)[1] > _RESTING_PRICE

    def finish_drafting(self, seconds: float) -> None:
        """Each pass takes its share of the time between passes, so that the drafter's curve prices that too."""
        if seconds > 0 and (drafter := self._planner.drafter) and (charged := sum(each for _, each in self._charges)):
            for rows, own in self._charges:
                drafter.observe(rows, own * seconds / charged, self._load)
        self._charges = []

    def reserve(self, rows: int) -> None:
        self._rows += rows
        self._known_prices = [0.0]

    def surcharge(self, seconds: Callable[[int], float]) -> None:
        self._extra_seconds, self._known_prices = seconds, [0.0]

    def select(self, path_probs: Numbers) -> int:
        chosen = self._fill_bucket(path_probs) if self._planner.padded else self._worth_rows(path_probs)
        self.expected_accepted, self._draft_rows = sum(chosen), len(chosen)
        self.pass_seconds = self._pass(self._pass_rows())
        return len(chosen)

    def finish(self, seconds: float) -> None:
        planner, load = self._planner, self._load
        planner.record(load, self._plain_seconds, self.expected_accepted, self.pass_seconds + self._drafting_seconds)
        if seconds > 0:
            rows = self._pass_rows()
            planner.target.observe(rows, seconds * planner.target(rows, load) / self._pass(rows), load)

    def _padded(self, rows: int) -> int:
        return self._planner.padded(rows) if self._planner.padded else rows

    def _pass_rows(self) -> int:
        """The size of the target's pass. The sequences are padded first, and then their rows."""
        return self._padded(self._padded(self._rows) + self._draft_rows)

    def _fill_bucket(self, path_probs: Numbers) -> list[float]:
        """As `_worth_rows`, for a pass that is padded. Each size is a graph, so the last is kept if nearly as good."""
        best, sizes = _likeliest(path_probs), [base := self._padded(self._rows)]
        while sizes[-1] < base + min(len(best), FIXED_DRAFT_ROWS):
            sizes.append(self._padded(sizes[-1] + 1))
        counts, seconds = np.array(sizes) - base, np.array(list(map(self._pass, sizes)))
        gains = np.cumsum([0.0, *best])[np.minimum(counts, len(best))]
        last = self._planner.last_sizes.get(base, base)
        # A larger pass than these draft tokens need has the same gain, and is worth keeping if its rows are free.
        if last > sizes[-1]:
            sizes, gains, seconds = [*sizes, last], np.append(gains, gains[-1]), np.append(seconds, self._pass(last))
        size = steady_choice(sizes, gains - self._rate * (seconds - seconds[0]), last)
        if size > base:
            self._planner.last_sizes[base] = size
        return (best + [0.0] * (size - base))[: size - base]

    def _pass(self, rows: int) -> float:
        return self._planner.target(rows, self._load) + (self._extra_seconds(rows) if self._extra_seconds else 0.0)

    def _price(self, seconds: Any) -> Any:
        """The price of a time that the drafter takes, or of each in an array."""
        if (hidden := self._hidden_seconds - self._drafting_seconds) > 0:
            seconds = seconds - (1 - _HIDDEN_PRICE) * np.minimum(seconds, hidden)
        return self._rate * seconds

    def _row_prices(self, most: int) -> list[float]:
        """The price of each number of further rows, from none to `most`: rate * (T(rows + k) - T(rows))."""
        if most >= len(self._known_prices):
            rows = np.arange(self._rows, self._rows + 2 * most + 32)
            seconds = self._planner.target.many(rows, self._load)
            if self._extra_seconds:
                seconds += list(map(self._extra_seconds, rows.tolist()))
            self._known_prices = (self._rate * (seconds - seconds[0])).tolist()
        return self._known_prices[: most + 1]

    def _worth_rows(self, path_probs: Numbers) -> list[float]:
        """The highest of the probabilities, as many as maximise their sum less the price of their rows."""
        best = _likeliest(path_probs)
        profits = list(map(operator.sub, accumulate(best, initial=0.0), self._row_prices(len(best))))
        return best[: profits.index(max(profits))]


def best_chain_rate(accuracy: float, seconds: Callable[[int], float]) -> float:
    """The tokens a second to expect from one chain at its best depth, given the time of a step at each depth."""
    accepted = accumulate(accuracy**depth for depth in range(_FORECAST_DEPTH + 1))
    return max(tokens / seconds(depth) for depth, tokens in enumerate(accepted))


def _likeliest(path_probs: Numbers) -> list[float]:
    return sorted(path_probs[path_probs >= _MIN_PATH_PROB].tolist(), reverse=True)
