"""The row budget: how many draft tokens to verify in a step, and how much time to spend on drafting them.

With the batch's draft tokens sorted by their probability of acceptance, p[1] >= p[2] >= ..., a step verifies the first

    k = argmax over k of  p[1] + ... + p[k] - rate * (T(rows + k) - T(rows))

where T is the target's cost curve, `rows` is the size of the pass without drafts, and `rate` is the tokens a second
that the engine has recently generated at this load. T also grows with the length of the sequences' contexts.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from foredraft.drafters.acceptance import Average
from foredraft.drafters.draft import Draft
from foredraft.drafters.grow.payoff import Numbers
from foredraft.engine.costs import CostCurve, Load
from foredraft.engine.scheduler import FIXED_DRAFT_ROWS

_PROBE_SHARE = 0.015  # This fraction of the time may go to trying a drafter that does not pay.
_MIN_PATH_PROB = 0.02  # A less likely draft token is not worth its bookkeeping, even if its row is free.
_HIDDEN_PRICE = 0.25  # Overlapped drafting costs this fraction of its time, as it takes bandwidth from the target.
_RESTING_PRICE = 0.8  # When a row costs this many tokens, what drafting could gain does not cover its bookkeeping.
_FORECAST_DEPTH = 8


class StepBudget:
    """The budget under a fixed `draft_tokens`: everything is free, so each draft grows to its limits and is verified.

    It implements `drafters.grow.payoff.Prices`, and adds the methods that only the engine calls.
    """

    is_priced = False
    pass_seconds = 0.0
    """The predicted duration of the target's pass, with the draft tokens that were selected."""

    def min_path_prob(self, drafts: Sequence[Draft]) -> float:
        return self.least_path_prob(_path_probs(drafts))

    def worth(self, drafts: Sequence[Draft]) -> float:
        return self.worth_of(_path_probs(drafts))

    def least_path_prob(self, path_probs: Numbers) -> float:
        return 0.0

    def worth_of(self, path_probs: Numbers) -> float:
        return float(path_probs.sum())

    def pass_price(self, rows: float) -> float:
        return 0.0

    def pass_prices(self, rows: NDArray[np.number]) -> Numbers:
        return np.zeros(len(rows))

    def may_probe(self, rows: int) -> bool:
        return False

    def charge(self, rows: int, seconds: float | None = None) -> None:
        pass

    def most_rows(self, drafts: int) -> int:
        """The most tokens that each of so many drafts may have verified, which bounds the memory for logits."""
        return max(1, FIXED_DRAFT_ROWS // max(1, drafts))

    def is_resting(self) -> bool:
        """Whether rows are so dear that the drafter should not even be called."""
        return False

    def finish_drafting(self, seconds: float) -> None:
        """Report how long the drafter took in all, with whatever it did between the passes that it charged."""

    def reserve(self, rows: int) -> None:
        """Note that the target's pass will have this many more rows, whatever is selected."""

    def surcharge(self, seconds: Callable[[int], float]) -> None:
        """Note that a pass of the target over n rows will take `seconds(n)` longer than usual."""

    def select(self, path_probs: Numbers) -> int:
        """How many of the draft tokens with these probabilities to verify, the likeliest first."""
        return int(np.count_nonzero(path_probs))

    def finish(self, seconds: float) -> None:
        """Report how long the target's pass took. Passes with a prefill are not reported, as they are not typical."""


class Planner:
    """Gives each step its budget. This base class knows no costs, and its budgets price nothing."""

    def begin(self, sequences: int, rows: int, *, context: float = 0, hidden_seconds: float = 0.0) -> StepBudget:
        """The budget of a pass that has `rows` rows without drafts, with time priced at a load of `sequences`.

        `context` is the sequences' mean length. The first `hidden_seconds` of its drafting overlap with an earlier
        pass of the target.
        """
        return StepBudget()

    def best_rate(self, requests: float, accuracy: float, *, overlapped: bool) -> float:
        """The tokens a second to expect from verifying this many chains at once, at their best depth."""
        return 0.0


class MeasuredPlanner(Planner):
    """Prices rows and drafter passes from the two models' cost curves and the engine's recent throughput."""

    def __init__(self, target: CostCurve, drafter: CostCurve | None) -> None:
        self.target = target
        self.drafter = drafter
        self.probe_seconds = 0.0
        # For each power of two of the batch size: recent steps' expected tokens and time, relative to a plain step's.
        self._recent: dict[int, tuple[Average, Average]] = defaultdict(
            lambda: (Average(1, weight=1, window=32), Average(1, weight=1, window=32))
        )

    def begin(self, sequences: int, rows: int, *, context: float = 0, hidden_seconds: float = 0.0) -> StepBudget:
        return _MeasuredBudget(self, sequences, rows, Load(sequences, context), hidden_seconds)

    def best_rate(self, requests: float, accuracy: float, *, overlapped: bool) -> float:
        def seconds(depth: int) -> float:
            drafting = depth * self.drafter(requests) if self.drafter else 0.0
            verifying = self.target(requests * (1 + depth))
            return max(drafting, verifying) if overlapped else drafting + verifying

        accepted = accumulate(accuracy**depth for depth in range(_FORECAST_DEPTH + 1))
        return max(requests * tokens / seconds(depth) for depth, tokens in enumerate(accepted))

    def rate(self, sequences: int, plain_seconds: float) -> float:
        """The tokens a second that the engine has lately been making with about this many sequences.

        `plain_seconds` is how long their pass would take without drafts.
        """
        tokens, time = self._recent[sequences.bit_length()]
        return max(1, tokens.value / time.value) * sequences / plain_seconds

    def record(self, sequences: int, plain_seconds: float, expected_tokens: float, seconds: float) -> None:
        """Add a step to the recent throughput, and a share of its time to the allowance for probes."""
        tokens, time = self._recent[sequences.bit_length()]
        tokens.add(expected_tokens / sequences)
        time.add(seconds / plain_seconds)
        self.probe_seconds += _PROBE_SHARE * seconds


class _MeasuredBudget(StepBudget):
    """Spends time wherever it is expected to bring more tokens than the engine makes in that time on average.

    Pricing time at the long-run rate is what maximises that rate. Maximising each step's own ratio would waste
    rows on hard text and spare them on easy text.
    """

    is_priced = True

    def __init__(self, planner: MeasuredPlanner, sequences: int, rows: int, load: Load, hidden_seconds: float) -> None:
        self._planner = planner
        self._sequences = sequences
        self._rows = rows
        self._hidden_seconds = hidden_seconds
        self._load = load
        self._extra_seconds: Callable[[int], float] | None = None
        self._plain_seconds = self.pass_seconds = planner.target(sequences, load)
        self._rate = planner.rate(sequences, self._plain_seconds)
        self._charges: list[tuple[int, float]] = []
        self._known_prices = np.zeros(1)
        self._drafting_seconds = 0.0
        self._selected: Numbers = np.zeros(0)

    def least_path_prob(self, path_probs: Numbers) -> float:
        chosen = self._worth_rows(path_probs)
        prices = self._row_prices(len(chosen) + 1)
        next_row = float(prices[-1] - prices[-2])
        return max(_MIN_PATH_PROB, min(next_row, float(chosen[-1])) if len(chosen) else next_row)

    def worth_of(self, path_probs: Numbers) -> float:
        chosen = self._worth_rows(path_probs)
        return float(chosen.sum() - self._row_prices(len(chosen))[-1])

    def pass_price(self, rows: float) -> float:
        return float(self._price(self._planner.drafter(rows, self._load) if self._planner.drafter else 0.0))

    def pass_prices(self, rows: NDArray[np.number]) -> Numbers:
        drafter = self._planner.drafter
        return self._price(drafter.many(rows, self._load)) if drafter else super().pass_prices(rows)

    def may_probe(self, rows: int) -> bool:
        planner = self._planner
        if planner.drafter is None or planner.probe_seconds < planner.drafter(rows, self._load):
            return False
        planner.probe_seconds = 0.0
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
        return float(self._row_prices(1)[1]) > _RESTING_PRICE

    def finish_drafting(self, seconds: float) -> None:
        """Each pass takes its share of the time between passes, so that the drafter's curve prices that too."""
        if seconds > 0 and (drafter := self._planner.drafter) and (charged := sum(each for _, each in self._charges)):
            for rows, own in self._charges:
                drafter.observe(rows, own * seconds / charged, self._load)
        self._charges = []

    def reserve(self, rows: int) -> None:
        self._rows += rows
        self._known_prices = np.zeros(1)

    def surcharge(self, seconds: Callable[[int], float]) -> None:
        self._extra_seconds, self._known_prices = seconds, np.zeros(1)

    def select(self, path_probs: Numbers) -> int:
        self._selected = self._worth_rows(path_probs)
        self.pass_seconds = self._pass(self._rows + len(self._selected))
        return len(self._selected)

    def finish(self, seconds: float) -> None:
        expected = self._sequences + float(self._selected.sum())
        self._planner.record(self._sequences, self._plain_seconds, expected, self.pass_seconds + self._drafting_seconds)
        rows, target = self._rows + len(self._selected), self._planner.target
        if seconds > 0:
            target.observe(rows, seconds * target(rows, self._load) / self._pass(rows), self._load)

    def _pass(self, rows: int) -> float:
        return self._planner.target(rows, self._load) + (self._extra_seconds(rows) if self._extra_seconds else 0.0)

    def _price(self, seconds: Any) -> Any:
        """The price of a time that the drafter takes, or of each in an array."""
        if (hidden := self._hidden_seconds - self._drafting_seconds) > 0:
            seconds = seconds - (1 - _HIDDEN_PRICE) * np.minimum(seconds, hidden)
        return self._rate * seconds

    def _row_prices(self, most: int) -> Numbers:
        """The price of each number of further rows, from none to `most`: rate * (T(rows + k) - T(rows))."""
        if most >= len(self._known_prices):
            rows = np.arange(self._rows, self._rows + 2 * most + 32)
            seconds = self._planner.target.many(rows, self._load)
            if self._extra_seconds:
                seconds += list(map(self._extra_seconds, rows.tolist()))
            self._known_prices = self._rate * (seconds - seconds[0])
        return self._known_prices[: most + 1]

    def _worth_rows(self, path_probs: Numbers) -> Numbers:
        """The highest of the probabilities, as many as maximise their sum less the price of their rows."""
        best = np.sort(path_probs[path_probs >= _MIN_PATH_PROB])[::-1]
        profits = best.cumsum() - self._row_prices(len(best))[1:]
        return best[: profits.argmax() + 1] if len(best) and profits.max() > 0 else best[:0]


def _path_probs(drafts: Sequence[Draft]) -> Numbers:
    return np.array([node.path_prob for draft in drafts if draft.draft_nodes for node in draft.best()])
