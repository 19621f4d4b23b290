"""The two n-gram indexes of lookup: one over a request's own tokens, and a bounded one over earlier requests' tokens.

Both are keyed by the hash of an n-gram, so indexing runs inside `zip` and `map` and keeps no tuple for any token.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import count
from typing import NamedTuple

import numpy as np

MEMORY_TOKENS = 2**19
"""How many tokens of earlier requests are remembered. They take 22 MiB with their index."""

# Matches are sorted into bins that start at these lengths.
_BIN_STARTS = (1, 2, 3, 4, 6, 9, 16)
STRENGTHS, LONGEST_MATCH = len(_BIN_STARTS), _BIN_STARTS[-1]
_STRENGTH_OF_LENGTH = [bisect_right(_BIN_STARTS, length) - 1 for length in range(LONGEST_MATCH + 1)]

_OWN_LENGTHS = (8, 4, 3, 2, 1)
_REMEMBERED_LENGTHS = (16, 8, 4, 2)
_SLOTS_PER_TOKEN = 2 * len(_REMEMBERED_LENGTHS)
_NO_TOKEN = -1


class Match(NamedTuple):
    token: int
    strength: int
    """The match's bin, from 0 to STRENGTHS - 1. A longer match has a higher one."""
    remembered: bool = False
    """True if the match is in the text of an earlier request."""


class NgramIndex:
    """Records where each short n-gram last occurred in a list of tokens, which may grow between calls."""

    def __init__(self, tokens: list[int]) -> None:
        self._tokens = tokens
        self._next_position: dict[int, int] = {}
        self._indexed = 0

    def find(self, path: Sequence[int]) -> Match | None:
        """The token that followed the longest earlier match of the ending of the tokens with `path` appended."""
        tokens = self._tokens
        if self._indexed < len(tokens):
            self._index_new_tokens()
        ending = last_tokens(tokens, path)
        for length in _OWN_LENGTHS:
            if position := self._next_position.get(hash(ending[-length:])):
                return Match(tokens[position], _STRENGTH_OF_LENGTH[_match_length(tokens, position, ending)])
        return None

    def _index_new_tokens(self) -> None:
        tokens, next_position = self._tokens, self._next_position
        if len(tokens) - self._indexed > _OWN_LENGTHS[0]:
            for length in _OWN_LENGTHS:
                first = max(self._indexed, length)
                next_position.update(zip(_hashes(tokens[first - length : -1], length), count(first)))
        else:  # For the few tokens of one step, a loop is faster than setting up the iterators.
            for position in range(max(1, self._indexed), len(tokens)):
                before = tuple(tokens[max(0, position - _OWN_LENGTHS[0]) : position])
                for length in _OWN_LENGTHS:
                    if length <= position:
                        next_position[hash(before[-length:])] = position
        self._indexed = len(tokens)


class NgramMemory:
    """The latest `capacity` tokens of whole texts, in a ring buffer, with a hash table of where n-grams last occurred.

    Nothing is ever deleted from the table. A slot may have been taken by another n-gram, or point to text that has been
    overwritten, so each hit is checked against the text. A search reads four slots, however much is stored.
    Each text has an owner, which is a number, and only a search for the same owner finds it.
    """

    def __init__(self, capacity: int = MEMORY_TOKENS) -> None:
        # These are memory views because reading one element of a NumPy array takes several times as long.
        self._text = np.full(capacity + 2, _NO_TOKEN, np.int32).data
        self._next_position = np.zeros(_SLOTS_PER_TOKEN * capacity, np.int32).data
        self._owners = np.zeros(capacity + 2, np.int64).data
        self._capacity = capacity
        self._end = 0

    def add(self, tokens: Sequence[int], owner: int = 0) -> None:
        """Store a text in place of the oldest. `_NO_TOKEN` on both sides keeps a match from running into another."""
        tokens = tokens[-self._capacity :]
        start = self._end + 1 if self._end + len(tokens) <= self._capacity else 1
        self._end = start + len(tokens)
        text, next_position = np.asarray(self._text), np.asarray(self._next_position)
        text[start : self._end], text[self._end] = tokens, _NO_TOKEN
        np.asarray(self._owners)[start : self._end] = owner
        for length in _REMEMBERED_LENGTHS:
            slots = (np.fromiter(_hashes(tokens[:-1], length), np.int64) ^ owner) % len(next_position)
            np.put(next_position, slots, np.arange(start + length, self._end))

    def find(self, ending: tuple[int, ...], owner: int = 0) -> Match | None:
        """The token that followed the longest match of `ending`, which is a result of `last_tokens`."""
        text, next_position = self._text, self._next_position
        for length in _REMEMBERED_LENGTHS:
            position = next_position[(hash(ending[-length:]) ^ owner) % len(next_position)]
            is_own = position and text[position] != _NO_TOKEN and self._owners[position] == owner
            if is_own and (found := _match_length(text, position, ending)) >= length:
                return Match(text[position], _STRENGTH_OF_LENGTH[found], True)
        return None


def last_tokens(tokens: Sequence[int], path: Sequence[int]) -> tuple[int, ...]:
    """The last `LONGEST_MATCH` tokens of `tokens` with `path` appended."""
    return (*tokens[-LONGEST_MATCH:], *path)[-LONGEST_MATCH:]


def _hashes(tokens: Sequence[int], length: int) -> Iterator[int]:
    """The hash of each n-gram of this length, in order."""
    return map(hash, zip(*(tokens[offset:] for offset in range(length)), strict=False))


def _match_length(text: Sequence[int], position: int, ending: tuple[int, ...]) -> int:
    """How many of the tokens just before `position` are the same as the last tokens of `ending`."""
    length = 0
    for token in reversed(ending):
        if length == position or text[position - 1 - length] != token:
            break
        length += 1
    return length
