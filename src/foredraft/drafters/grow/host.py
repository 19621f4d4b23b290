"""Grows drafts best first on the host, for the two drafters that must read each pass's logits there.

Those are the drafter that translates between vocabularies, and the sampled chain of rejection sampling. It spends its
passes by the same forecasts as `growth`.
"""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import accumulate, takewhile
from typing import Generic, Protocol, TypeVar

import numpy as np

from foredraft.drafters.acceptance import AcceptanceRate, RateCorrection
from foredraft.drafters.base import Budget, Context
from foredraft.drafters.draft import Draft, Node
from foredraft.drafters.grow.payoff import Payoff, paying, repayments
from foredraft.drafters.grow.rates import PROB_EDGES, agreement_of, priors
from foredraft.drafters.lookup.drafter import DrafterWithLookup, LookupDrafter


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


class HostDrafter(DrafterWithLookup, ABC, Generic[State]):
    """Each pass expands the likeliest nodes of the whole batch, giving each of them up to `width` children."""

    def __init__(self, *, width: int, lookup: LookupDrafter | None) -> None:
        self._width = width
        self._lookup = lookup
        correction = RateCorrection()
        self._rates = [[AcceptanceRate(prior, correction) for prior in own] for own in priors().tolist()]
        self._payoff = Payoff()

    @abstractmethod
    def _prefill(self, contexts: Sequence[Context]) -> None:
        """Compute as much of each prompt as the target has."""

    @abstractmethod
    def _start(self, context: Context, draft: Draft) -> State | None:
        """Begin a draft, or return None if the small model cannot draft for this sequence."""

    @abstractmethod
    def _expand(self, nodes: dict[State, list[Node]], budget: Budget) -> None:
        """Run one pass of the small model, and give each of these nodes its children. Parents come first."""

    @property
    def accuracy(self) -> float:
        return self._payoff.accuracy.value

    def read_prompts(self, contexts: Sequence[Context], budget: Budget) -> None:
        """Prefill along with the target if the drafts will repay that. Otherwise a prompt waits until they would."""
        self._prefill([each for each in contexts if self._payoff.repays_prompt(each, self._prefill_rows(each), budget)])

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
                self._payoff.accuracy.add(node.top1 == token)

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

    def _add_children(self, state: State, parent: Node, probs: Mapping[int, float]) -> None:
        """Add the model's tokens after `parent`. Another token that lookup drafts there has no probability under it."""
        match = self._lookup.find(state.context, parent.path) if self._lookup else None
        for token, prob in {**probs, **({match.token: probs.get(match.token, 0.0)} if match else {})}.items():
            agreement = agreement_of(match) if match and match.token == token else 0
            state.draft.add(parent, token, self._rates[agreement][bisect_right(PROB_EDGES, prob)])

    def _choose(self, states: list[State], min_path_prob: float, budget: Budget) -> dict[State, list[Node]]:
        """The nodes to expand in the next pass, or none if no pass would gain more than its price."""
        candidates = [
            (state, node) for state in states for node in self._expandable(state) if node.path_prob >= min_path_prob
        ]
        candidates.sort(key=lambda candidate: -candidate[1].path_prob)
        profits = self._payoff.chain_profits(min_path_prob, budget)
        # Catching up on uncached tokens serves every later pass of the reply, so this one pays only its share.
        rows = (1 if node.parent else 1 + state.lag / repayments(state.context, profits) for state, node in candidates)
        gains = self._payoff.gains(np.array([node.path_prob for _, node in candidates]), min_path_prob)
        count = paying(gains, np.array(list(map(budget.pass_price, accumulate(rows)))))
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
        if not (cheapest and budget.may_probe(cheapest.lag)):
            return {}
        self._payoff.doubt()
        return {cheapest: [cheapest.draft.root]}
