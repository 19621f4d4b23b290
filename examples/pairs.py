"""A drafter with no model: it guesses what has most often followed the last two tokens of this text."""

from collections import Counter, defaultdict

from foredraft.drafters.base import Budget, Context, Drafter
from foredraft.drafters.draft import Draft
from foredraft.drafters.hit_rates import Form, HitRate

_WINDOW = 512  # tokens, counted anew at each step


class PairDrafter(Drafter):
    def __init__(self) -> None:
        # How often the commonest follower and the runner-up are right. The engine corrects these first estimates.
        form = Form()
        self._rates = HitRate(0.4, form), HitRate(0.1, form)

    def propose(self, drafts: dict[Context, Draft], budget: Budget) -> None:
        bar = budget.bar(list(drafts.values()))
        for context, draft in drafts.items():
            text = context.tokens[-_WINDOW:]
            followers: defaultdict[tuple[int, ...], Counter[int]] = defaultdict(Counter)
            for first, second, third in zip(text, text[1:], text[2:], strict=False):
                followers[first, second][third] += 1

            node = draft.root
            while node.score >= bar and len(node.path) < draft.max_depth:
                pair = (*text[-2:], *node.path)[-2:]
                ranked = [token for token, _ in followers[pair].most_common(len(self._rates))]
                if not ranked:
                    break
                guesses = [draft.add(node, token, rate) for token, rate in zip(ranked, self._rates, strict=False)]
                node = guesses[0]
