"""The few tokens whose logits a request's settings change, in an array that a GPU can take as it is."""

import copy
from collections.abc import Collection, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from foredraft.ops.arrays import Floats

_TOKEN, _TIMES, _BIAS, _FLAGS = range(4)
_IN_PROMPT, _STOPS = 1, 2


class Edits:
    def __init__(self, prompt: Sequence[int], biases: Mapping[int, float], stop_tokens: Collection[int]) -> None:
        self._places = {token: place for place, token in enumerate({*prompt, *biases, *stop_tokens})}
        self._room = np.zeros((len(self._places), 4), np.float32)
        self.entries: Floats = self._room
        """[tokens, 4]: a token, how often the reply has it, its bias, and 1 if it is in the prompt + 2 if it stops."""
        if self._places:
            self.entries[:, _TOKEN] = list(self._places)
            for column, tokens, values in (
                (_BIAS, biases, list(biases.values())),
                (_FLAGS, set(prompt), _IN_PROMPT),
                (_FLAGS, stop_tokens, _STOPS),
            ):
                self.entries[[self._places[token] for token in tokens], column] += values

    def count(self, token: int) -> None:
        """Note one more occurrence of a token in the reply."""
        place = self._places.setdefault(token, len(self._places))
        if place == len(self._room):
            self._room = np.concatenate([self._room, np.zeros((place + 64, 4), np.float32)])
        if place == len(self.entries):
            self.entries = self._room[: place + 1]
            self.entries[place, _TOKEN] = token
        self.entries[place, _TIMES] += 1

    def after(self, tokens: Sequence[int]) -> "Edits":
        """A copy that has also counted these tokens."""
        other = copy.copy(self)
        other._places, other._room = self._places.copy(), self._room.copy()
        other.entries = other._room[: len(other._places)]
        for token in tokens:
            other.count(token)
        return other

    def repeated(self) -> tuple[NDArray[np.intp], Floats]:
        """The tokens that are in the prompt or the reply, and how often the reply has each."""
        entries = self.entries
        entries = entries[(entries[:, _TIMES] > 0) | (entries[:, _FLAGS] % _STOPS == _IN_PROMPT)]
        return entries[:, _TOKEN].astype(np.intp), entries[:, _TIMES]
