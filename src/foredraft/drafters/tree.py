"""A small model grows each draft best first, for as long as another of its passes is worth the time.

A chain is the tree of width 1. With lookup, both sources' guesses share one tree.
"""

from collections.abc import Sequence

from foredraft.drafters.acceptance import AcceptanceRate, Average, RateCorrection
from foredraft.drafters.base import Budget, Context, Drafter
from foredraft.drafters.draft import Draft, Node
from foredraft.drafters.estimator import AcceptanceEstimator
from foredraft.drafters.lookup import LookupDrafter
from foredraft.drafters.small_model import DraftModelRunner, DraftState
from foredraft.ops.logits import Logits

# The target's choice is surer than the small model's softmax, since all that it takes is to be the argmax.
_INVERSE_TEMPERATURE = 1.5


class TreeDrafter(Drafter):
    def __init__(self, model: DraftModelRunner, *, width: int, lookup: LookupDrafter | None) -> None:
        self._model = model
        self._width = width
        self._lookup = lookup
        self._judge = AcceptanceEstimator(lookup, RateCorrection())
        self._accuracy = Average(0.7, weight=3, window=48)  # of the model's first guess

    @property
    def accuracy(self) -> float:
        return self._accuracy.value

    def read_prompts(self, contexts: Sequence[Context], budget: Budget) -> None:
        """Keep up with the target while drafting pays. Otherwise a prompt is read only if it comes to be needed."""
        if self._promise(1.0, budget.min_path_prob([])) >= budget.pass_price(1):
            for context in filter(self._fits, contexts):
                self._model.catch_up(context, min(context.table.num_computed_tokens, len(context.tokens) - 1))

    def propose(self, drafts: dict[Context, Draft], budget: Budget) -> None:
        if self._lookup:
            self._lookup.propose(drafts, budget)
        readings = [DraftState(context, draft) for context, draft in drafts.items() if self._fits(context)]
        everything = list(drafts.values())
        nodes = self._choose(readings, budget.min_path_prob(everything), budget) or self._probe(readings, budget)
        while nodes:
            logits = iter(self._model.read(nodes, budget))
            read = [(reading, node, next(logits)) for reading, own in nodes.items() for node in own]
            for reading, node, row in read:
                reading.context.sampler.expect(row, len(node.path), self._width, _INVERSE_TEMPERATURE)
            for reading, node, row in read:
                self._branch(reading, node, row)
            if self._lookup:
                min_path_prob = budget.min_path_prob(everything)
                for reading in nodes:
                    for node in reading.draft.best():
                        if not node.children and node not in reading.slots:
                            self._lookup.extend(reading.context, reading.draft, node, min_path_prob)
            nodes = self._choose(readings, budget.min_path_prob(everything), budget)

    def learn(self, draft: Draft, tokens: Sequence[int]) -> None:
        draft.learn(tokens)
        for node, token in draft.follow(tokens):
            if node.top1 is not None:
                self._accuracy.add(node.top1 == token)

    def _fits(self, context: Context) -> bool:
        return len(context.tokens) < self._model.context_limit

    def _promise(self, path_prob: float, min_path_prob: float) -> float:
        """What reading a node should add to the tokens kept, beyond what the rows would otherwise bring.

        The model is sure of some guesses and unsure of others, and only those above the bar will get a row.
        """
        mean = self._accuracy.value
        spread = 0.9 * min(mean, 1 - mean)
        return (
            max(0, path_prob * (mean + spread) - min_path_prob) + max(0, path_prob * (mean - spread) - min_path_prob)
        ) / 2

    def _choose(self, readings: list[DraftState], min_path_prob: float, budget: Budget) -> dict[DraftState, list[Node]]:
        """The nodes for the next pass, or none if no pass would pay."""
        candidates = [(reading, node) for reading in readings for node in self._unread(reading)]
        candidates.sort(key=lambda candidate: -candidate[1].path_prob)
        count, best_profit, promise, rows = 0, 0.0, 0.0, 0.0
        for taken, (reading, node) in enumerate(candidates, 1):
            promise += self._promise(node.path_prob, min_path_prob)
            # A neglected context is paid for over the steps to come. Near a reply's end, the depth counts those.
            rows += 1 if node.parent else 1 + reading.lag / reading.draft.max_depth
            if (profit := promise - budget.pass_price(rows)) >= best_profit:
                count, best_profit = taken, profit
        chosen: dict[DraftState, list[Node]] = {}
        for reading, node in candidates[:count]:
            chosen.setdefault(reading, []).append(node)
        return chosen

    def _unread(self, reading: DraftState) -> list[Node]:
        """The nodes whose children could still earn a row, best first."""
        draft = reading.draft
        depth = min(draft.max_depth, self._model.context_limit - len(reading.context.tokens))
        nodes = [draft.root, *draft.best()][: draft.max_rows]
        return [node for node in nodes if node not in reading.slots and len(node.path) < depth][: reading.free_slots]

    def _probe(self, readings: list[DraftState], budget: Budget) -> dict[DraftState, list[Node]]:
        cheapest = min(readings, key=lambda reading: reading.lag, default=None)
        if 1 - budget.min_path_prob([]) < budget.pass_price(1):  # at this load not even a perfect drafter would pay
            return {}
        return {cheapest: [cheapest.draft.root]} if cheapest and budget.may_probe(cheapest.lag) else {}

    def _branch(self, reading: DraftState, node: Node, logits: Logits) -> None:
        if node.forced:
            return
        tokens, probs = reading.context.sampler.guess(logits, node.path, self._width, _INVERSE_TEMPERATURE)
        self._judge.add(reading.context, reading.draft, node, dict(zip(tokens, probs, strict=True)))
        if tokens:
            node.top1 = tokens[0]


class SampledChainDrafter(TreeDrafter):
    """A chain for rejection sampling. No token's score depends on the token: pruning by it would bias the output."""

    takes_forced = False  # whether any follow depends on the token

    def __init__(self, model: DraftModelRunner) -> None:
        super().__init__(model, width=1, lookup=None)
        self._rate = AcceptanceRate(0.7, RateCorrection())

    def _branch(self, reading: DraftState, node: Node, logits: Logits) -> None:
        sampler = reading.context.sampler
        for token in sampler.guess(logits, node.path, 1, _INVERSE_TEMPERATURE)[0]:
            child = reading.draft.add(node, token, self._rate)
            child.probs = sampler.probabilities(logits, node.path) if sampler.temperature else None
            node.top1 = token
