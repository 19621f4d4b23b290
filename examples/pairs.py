"""A drafter with no model: it guesses what has most often followed the last two tokens of this text."""

from collections import Counter, defaultdict

from foredraft.drafters.acceptance import AcceptanceRate, RateCorrection
from foredraft.drafters.base import Budget, Context, Drafter
from foredraft.drafters.draft import Draft

_WINDOW = 512  # tokens, counted anew at each step


class PairDrafter(Drafter):
    def __init__(self) -> None:
        # How often the commonest follower and the runner-up are right. The engine corrects these first estimates.
        form = RateCorrection()
        self._rates = AcceptanceRate(0.4, form), AcceptanceRate(0.1, form)

    def propose(self, drafts: dict[Context, Draft], budget: Budget) -> None:
        min_path_prob = budget.min_path_prob(list(drafts.values()))
        for context, draft in drafts.items():
            text = context.tokens[-_WINDOW:]
            followers: defaultdict[tuple[int, ...], Counter[int]] = defaultdict(Counter)
            for first, second, third in zip(text, text[1:], text[2:], strict=False):
                followers[first, second][third] += 1

            node = draft.root
            while node.path_prob >= min_path_prob and len(node.path) < draft.max_depth:
                pair = (*text[-2:], *node.path)[-2:]
                ranked = [token for token, _ in followers[pair].most_common(len(self._rates))]
                if not ranked:
                    break
                draft_nodes = [draft.add(node, token, rate) for token, rate in zip(ranked, self._rates, strict=False)]
                node = draft_nodes[0]
