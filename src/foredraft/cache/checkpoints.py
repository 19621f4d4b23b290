"""Where a model with windows or recurrent states can resume, and which of those places goes when memory is short.

Regular checkpoints lie about a sixteenth of the prompt apart. So a prompt that shares 12,000 tokens with an earlier one
reuses 11,264 of them, and the next such prompt reuses all. With room for 32 checkpoints, chats that take turns reuse
about 90% of what a dense model would if there are 30 of them, 60% if there are 40, and 27% if there are 60
(tests/engine/test_transient.py).
"""

import random
from collections.abc import Sequence
from dataclasses import dataclass

HEADER_TOKENS = 16
"""A chat template adds at most this many tokens after the last message, to begin the reply."""

# How likely a request is to resume from a checkpoint: where the next one is expected to, and anywhere else.
EXPECTED, POSSIBLE = 1.0, 1 / 16

_INTERVALS, _SHORTEST_INTERVAL, _LONGEST_INTERVAL = 16, 256, 2048
_CANDIDATES = 64  # An eviction compares so many checkpoints, however many there are.
_PATIENCE = 4  # A checkpoint's worth halves after so many requests for each checkpoint that is kept.
_MOST_LUCK = 3


def regular_lengths(tokens: int, reach: int) -> range:
    """The places at intervals through a prompt. They are far enough apart to keep at most half of a windowed layer."""
    interval = min(max(1 << (tokens // _INTERVALS).bit_length(), _SHORTEST_INTERVAL), _LONGEST_INTERVAL)
    return range(0, tokens, max(interval, 2 * reach))


@dataclass(eq=False)
class Checkpoint:
    pages: Sequence[int]
    """The pages that a sequence needs in order to resume after the last of them."""
    length: int
    previous: "Checkpoint | None"
    """The one before it in its text."""
    chance: float
    ends_reply: bool
    luck: float
    used: int = 0
    """The number of the last request that made it or passed it."""


class Checkpoints(dict[int, Checkpoint]):
    """Each is kept under its last page.

    Its worth is the tokens that it saves over the one before it, times its chance, and falls with its age. So a long
    prompt's checkpoints thin out evenly. Each chat also draws a factor at random, and keeps it while it finds its
    checkpoints. If the oldest always went, chats that take turns would each lose theirs just before they needed it.
    """

    def __init__(self) -> None:
        super().__init__()
        self.reply_chance = EXPECTED / 2
        """That of a checkpoint after a reply. It is learnt, since many templates rewrite a reply in the next turn."""
        self._requests = 0
        self._random = random.Random(0)

    def add(self, checkpoint: Checkpoint) -> None:
        self[checkpoint.pages[-1]], checkpoint.used = checkpoint, self._requests

    def resume(self, pages: Sequence[int]) -> tuple[Checkpoint | None, float]:
        """Note that a request starts after these pages. Returns the last checkpoint among them, and its luck."""
        self._requests += 1
        passed, luck = [self[page] for page in pages if page in self], _MOST_LUCK ** self._random.random()
        if (last := passed[-1] if passed else None) and last.chance > POSSIBLE:  # A chat goes on.
            self.reply_chance += ((EXPECTED if last.ends_reply else POSSIBLE) - self.reply_chance) / 4
            luck = last.luck
        for checkpoint in passed:
            checkpoint.used, checkpoint.chance = self._requests, POSSIBLE
        return last, luck

    def choose_victim(self) -> int:
        """The page of one that should go. The requests that it would have served fall to the one before it."""
        candidates = self._random.sample(list(self.values()), min(len(self), _CANDIDATES))
        victim = min(candidates, key=self._worth)
        if victim.previous:
            victim.previous.chance = max(victim.previous.chance, victim.chance)
        return victim.pages[-1]

    def _worth(self, checkpoint: Checkpoint) -> float:
        while (previous := checkpoint.previous) and self.get(previous.pages[-1]) is not previous:
            checkpoint.previous = previous.previous
        saved = checkpoint.length - (previous.length if previous else 0)
        return saved * checkpoint.chance * checkpoint.luck / (_PATIENCE * len(self) + self._requests - checkpoint.used)
