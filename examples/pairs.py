"""A drafter with no model. It drafts the tokens that have most often followed the last two tokens of the text."""

from collections import Counter, defaultdict

from foredraft.drafters.acceptance import AcceptanceRate, RateCorrection
from foredraft.drafters.base import Budget, Context, Drafter
from foredraft.drafters.draft import Draft

_WINDOW = 512  # Pairs are counted afresh at each step, over this many of the latest tokens.


class PairDrafter(Drafter):
    def __init__(self) -> None:
        # First estimates of how often the two commonest followers are accepted. The engine corrects them as it runs.
        correction = RateCorrection()
        self._rates = AcceptanceRate(0.4, correction), AcceptanceRate(0.1, correction)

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
                children = [draft.add(node, token, rate) for token, rate in zip(ranked, self._rates, strict=False)]
                node = children[0]
