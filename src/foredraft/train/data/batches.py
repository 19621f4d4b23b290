"""Which places in which replies each step trains on. The order follows from the seed, so a number resumes it."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from foredraft.train.data.corpus import Entry, Sample

_ANCHORS_PER_GROUP = 96  # more share the cost of their context, and fewer make a batch more varied


@dataclass(frozen=True)
class AnchoredSample:
    sample: Sample
    anchors: torch.Tensor
    """Positions in the reply, in rising order, that drafts start from. Each has a token after it."""


class Batches:
    """An epoch has each token of each reply as an anchor once."""

    def __init__(self, entries: Sequence[Entry], seed: str) -> None:
        self.epoch_anchors = sum(max(0, entry.reply_length - 1) for entry in entries)
        self._seed = seed
        self._groups = [(entry, part) for entry in entries for part in range(_parts(entry))]
        self._epoch, self._order = -1, self._groups

    def take(self, cursor: int, anchors: int, processes: int, process: int) -> tuple[list[AnchoredSample], int, int]:
        """This process's visits from `cursor` on, the next cursor, and the anchors of all processes together."""
        mine, total = [], 0
        for taker in range(processes):
            taken = 0
            while taken < anchors:
                entry, part = self._at(cursor)
                positions = range(entry.reply_start + part, entry.length - 1, _parts(entry))
                cursor, taken = cursor + 1, taken + len(positions)
                if taker == process:
                    mine.append(AnchoredSample(entry.read(), torch.tensor(positions)))
            total += taken
        return mine, cursor, total

    def _at(self, cursor: int) -> tuple[Entry, int]:
        epoch, place = divmod(cursor, len(self._groups))
        if epoch != self._epoch:
            self._epoch = epoch
            self._order = random.Random(f"{self._seed} {epoch}").sample(self._groups, len(self._groups))
        return self._order[place]


def _parts(entry: Entry) -> int:
    return math.ceil((entry.reply_length - 1) / _ANCHORS_PER_GROUP)
