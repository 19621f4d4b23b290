"""Prompt lookup (Saxena, 2023): draft the tokens that followed the last occurrence of the text's ending.

The text of earlier requests is searched too, as in SuffixDecoding (Oliaro et al., arXiv 2411.04975).
"""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

from foredraft.drafters.acceptance import AcceptanceRate, RateCorrection
from foredraft.drafters.base import Budget, Context, Drafter, FinishedText
from foredraft.drafters.draft import Draft, Node
from foredraft.drafters.lookup.ngrams import STRENGTHS, Match, NgramIndex, NgramMemory, last_tokens

# The prior acceptance rate of each strength of match, in the request's own text and in that of earlier requests.
_OWN_PRIORS = (0.15, 0.33, 0.5, 0.6, 0.7, 0.8, 0.9)
_REMEMBERED_PRIORS = (0.05, 0.15, 0.3, 0.4, 0.55, 0.7, 0.85)


class LookupDrafter(Drafter):
    """Drafts by lookup in each sequence's own text, and in the texts of its scope that `remember_text` was given."""

    def __init__(self) -> None:
        self._indexes: WeakKeyDictionary[Context, NgramIndex] = WeakKeyDictionary()
        self._memory: NgramMemory | None = None
        self._own_rates, self._remembered_rates = _rates(_OWN_PRIORS), _rates(_REMEMBERED_PRIORS)

    def propose(self, drafts: dict[Context, Draft], budget: Budget) -> None:
        min_path_prob = budget.min_path_prob(list(drafts.values()))
        for context, draft in drafts.items():
            self.extend(context, draft, draft.root, min_path_prob)

    def remember_text(self, tokens: FinishedText) -> None:
        self._memory = self._memory or NgramMemory()
        self._memory.add(tokens, hash(tokens.scope))

    def forget(self) -> None:
        self._memory = None

    def find(self, context: Context, path: Sequence[int]) -> Match | None:
        """The token that lookup would draft after these draft tokens, if any.

        A match in an earlier request is taken only if it is longer than the sequence's own, and more often accepted.
        """
        if not (index := self._indexes.get(context)):
            index = self._indexes[context] = NgramIndex(context.tokens)
        own = index.find(path)
        if not (self._memory and context.reuses_prefix) or (own and own.strength == STRENGTHS - 1):
            return own
        other = self._memory.find(last_tokens(context.tokens, path), hash(context.scope))
        if not (own and other):
            return own or other
        is_better = other.strength > own.strength and self._rate(other).accept_prob > self._rate(own).accept_prob
        return other if is_better else own

    def extend(self, context: Context, draft: Draft, node: Node, min_path_prob: float) -> None:
        """Add a chain of draft tokens after a leaf. It ends with the first that is less likely than `min_path_prob`."""
        while node.path_prob >= min_path_prob and len(node.path) < draft.max_depth:
            if node.forced:
                node = node.forced
            elif match := self.find(context, node.path):
                parent, node = node, draft.add(node, match.token, self._rate(match))
                parent.match = None if node.forbidden else match
            else:
                return

    def _rate(self, match: Match) -> AcceptanceRate:
        return (self._remembered_rates if match.remembered else self._own_rates)[match.strength]


class DrafterWithLookup(Drafter):
    """The base class of drafters that can merge lookup's draft tokens with those of a model."""

    _lookup: LookupDrafter | None

    def remember_text(self, tokens: FinishedText) -> None:
        if self._lookup:
            self._lookup.remember_text(tokens)

    def forget(self) -> None:
        if self._lookup:
            self._lookup.forget()


def _rates(priors: Sequence[float]) -> list[AcceptanceRate]:
    correction = RateCorrection()
    return [AcceptanceRate(prior, correction) for prior in priors]
