"""What running a draft model on a node should gain, and whether that repays the time."""

import operator
from collections.abc import Sequence
from itertools import accumulate
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from foredraft.drafters.acceptance import Average
from foredraft.drafters.base import Budget, Context

Numbers = NDArray[np.floating]

# A token is accepted if it is the target's argmax after noise, which happens more often than a small model's softmax
# suggests for its best tokens. Sharpening the softmax corrects for that.
INVERSE_TEMPERATURE = 1.5

_TYPICAL_REPLY, _TYPICAL_STEP = 192, 2.0  # in tokens
_TYPICAL_PASSES = 4
_STEADY_SHARE = 0.93  # A GPU keeps to its last shapes while they make this fraction of the best profit.
_POOR_ACCURACY = 0.5


class Prices(Budget, Protocol):
    """A `Budget` that also prices arrays. `path_probs` are those of all the nodes that could be verified."""

    is_priced: bool
    """If not, every row and every pass is free."""
    has_probed: bool
    """Whether `may_probe` has agreed to a pass in this step."""

    def least_path_prob(self, path_probs: Numbers) -> float:
        """`min_path_prob` for such nodes."""

    def worth_of(self, path_probs: Numbers) -> float:
        """`worth` for such nodes."""

    def pass_prices(self, rows: NDArray[np.integer | np.floating]) -> Numbers:
        """`pass_price` for each of these numbers of rows."""

    def charge(self, rows: int, seconds: float | None = None) -> None:
        """Report a pass of the draft model. One that was not timed takes its share of the time that drafting took."""


class Payoff:
    """Follows how often a draft model's first choice is right, and forecasts its gains from that."""

    def __init__(self) -> None:
        self.accuracy = Average(0.7, weight=3, window=48)

    def doubt(self) -> bool:
        """Before a probe, let a poor record count for little, as probes are too rare to outweigh it. True if so."""
        if is_poor := self.accuracy.value < _POOR_ACCURACY:
            self.accuracy.doubt()
        return is_poor

    def gains(self, path_probs: Numbers, min_path_prob: float) -> Numbers:
        """The accepted tokens that expanding each node should add: E[max(0, path_prob * a - min_path_prob)].

        Here `a` is the child's acceptance probability. The model is sure of some tokens and unsure of others, so `a`
        is modelled as two equally likely values on either side of its mean.
        """
        mean = self.accuracy.value
        spread = 0.9 * min(mean, 1 - mean)
        sure, unsure = path_probs * (mean + spread), path_probs * (mean - spread)
        return np.asarray((np.maximum(sure, min_path_prob) + np.maximum(unsure, min_path_prob)) / 2 - min_path_prob)

    def chain(self, depth: int) -> Numbers:
        """The `path_probs` of the root and the nodes of a typical chain, `depth` in all."""
        return self.accuracy.value ** np.arange(depth, dtype=np.float64)

    def chain_profits(self, min_path_prob: float, budget: Budget) -> list[float]:
        """What each pass of a typical step gains over its price, going down one chain."""
        return list((self.gains(self.chain(_TYPICAL_PASSES), min_path_prob) - budget.pass_price(1)).tolist())

    def repays_prompt(self, context: Context, rows: int, budget: Budget) -> bool:
        """Whether the drafts for a reply should repay a pass over so many rows of its prompt."""
        profits = self.chain_profits(budget.min_path_prob([]), budget)
        return profits[0] * repayments(context, profits) >= budget.pass_price(rows)


def repayments(context: Context, profits: list[float]) -> float:
    """How many times the rest of a reply should yield `profits[0]`, counting its steps and their deeper passes."""
    tokens = min(context.remaining or _TYPICAL_REPLY, _TYPICAL_REPLY)
    deeper = sum(profit / profits[0] for profit in profits[1 : max(1, tokens - 2)] if profit > 0)
    return max(1.0, tokens / _TYPICAL_STEP) * (1 + deeper)


def paying(gains: Numbers, prices: Numbers, least: int = 0) -> int:
    """How many of some nodes, best first, gain most over the price of their pass, `prices[i]` for i + 1 nodes."""
    profits = [0.0, *map(operator.sub, accumulate(gains.tolist()), prices.tolist())]
    return max(reversed(range(least, len(profits))), key=profits.__getitem__)


def steady_choice(options: Sequence[int], profits: Numbers, last: int) -> int:
    """The option with the highest profit, or the `last` one if that is nearly as good. Each takes a graph on a GPU."""
    best = int(profits.argmax())
    is_kept = last in options and profits[options.index(last)] >= _STEADY_SHARE * profits[best] > 0
    return last if is_kept else options[best]
