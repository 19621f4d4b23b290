"""How many drafts to verify, and how much time to spend making them."""

from collections import defaultdict
from collections.abc import Sequence

from foredraft.drafters.draft import Draft, Node
from foredraft.drafters.hit_rates import Average
from foredraft.engine.costs import CostCurve

_PROBE_SHARE = 0.015  # of the time may go to a drafter that does not pay
_FAINTEST = 0.02  # a guess below this is not worth its bookkeeping, even in a free row


class FixedBudget:
    """Everything is free, so each draft grows to its own limits and is verified whole."""

    def begin(self, decoding: int, rows: int) -> None:
        """Start a step in which `decoding` sequences want a token, and the pass has `rows` rows before drafts."""

    def bar(self, drafts: Sequence[Draft]) -> float:
        return 0.0

    def pass_price(self, rows: float) -> float:
        return 0.0

    def may_probe(self, rows: int) -> bool:
        return False

    def charge(self, rows: int, seconds: float) -> None:
        pass

    def select(self, drafts: Sequence[Draft]) -> list[list[Node]]:
        """The guesses to verify from each draft, parents first."""
        return [draft.best() for draft in drafts]

    def finish(self, rows: int, seconds: float) -> None:
        """End a step whose target pass had these rows and took this long."""


class MeasuredBudget(FixedBudget):
    """Spends time wherever it is expected to bring more tokens than the engine makes in that time on average.

    Pricing time at the long-run rate is what maximises that rate. Maximising each step's own ratio would waste
    rows on hard text and spare them on easy text.
    """

    def __init__(self, target: CostCurve, drafter: CostCurve | None) -> None:
        self._target = target
        self._drafter = drafter
        # By the rough size of the batch: recent steps' expected tokens and time, as multiples of a plain step's.
        self._recent: dict[int, tuple[Average, Average]] = defaultdict(
            lambda: (Average(1, weight=1, window=32), Average(1, weight=1, window=32))
        )
        self._probe_seconds = 0.0
        self.begin(1, 1)

    def begin(self, decoding: int, rows: int) -> None:
        self._decoding, self._rows = decoding, rows
        tokens, time = self._recent[decoding.bit_length()]
        self._rate = max(1, tokens.value / time.value) * decoding / self._target(decoding)
        self._row_prices: list[float] = [0.0]
        self._expected = float(decoding)
        self._drafting_seconds = 0.0

    def bar(self, drafts: Sequence[Draft]) -> float:
        chosen = self._worth_rows([node for draft in drafts for node in draft.best()])
        next_row = self._rows_price(len(chosen) + 1) - self._rows_price(len(chosen))
        return max(_FAINTEST, min(next_row, chosen[-1].score) if chosen else next_row)

    def pass_price(self, rows: float) -> float:
        return self._rate * self._drafter(rows) if self._drafter else 0.0

    def may_probe(self, rows: int) -> bool:
        if self._drafter is None or self._probe_seconds < self._drafter(rows):
            return False
        self._probe_seconds = 0.0
        return True

    def charge(self, rows: int, seconds: float) -> None:
        if self._drafter:
            self._drafter.observe(rows, seconds)
            self._drafting_seconds += self._drafter(rows)

    def select(self, drafts: Sequence[Draft]) -> list[list[Node]]:
        best = super().select(drafts)
        chosen = set(self._worth_rows([node for nodes in best for node in nodes]))
        self._expected += sum(node.score for node in chosen)
        return [[node for node in nodes if node in chosen] for nodes in best]

    def finish(self, rows: int, seconds: float) -> None:
        if self._rows > self._decoding:  # it read prompts too
            return
        tokens, time = self._recent[self._decoding.bit_length()]
        tokens.add(self._expected / self._decoding)
        time.add((self._target(rows) + self._drafting_seconds) / self._target(self._decoding))
        self._target.observe(rows, seconds)
        self._probe_seconds += _PROBE_SHARE * self._target(rows)

    def _rows_price(self, count: int) -> float:
        while len(self._row_prices) <= count:
            extra = self._target(self._rows + len(self._row_prices)) - self._target(self._rows)
            self._row_prices.append(self._rate * extra)
        return self._row_prices[count]

    def _worth_rows(self, nodes: list[Node]) -> list[Node]:
        """The best nodes, as many as leave the most expected tokens after paying for their rows."""
        nodes = sorted((node for node in nodes if node.score >= _FAINTEST), key=lambda node: -node.score)
        count, best_profit, tokens = 0, 0.0, 0.0
        for taken, node in enumerate(nodes, 1):
            tokens += node.score
            if (profit := tokens - self._rows_price(taken)) > best_profit:
                count, best_profit = taken, profit
        return nodes[:count]
