"""The row budget: how many draft tokens to verify in a step, and how much time to spend on drafting them.

With the batch's draft tokens sorted by their probability of acceptance, p[1] >= p[2] >= ..., a step verifies the first

    k = argmax over k of  p[1] + ... + p[k] - rate * (T(rows + k) - T(rows))

where T is the target's cost curve, `rows` is the size of the pass without drafts, and `rate` is the tokens a second
that the engine has recently generated at this load. T also grows with the length of the sequences' contexts.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from operator import sub

from foredraft.drafters.acceptance import Average
from foredraft.drafters.draft import PATH_PROB, Draft, Node
from foredraft.engine.costs import CostCurve, Load
from foredraft.engine.scheduler import FIXED_DRAFT_ROWS

_PROBE_SHARE = 0.015  # This fraction of the time may go to trying a drafter that does not pay.
_MIN_PATH_PROB = 0.02  # A less likely draft token is not worth its bookkeeping, even if its row is free.
_HIDDEN_PRICE = 0.25  # Overlapped drafting costs this fraction of its time, as it takes bandwidth from the target.
_RESTING_PRICE = 0.8  # When a row costs this many tokens, what drafting could gain does not cover its bookkeeping.
_FORECAST_DEPTH = 8


class StepBudget:
    """The budget under a fixed `draft_tokens`: everything is free, so each draft grows to its limits and is verified.

    It implements `drafters.base.Budget`, and adds the methods that only the engine calls.
    """

    pass_seconds = 0.0
    """The predicted duration of the target's pass, with the draft tokens that were selected."""

    def min_path_prob(self, drafts: Sequence[Draft]) -> float:
        return 0.0

    def worth(self, drafts: Sequence[Draft]) -> float:
        return sum(node.path_prob for draft in drafts for node in draft.best())

    def pass_price(self, rows: float) -> float:
        return 0.0

    def may_probe(self, rows: int) -> bool:
        return False

    def charge(self, rows: int, seconds: float) -> None:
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

    def select(self, drafts: Sequence[Draft]) -> list[list[Node]]:
        """Choose the nodes of each draft to verify. A parent comes before its children."""
        return [draft.best() for draft in drafts]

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

    def __init__(self, planner: MeasuredPlanner, sequences: int, rows: int, load: Load, hidden_seconds: float) -> None:
        self._planner = planner
        self._sequences = sequences
        self._rows = rows
        self._hidden_seconds = hidden_seconds
        self._load = load
        self._target: Callable[[int], float] = partial(planner.target, load=load)
        self._pass: Callable[[int], float] = self._target
        self._plain_seconds = self._target(sequences)
        self._rate = planner.rate(sequences, self._plain_seconds)
        self._charges: list[tuple[int, float]] = []
        self._known_prices = [0.0]
        self._drafting_seconds = 0.0
        self._selected: list[Node] = []

    def min_path_prob(self, drafts: Sequence[Draft]) -> float:
        chosen = self._worth_rows([node for draft in drafts for node in draft.best()])
        next_row = self._rows_price(len(chosen) + 1) - self._rows_price(len(chosen))
        return max(_MIN_PATH_PROB, min(next_row, chosen[-1].path_prob) if chosen else next_row)

    def worth(self, drafts: Sequence[Draft]) -> float:
        chosen = self._worth_rows([node for draft in drafts for node in draft.best()])
        return sum(node.path_prob for node in chosen) - self._rows_price(len(chosen))

    def pass_price(self, rows: float) -> float:
        seconds = self._planner.drafter(rows, self._load) if self._planner.drafter else 0.0
        hidden = min(seconds, max(0, self._hidden_seconds - self._drafting_seconds))
        return self._rate * (seconds - (1 - _HIDDEN_PRICE) * hidden)

    def may_probe(self, rows: int) -> bool:
        planner = self._planner
        if planner.drafter is None or planner.probe_seconds < planner.drafter(rows, self._load):
            return False
        planner.probe_seconds = 0.0
        return True

    def charge(self, rows: int, seconds: float) -> None:
        if drafter := self._planner.drafter:
            self._charges.append((rows, seconds))
            self._drafting_seconds += drafter(rows, self._load)

    def most_rows(self, drafts: int) -> int:
        """The price of rows bounds their total, so one draft may have more than an equal share."""
        return FIXED_DRAFT_ROWS

    def is_resting(self) -> bool:
        return self._rows_price(1) > _RESTING_PRICE

    def finish_drafting(self, seconds: float) -> None:
        """Each pass takes its share of the time between passes, so that the drafter's curve prices that too."""
        if (drafter := self._planner.drafter) and (charged := sum(each for _, each in self._charges)):
            for rows, own in self._charges:
                drafter.observe(rows, own * seconds / charged, self._load)
        self._charges = []

    def reserve(self, rows: int) -> None:
        self._rows += rows
        self._known_prices = [0.0]

    def surcharge(self, seconds: Callable[[int], float]) -> None:
        self._pass = lambda rows: self._target(rows) + seconds(rows)
        self._known_prices = [0.0]

    def select(self, drafts: Sequence[Draft]) -> list[list[Node]]:
        best = super().select(drafts)
        self._selected = self._worth_rows([node for nodes in best for node in nodes])
        self.pass_seconds = self._pass(self._rows + len(self._selected))
        selected = set(self._selected)
        return [[node for node in nodes if node in selected] for nodes in best]

    def finish(self, seconds: float) -> None:
        expected = self._sequences + sum(node.path_prob for node in self._selected)
        self._planner.record(self._sequences, self._plain_seconds, expected, self.pass_seconds + self._drafting_seconds)
        rows = self._rows + len(self._selected)
        self._planner.target.observe(rows, seconds * self._target(rows) / self._pass(rows), self._load)

    def _row_prices(self, most: int) -> list[float]:
        """The price of each number of further rows, from none to `most` or beyond: rate * (T(rows + k) - T(rows))."""
        prices = self._known_prices
        if most >= len(prices):
            without = self._pass(self._rows)
            prices += [self._rate * (self._pass(self._rows + k) - without) for k in range(len(prices), most + 1)]
        return prices

    def _rows_price(self, count: int) -> float:
        return self._row_prices(count)[count]

    def _worth_rows(self, nodes: list[Node]) -> list[Node]:
        """The likeliest nodes, as many as maximise their expected accepted tokens less the price of their rows."""
        nodes = sorted([node for node in nodes if node.path_prob >= _MIN_PATH_PROB], key=PATH_PROB, reverse=True)
        profits = list(map(sub, accumulate(map(PATH_PROB, nodes), initial=0.0), self._row_prices(len(nodes))))
        return nodes[: profits.index(max(profits))]
