"""A pass's rows as one array of integers, padded to a few sizes so that one graph can serve many passes."""

from bisect import bisect_left
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from foredraft.ops.rows import Rows, locate

BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)
"""A longer pass is neither padded nor captured: its arithmetic outlasts the launches."""

_FREE_OUTPUTS = 64  # up to so many rows, logits for all cost no more than logits for one
_LEAST_LISTS = 1 << 14
_MOST_SPLITS, _SPLIT_ROWS, _LEAST_SPLIT_TILES = 16, 1024, 4


class Field(IntEnum):
    """The columns of a row's record. A key's *place* is its index among the keys that the row sees."""

    TOKEN = 0
    POSITION = 1
    WRITTEN = 2
    """Its slot in the whole store, or -1 for padding."""
    TABLE = 3
    TAIL = 4
    """Where its page ids and its tail begin in the lists."""
    PREFIX = 5
    LENGTH = 6
    """Of the prefix and the tail together."""
    SHARED = 7
    """How many places it reads with its company. It reads the rest alone."""
    COMPANY = 8
    """For the first of some adjacent rows of one sequence, their number. Otherwise 0."""
    SPAN = 9
    """How many shared places there are in a split."""


@dataclass(frozen=True)
class Tiling:
    """How attention divides its work."""

    company: int
    """The most rows that read a prefix together."""
    keys: int
    """In a tile."""
    split: bool
    """Whether several programs may share out a long prefix, which rounds otherwise than one program would."""

    def splits(self, rows: int) -> int:
        return max(1, min(_MOST_SPLITS, _SPLIT_ROWS // rows)) if self.split else 1


@dataclass(frozen=True)
class Sizes:
    """Of the three parts of the array: the records, the rows that ask for logits, and the lists."""

    rows: int
    outputs: int
    lists: int

    @property
    def starts(self) -> tuple[int, int]:
        """Of the last two. Triton would compile a kernel again for a pointer that is not aligned."""
        outputs = _round_up(self.rows * len(Field), 4)
        return outputs, outputs + _round_up(self.outputs, 4)


def bucket(count: int) -> int:
    return count if count > BUCKETS[-1] else BUCKETS[bisect_left(BUCKETS, count)]


def lay_out(rows: Rows, tiling: Tiling) -> tuple[Sizes, NDArray[np.int32]]:
    """The array ends with the last entry of the lists, which may be well short of their size."""
    count, padded = len(rows), bucket(len(rows))
    lists: list[int] = []
    tables: list[int] = []
    ancestor_slots: list[int] = []
    for starts, parts in ((tables, rows.tables), (ancestor_slots, rows.ancestor_slots)):
        for part in parts:
            starts.append(len(lists))
            lists += part
    room = _LEAST_LISTS
    while room < len(lists):
        room *= 4
    sizes = Sizes(padded, max(bucket(len(rows.outputs)), padded if padded <= _FREE_OUTPUTS else 0), room)

    outputs_start, lists_start = sizes.starts
    array = np.zeros(lists_start + len(lists), np.int32)
    array[outputs_start:][: len(rows.outputs)] = rows.outputs
    array[lists_start:] = lists
    records = array[: padded * len(Field)].reshape(padded, -1)
    records[:, Field.WRITTEN], records[:, Field.SPAN] = -1, tiling.keys

    field = records[:count].T
    field[Field.TOKEN], field[Field.POSITION] = rows.tokens, rows.positions
    field[Field.WRITTEN] = [locate(rows.tables[of], slot) for of, slot in zip(rows.sequences, rows.slots, strict=True)]
    field[Field.TABLE], field[Field.TAIL] = [tables[of] for of in rows.sequences], ancestor_slots
    field[Field.PREFIX] = rows.prefixes
    field[Field.LENGTH] = field[Field.PREFIX] + [len(tail) for tail in rows.ancestor_slots]
    # A tile that holds any of a tail is the row's own, so that tiles lie where they would in a plain step.
    prefixes = field[Field.PREFIX]
    field[Field.SHARED] = np.where(field[Field.LENGTH] > prefixes, prefixes - prefixes % tiling.keys, prefixes)
    _form_companies(field, rows.sequences, tiling, tiling.splits(padded))
    return sizes, array


def _form_companies(field: NDArray[np.int32], sequences: list[int], tiling: Tiling, splits: int) -> None:
    firsts: list[int] = []
    for row, sequence in enumerate(sequences):
        if not firsts or sequence != sequences[firsts[-1]] or row - firsts[-1] == tiling.company:
            firsts.append(row)
    if firsts:
        field[Field.COMPANY, firsts] = counts = np.diff([*firsts, len(sequences)])
        tiles = -(-np.maximum.reduceat(field[Field.SHARED], firsts) // (splits * tiling.keys))
        field[Field.SPAN] = np.repeat(np.maximum(tiles, _LEAST_SPLIT_TILES) * tiling.keys, counts)


def _round_up(count: int, multiple: int) -> int:
    return count + -count % multiple
