"""Grows each draft best first with a small model, for as long as another pass of that model is worth its time.

A chain is the tree of width 1. With prompt lookup, the tokens of both sources share one tree.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Sequence
from itertools import takewhile
from typing import Generic, Protocol, TypeVar

from foredraft.drafters.acceptance import Average, RateCorrection
from foredraft.drafters.base import Budget, Context
from foredraft.drafters.draft import Draft, Node
from foredraft.drafters.lookup.drafter import DrafterWithLookup, LookupDrafter
from foredraft.drafters.small.translating.estimator import AcceptanceEstimator

# A token is accepted if it is the target's argmax after noise, which happens more often than the small model's softmax
# suggests for its best tokens. Sharpening the softmax corrects for that.
INVERSE_TEMPERATURE = 1.5

_TYPICAL_REPLY, _TYPICAL_STEP = 192, 2.0  # in tokens
_TYPICAL_PASSES = 4


class GrowingDraft(Protocol):
    """How far the small model has got with one draft in this step."""

    context: Context
    draft: Draft

    @property
    def expanded(self) -> Collection[Node]:
        """The nodes that have been given their children."""

    @property
    def lag(self) -> int:
        """How many rows the small model must compute before it can expand the root."""

    @property
    def free_slots(self) -> int:
        """How many more nodes may be expanded."""


State = TypeVar("State", bound=GrowingDraft)


class BestFirstDrafter(DrafterWithLookup, ABC, Generic[State]):
    """Each pass expands the likeliest nodes of the whole batch, giving each of them up to `width` children."""

    def __init__(self, *, width: int, lookup: LookupDrafter | None) -> None:
        self._width = width
        self._lookup = lookup
        self._estimator = AcceptanceEstimator(lookup, RateCorrection())
        self._accuracy = Average(0.7, weight=3, window=48)

    @abstractmethod
    def _prefill(self, context: Context) -> None:
        """Compute as much of a prompt as the target has."""

    @abstractmethod
    def _start(self, context: Context, draft: Draft) -> State | None:
        """Begin a draft, or return None if the small model cannot draft for this sequence."""

    @abstractmethod
    def _expand(self, nodes: dict[State, list[Node]], budget: Budget) -> None:
        """Run one pass of the small model, and give each of these nodes its children. Parents come first."""

    @property
    def accuracy(self) -> float:
        return self._accuracy.value

    def read_prompts(self, contexts: Sequence[Context], budget: Budget) -> None:
        """Prefill along with the target if the drafts will repay that. Otherwise a prompt waits until they would."""
        profits = self._chain_profits(budget.min_path_prob([]), budget)
        for context in contexts:
            if profits[0] * _repayments(context, profits) >= budget.pass_price(self._prefill_rows(context)):
                self._prefill(context)

    def propose(self, drafts: dict[Context, Draft], budget: Budget) -> None:
        if self._lookup:
            self._lookup.propose(drafts, budget)
        if 1 - budget.min_path_prob([]) < budget.pass_price(1) / len(drafts):  # Not even a perfect drafter would pay.
            return
        states = [state for context, draft in drafts.items() if (state := self._start(context, draft))]
        all_drafts = list(drafts.values())
        nodes = self._choose(states, budget.min_path_prob(all_drafts), budget) or self._probe(states, budget)
        looked_up: set[Node] = set()
        while nodes:
            self._expand(nodes, budget)
            self._look_up_after_leaves(nodes, all_drafts, looked_up, budget)
            nodes = self._choose(states, budget.min_path_prob(all_drafts), budget)

    def learn(self, draft: Draft, tokens: Sequence[int]) -> None:
        draft.learn(tokens)
        for node, token in draft.follow(tokens):
            if node.top1 is not None:
                self._accuracy.add(node.top1 == token)

    def _look_up_after_leaves(
        self, states: Iterable[State], all_drafts: list[Draft], looked_up: set[Node], budget: Budget
    ) -> None:
        """Let lookup continue each likely leaf that it has not yet tried, and add that leaf to `looked_up`."""
        if not self._lookup:
            return
        min_path_prob = budget.min_path_prob(all_drafts)
        for state in states:
            for node in takewhile(lambda node: node.path_prob >= min_path_prob, state.draft.best()):
                if not (node.children or node in looked_up or node in state.expanded):
                    looked_up.add(node)
                    self._lookup.extend(state.context, state.draft, node, min_path_prob)

    def _prefill_rows(self, context: Context) -> int:
        """About how many tokens of a prompt the small model would read."""
        return len(context.tokens)

    def _expected_gain(self, path_prob: float, min_path_prob: float) -> float:
        """The accepted tokens that expanding a node should add: E[max(0, path_prob * a - min_path_prob)].

        Here `a` is the child's acceptance probability. The model is sure of some tokens and unsure of others, so `a`
        is modelled as two equally likely values on either side of its mean.
        """
        mean = self._accuracy.value
        spread = 0.9 * min(mean, 1 - mean)
        sure, unsure = path_prob * (mean + spread), path_prob * (mean - spread)
        return (max(0, sure - min_path_prob) + max(0, unsure - min_path_prob)) / 2

    def _chain_profits(self, min_path_prob: float, budget: Budget) -> list[float]:
        """What each pass of a typical step gains over its price, going down a chain."""
        price, accuracy = budget.pass_price(1), self._accuracy.value
        return [self._expected_gain(accuracy**depth, min_path_prob) - price for depth in range(_TYPICAL_PASSES)]

    def _choose(self, states: list[State], min_path_prob: float, budget: Budget) -> dict[State, list[Node]]:
        """The nodes to expand in the next pass, or none if no pass would gain more than its price."""
        candidates = [
            (state, node) for state in states for node in self._expandable(state) if node.path_prob >= min_path_prob
        ]
        candidates.sort(key=lambda candidate: -candidate[1].path_prob)
        has_root = any(node.parent is None for _, node in candidates)
        profits = self._chain_profits(min_path_prob, budget) if has_root else []
        count, best_profit, gain, rows = 0, 0.0, 0.0, 0.0
        for taken, (state, node) in enumerate(candidates, 1):
            gain += self._expected_gain(node.path_prob, min_path_prob)
            # Catching up on uncached tokens serves every later pass of the reply, so this one pays only its share.
            rows += 1 if node.parent else 1 + state.lag / _repayments(state.context, profits)
            if (profit := gain - budget.pass_price(rows)) >= best_profit:
                count, best_profit = taken, profit
        chosen: dict[State, list[Node]] = {}
        for state, node in candidates[:count]:
            chosen.setdefault(state, []).append(node)
        return chosen

    def _expandable(self, state: State) -> list[Node]:
        """The nodes that have not been expanded and whose children could still be verified, likeliest first."""
        draft, expanded = state.draft, state.expanded
        nodes = [draft.root, *draft.best()][: draft.max_rows]
        return [node for node in nodes if node not in expanded and len(node.path) < draft.max_depth][: state.free_slots]

    def _probe(self, states: list[State], budget: Budget) -> dict[State, list[Node]]:
        """Now and then, expand one root although that does not pay, to learn whether the model has become useful."""
        cheapest = min(states, key=lambda state: state.lag, default=None)
        if 1 - budget.min_path_prob([]) < budget.pass_price(1):  # At this load not even a perfect drafter would pay.
            return {}
        return {cheapest: [cheapest.draft.root]} if cheapest and budget.may_probe(cheapest.lag) else {}


def _repayments(context: Context, profits: Sequence[float]) -> float:
    """How many times the rest of a reply should yield `profits[0]`, counting its steps and their deeper passes."""
    tokens = min(context.remaining or _TYPICAL_REPLY, _TYPICAL_REPLY)
    deeper = sum(profit / profits[0] for profit in profits[1 : max(1, tokens - 2)] if profit > 0)
    return max(1.0, tokens / _TYPICAL_STEP) * (1 + deeper)
