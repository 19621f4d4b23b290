"""Prompt lookup (Saxena, 2023): draft the tokens that followed the last occurrence of the text's ending."""

from bisect import bisect_right
from collections.abc import Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

from foredraft.drafters.acceptance import AcceptanceRate, RateCorrection
from foredraft.drafters.base import Budget, Context, Drafter
from foredraft.drafters.draft import Draft, Node

_INDEXED_LENGTHS = (8, 4, 3, 2, 1)
# Matches are sorted into bins that start at these lengths. Each bin has its own acceptance rate, with this prior.
_LENGTHS = (1, 2, 3, 4, 6, 9, 16)
_PRIORS = (0.15, 0.33, 0.5, 0.6, 0.7, 0.8, 0.9)
STRENGTHS = len(_LENGTHS)


class Match(NamedTuple):
    token: int
    strength: int
    """The match's bin, from 0 to STRENGTHS - 1. A longer match has a higher one."""


class NgramIndex:
    """Records where each short n-gram last occurred in a list of tokens, which may grow between calls."""

    def __init__(self, tokens: list[int]) -> None:
        self._tokens = tokens
        self._next_position: dict[tuple[int, ...], int] = {}
        self._indexed = 0

    def find(self, path: Sequence[int]) -> Match | None:
        """The token that followed the longest earlier match of the ending of the tokens with `path` appended."""
        tokens = self._tokens
        for position in range(self._indexed, len(tokens)):
            for length in _INDEXED_LENGTHS:
                if length <= position:
                    self._next_position[tuple(tokens[position - length : position])] = position
        self._indexed = len(tokens)

        ending = (*tokens[-_LENGTHS[-1] :], *path)[-_LENGTHS[-1] :]
        for length in _INDEXED_LENGTHS:
            if length <= len(ending) and (position := self._next_position.get(ending[-length:], 0)):
                while length < min(len(ending), position) and tokens[position - length - 1] == ending[-length - 1]:
                    length += 1
                return Match(tokens[position], bisect_right(_LENGTHS, length) - 1)
        return None


class LookupDrafter(Drafter):
    """Drafts by prompt lookup. Each sequence has its own index, so its speed reveals nothing of another's text."""

    def __init__(self) -> None:
        self._indexes: WeakKeyDictionary[Context, NgramIndex] = WeakKeyDictionary()
        correction = RateCorrection()
        self._rates = [AcceptanceRate(prior, correction) for prior in _PRIORS]

    def propose(self, drafts: dict[Context, Draft], budget: Budget) -> None:
        min_path_prob = budget.min_path_prob(list(drafts.values()))
        for context, draft in drafts.items():
            self.extend(context, draft, draft.root, min_path_prob)

    def find(self, context: Context, node: Node) -> Match | None:
        """The token that lookup would draft after `node`, if any."""
        if context not in self._indexes:
            self._indexes[context] = NgramIndex(context.tokens)
        return self._indexes[context].find(node.path)

    def extend(self, context: Context, draft: Draft, node: Node, min_path_prob: float) -> None:
        """Add a chain of draft tokens after a leaf. It ends with the first that is less likely than `min_path_prob`."""
        while node.path_prob >= min_path_prob and len(node.path) < draft.max_depth:
            if node.forced:
                node = node.forced
            elif match := self.find(context, node):
                node = draft.add(node, match.token, self._rates[match.strength])
            else:
                return
