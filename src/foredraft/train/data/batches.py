"""Chooses the anchors of each training step, and deals them to lanes.

An anchor is the position of a reply's token from which a block is drafted. A lane is one row of a packed batch. It has
a fixed number of anchors, which come from one reply or from several. The order depends only on the seed, so the number
of batches taken is enough to resume it.
"""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

from foredraft.train.data.corpus import Entry

# The anchors of a lane share the cost of its context, and more lanes make a batch more varied. Both grow as the square
# root of the batch, with this many anchors in a lane for each lane. Twice as many made a step 5% faster, but the
# drafter then needed a sixth more steps.
_ASPECT = 11
_SORTED_BATCHES = 32  # The lanes of so many batches are sorted by length, so that little of a batch is padding.
_FEWEST_TOKENS = 10  # A lane has room for the longest text, and for at least this many tokens for each anchor.


@dataclass(frozen=True, slots=True)
class Piece:
    """Some anchors of one reply. Each is a position in the entry's tokens that has a token after it."""

    entry: Entry
    anchors: range


Lane = list[Piece]


class Batches:
    """An endless sequence of shuffled epochs. In each, every reply token but the last is an anchor exactly once."""

    def __init__(self, entries: Sequence[Entry], blocks: int, seed: str) -> None:
        """A batch has room for about `blocks` anchors."""
        self.epoch_anchors = sum(max(0, entry.reply_length - 1) for entry in entries)
        blocks = min(blocks, self.epoch_anchors)
        self.lanes = max(1, round(math.sqrt(blocks / _ASPECT)))
        self.lane_anchors = math.ceil(blocks / self.lanes)
        self._entries = [entry for entry in entries if entry.reply_length > 1]
        self._seed = seed
        self._epoch = lru_cache(2)(self._shuffle)
        self._lanes = [*self._whole_lanes(), *self._shared_lanes()]

    def __len__(self) -> int:
        """The number of batches in an epoch."""
        return math.ceil(len(self._lanes) / self.lanes)

    def __getitem__(self, number: int) -> list[Lane]:
        epoch, place = divmod(number, len(self))
        return self._epoch(epoch)[place]

    def anchors(self, number: int) -> int:
        return sum(len(piece.anchors) for lane in self[number] for piece in lane)

    def _whole_lanes(self) -> Iterator[Lane]:
        """The end of a long reply fills lanes of its own. They are interleaved, so that their blocks overlap less."""
        for entry in self._entries:
            count, rest = divmod(entry.reply_length - 1, self.lane_anchors)
            for part in range(count):
                yield [Piece(entry, range(entry.reply_start + rest + part, entry.length - 1, count))]

    def _shared_lanes(self) -> Iterator[Lane]:
        """The anchors that remain are each reply's first, which have the shortest contexts."""
        most_tokens = max(_FEWEST_TOKENS * self.lane_anchors, *(entry.length for entry in self._entries))
        lane: Lane = []
        free = self.lane_anchors
        for entry in random.Random(self._seed).sample(self._entries, len(self._entries)):
            rest = range(entry.reply_start, entry.reply_start + (entry.reply_length - 1) % self.lane_anchors)
            while rest:
                if not free or _length(lane) + rest[:free].stop > most_tokens:
                    yield lane
                    lane, free = [], self.lane_anchors
                lane.append(Piece(entry, rest[:free]))
                rest, free = rest[free:], free - len(rest[:free])
        if lane:
            yield lane

    def _shuffle(self, epoch: int) -> list[list[Lane]]:
        generator, batches = random.Random(f"{self._seed} {epoch}"), []
        lanes, window = generator.sample(self._lanes, len(self._lanes)), _SORTED_BATCHES * self.lanes
        for first in range(0, len(lanes), window):
            alike = sorted(lanes[first : first + window], key=_length, reverse=True)
            batches += [alike[start : start + self.lanes] for start in range(0, len(alike), self.lanes)]
        return generator.sample(batches, len(batches))


def _length(lane: Lane) -> int:
    """The number of tokens up to the last anchor of each piece."""
    return sum(piece.anchors[-1] + 1 for piece in lane)
