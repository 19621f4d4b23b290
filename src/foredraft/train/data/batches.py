"""Chooses the samples and anchors of each training step.

An anchor is the position of a reply's token from which a draft starts. The order depends only on the seed, so one
integer, the cursor, is enough to resume it.
"""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from foredraft.train.data.corpus import Entry, Sample

# Anchors of one sample share the cost of computing its context, but fewer of them make a batch more varied.
_ANCHORS_PER_GROUP = 96


@dataclass(frozen=True)
class AnchoredSample:
    """One item of a batch: a sample, and the anchors in it to train on."""

    sample: Sample
    anchors: torch.Tensor
    """[anchors]: ascending positions in `sample.tokens`. Each lies in the reply and has a token after it."""


class Batches:
    """An endless sequence of shuffled epochs. In each, every reply token but the last is an anchor exactly once."""

    def __init__(self, entries: Sequence[Entry], seed: str) -> None:
        self.epoch_anchors = sum(max(0, entry.reply_length - 1) for entry in entries)
        self._seed = seed
        self._groups = [(entry, part) for entry in entries for part in range(_parts(entry))]
        self._epoch, self._order = -1, self._groups

    def take(self, cursor: int, anchors: int, processes: int, process: int) -> tuple[list[AnchoredSample], int, int]:
        """Deals at least `anchors` anchors to each of the processes, starting at `cursor`.

        Returns this process's batch, the next cursor, and the number of anchors dealt to all processes together.
        """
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
    """Returns the number of interleaved groups into which a reply's anchors are split."""
    return math.ceil((entry.reply_length - 1) / _ANCHORS_PER_GROUP)
