"""Grows each draft best first with a small model, for as long as another pass of that model is worth its time.

A chain is the tree of width 1. With prompt lookup, the tokens of both sources share one tree.
"""

from collections.abc import Sequence

from foredraft.drafters.acceptance import AcceptanceRate, Average, RateCorrection
from foredraft.drafters.base import Budget, Context, Drafter
from foredraft.drafters.draft import Draft, Node
from foredraft.drafters.estimator import AcceptanceEstimator
from foredraft.drafters.lookup import LookupDrafter
from foredraft.drafters.small_model.runner import DraftModelRunner, DraftState
from foredraft.ops.logits import Logits

# A token is accepted if it is the target's argmax after noise, which happens more often than the small model's softmax
# suggests for its best tokens. Sharpening the softmax corrects for that.
_INVERSE_TEMPERATURE = 1.5


class TreeDrafter(Drafter):
    """Each pass expands the likeliest nodes of the whole batch, giving each of them `width` children."""

    draft_kind = "small_model"

    def __init__(self, model: DraftModelRunner, *, width: int, lookup: LookupDrafter | None) -> None:
        self._model = model
        self._width = width
        self._lookup = lookup
        self._estimator = AcceptanceEstimator(lookup, RateCorrection())
        self._accuracy = Average(0.7, weight=3, window=48)

    @property
    def accuracy(self) -> float:
        return self._accuracy.value

    def read_prompts(self, contexts: Sequence[Context], budget: Budget) -> None:
        """Prefill along with the target while drafting pays. Otherwise a prompt is prefilled only once it is needed."""
        if self._expected_gain(1.0, budget.min_path_prob([])) >= budget.pass_price(1):
            for context in filter(self._fits, contexts):
                self._model.catch_up(context, min(context.table.num_computed_tokens, len(context.tokens) - 1))

    def propose(self, drafts: dict[Context, Draft], budget: Budget) -> None:
        if self._lookup:
            self._lookup.propose(drafts, budget)
        states = [DraftState(context, draft) for context, draft in drafts.items() if self._fits(context)]
        all_drafts = list(drafts.values())
        nodes = self._choose(states, budget.min_path_prob(all_drafts), budget) or self._probe(states, budget)
        while nodes:
            logits = iter(self._model.read(nodes, budget))
            expanded = [(state, node, next(logits)) for state, own in nodes.items() for node in own]
            for state, node, row in expanded:
                state.context.sampler.expect(row, len(node.path), self._width, _INVERSE_TEMPERATURE)
            for state, node, row in expanded:
                self._branch(state, node, row)
            if self._lookup:
                min_path_prob = budget.min_path_prob(all_drafts)
                for state in nodes:
                    for node in state.draft.best():
                        if not node.children and node not in state.slots:
                            self._lookup.extend(state.context, state.draft, node, min_path_prob)
            nodes = self._choose(states, budget.min_path_prob(all_drafts), budget)

    def learn(self, draft: Draft, tokens: Sequence[int]) -> None:
        draft.learn(tokens)
        for node, token in draft.follow(tokens):
            if node.top1 is not None:
                self._accuracy.add(node.top1 == token)

    def _fits(self, context: Context) -> bool:
        return len(context.tokens) < self._model.context_limit

    def _expected_gain(self, path_prob: float, min_path_prob: float) -> float:
        """The accepted tokens that expanding a node should add: E[max(0, path_prob * a - min_path_prob)].

        Here `a` is the child's acceptance probability. The model is sure of some tokens and unsure of others, so `a`
        is modelled as two equally likely values on either side of its mean.
        """
        mean = self._accuracy.value
        spread = 0.9 * min(mean, 1 - mean)
        sure, unsure = path_prob * (mean + spread), path_prob * (mean - spread)
        return (max(0, sure - min_path_prob) + max(0, unsure - min_path_prob)) / 2

    def _choose(self, states: list[DraftState], min_path_prob: float, budget: Budget) -> dict[DraftState, list[Node]]:
        """The nodes to expand in the next pass, or none if no pass would gain more than its price."""
        candidates = [(state, node) for state in states for node in self._expandable(state)]
        candidates.sort(key=lambda candidate: -candidate[1].path_prob)
        count, best_profit, gain, rows = 0, 0.0, 0.0, 0.0
        for taken, (state, node) in enumerate(candidates, 1):
            gain += self._expected_gain(node.path_prob, min_path_prob)
            # Catching up on uncached tokens benefits later steps too, so its rows are spread over `max_depth` steps,
            # which near the end of a reply is the number of tokens left.
            rows += 1 if node.parent else 1 + state.lag / state.draft.max_depth
            if (profit := gain - budget.pass_price(rows)) >= best_profit:
                count, best_profit = taken, profit
        chosen: dict[DraftState, list[Node]] = {}
        for state, node in candidates[:count]:
            chosen.setdefault(state, []).append(node)
        return chosen

    def _expandable(self, state: DraftState) -> list[Node]:
        """The nodes that have not been expanded and whose children could still be verified, likeliest first."""
        draft = state.draft
        depth = min(draft.max_depth, self._model.context_limit - len(state.context.tokens))
        nodes = [draft.root, *draft.best()][: draft.max_rows]
        return [node for node in nodes if node not in state.slots and len(node.path) < depth][: state.free_slots]

    def _probe(self, states: list[DraftState], budget: Budget) -> dict[DraftState, list[Node]]:
        """Now and then, expand one root although that does not pay, to learn whether the model has become useful."""
        cheapest = min(states, key=lambda state: state.lag, default=None)
        if 1 - budget.min_path_prob([]) < budget.pass_price(1):  # At this load not even a perfect drafter would pay.
            return {}
        return {cheapest: [cheapest.draft.root]} if cheapest and budget.may_probe(cheapest.lag) else {}

    def _branch(self, state: DraftState, node: Node, logits: Logits) -> None:
        """Give `node` its children, from the model's logits [vocabulary] after it."""
        if node.forced:
            return
        tokens, probs = state.context.sampler.guess(logits, node.path, self._width, _INVERSE_TEMPERATURE)
        self._estimator.add(state.context, state.draft, node, dict(zip(tokens, probs, strict=True)))
        if tokens:
            node.top1 = tokens[0]


class SampledChainDrafter(TreeDrafter):
    """A chain of sampled tokens, for rejection sampling.

    Whether a token is verified must not depend on which token it is, or the output would be biased. So all tokens
    share one acceptance rate, and tokens that a grammar forces are not added, since they depend on those before them.
    """

    takes_forced = False

    def __init__(self, model: DraftModelRunner) -> None:
        super().__init__(model, width=1, lookup=None)
        self._rate = AcceptanceRate(0.7, RateCorrection())

    def _branch(self, state: DraftState, node: Node, logits: Logits) -> None:
        sampler = state.context.sampler
        for token in sampler.guess(logits, node.path, 1, _INVERSE_TEMPERATURE)[0]:
            child = state.draft.add(node, token, self._rate)
            child.probs = sampler.probabilities(logits, node.path) if sampler.temperature else None
            node.top1 = token
