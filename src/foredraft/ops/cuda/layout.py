"""Describes the rows of a forward pass as one int32 array, which is all that the kernels know about them.

The array is padded to one of a few sizes, so that a CUDA graph that was captured for one pass can replay many others.
It has four sections:

- `records` [rows, len(Field)] describes each row.
- `splits` [splits, len(Split)] lists the pieces of work into which attention over the shared prefixes is divided.
- `outputs` [outputs] lists the rows whose logits are wanted.
- `lists` holds every sequence's page table and then every row's ancestor slots, end to end.
"""

from bisect import bisect_left
from dataclasses import dataclass
from enum import IntEnum
from itertools import accumulate, groupby
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from foredraft.ops.rows import Rows, locate

BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)
"""The row counts to which a pass is padded. A longer pass is not captured, as its arithmetic outlasts the launches."""

_FREE_OUTPUTS = 64  # Up to this many rows, the logits of all rows cost no more than those of one.
_MIN_LIST_ENTRIES = 1 << 14
_MAX_PREFIX_SPLITS = 16  # One prefix is divided into at most this many splits.
_SCRATCH_ROWS = 1024  # Rows times splits of a prefix stays below this, which bounds the memory for partial results.
_PASS_SPLITS = 32  # With a program for each KV head, this many splits fill a GPU.

Array = TypeVar("Array", NDArray[np.int32], torch.Tensor)


class Field(IntEnum):
    """The columns of a row's record. A row attends to its prefix and then to its ancestors, in that order."""

    TOKEN = 0
    POSITION = 1
    SLOT = 2
    """The slot of the whole KV cache to which the row writes, or -1 for a row of padding."""
    PAGE_TABLE = 3
    """The index in `lists` at which the page table of the row's sequence begins."""
    ANCESTORS = 4
    """The index in `lists` at which the row's ancestor slots begin."""
    PREFIX_LENGTH = 5
    """The number of leading slots of its sequence that the row attends to."""
    KV_LENGTH = 6
    """The number of keys that the row attends to: the prefix and the ancestors together."""
    SHARED_LENGTH = 7
    """The number of leading keys that the splits cover for this row. The row reads the remaining keys by itself."""
    SPLIT_LENGTH = 8
    """The number of keys in each split of the row's prefix."""


class Split(IntEnum):
    """The columns of a split, in which some adjacent rows of one sequence attend to a range of its keys together."""

    FIRST_ROW = 0
    ROWS = 1
    """The number of rows. It is 0 in a split that is only padding."""
    INDEX = 2
    """The split covers the keys from INDEX * SPLIT_LENGTH on."""
    END = 3
    """The index after the split's last key."""


@dataclass(frozen=True)
class Tiling:
    """How attention divides its work."""

    rows: int
    """The largest number of rows that read a prefix together."""
    keys: int
    """The number of keys in a tile."""
    split: bool
    """Whether a prefix may be divided among several programs, which changes the rounding of its sums."""

    def splits_per_prefix(self, rows: int) -> int:
        """The largest number of splits that one prefix may have in a pass of this many rows."""
        return max(1, min(_MAX_PREFIX_SPLITS, _SCRATCH_ROWS // rows)) if self.split else 1


@dataclass(frozen=True)
class Sizes:
    """The padded lengths of the array's four sections. Passes of equal sizes share their buffers and their graph."""

    rows: int
    splits: int
    outputs: int
    lists: int

    @property
    def starts(self) -> list[int]:
        """The index at which each section begins. Triton would compile again for a pointer not aligned to 16 bytes."""
        lengths = (self.rows * len(Field), self.splits * len(Split), self.outputs)
        return list(accumulate((length + -length % 4 for length in lengths), initial=0))

    def sections(self, array: Array) -> tuple[Array, Array, Array, Array]:
        """Views of the records, the splits, the outputs and the lists."""
        _, splits, outputs, lists = self.starts
        return (
            array[: self.rows * len(Field)].reshape(self.rows, -1),
            array[splits:outputs].reshape(self.splits, -1),
            array[outputs : outputs + self.outputs],
            array[lists:],
        )


def bucket(count: int) -> int:
    """The size to which `count` rows are padded."""
    return count if count > BUCKETS[-1] else BUCKETS[bisect_left(BUCKETS, count)]


def lay_out(rows: Rows, tiling: Tiling) -> tuple[Sizes, NDArray[np.int32]]:
    """The array stops after the last entry of the lists, so it is usually much shorter than its buffer."""
    count, padded = len(rows), bucket(len(rows))
    entries: list[int] = []
    table_starts: list[int] = []
    ancestor_starts: list[int] = []
    for starts, parts in ((table_starts, rows.tables), (ancestor_starts, rows.ancestor_slots)):
        for part in parts:
            starts.append(len(entries))
            entries += part
    room = _MIN_LIST_ENTRIES
    while room < len(entries):
        room *= 4
    sizes = Sizes(
        rows=padded,
        splits=max(padded, min(_PASS_SPLITS, padded * tiling.splits_per_prefix(padded))),
        outputs=max(bucket(len(rows.outputs)), padded if padded <= _FREE_OUTPUTS else 0),
        lists=room,
    )

    array = np.zeros(sizes.starts[-1] + len(entries), np.int32)
    records, splits, outputs, lists = sizes.sections(array)
    outputs[: len(rows.outputs)] = rows.outputs
    lists[:] = entries
    records[:, Field.SLOT], records[:, Field.SPLIT_LENGTH] = -1, tiling.keys

    field = records[:count].T
    field[Field.TOKEN], field[Field.POSITION] = rows.tokens, rows.positions
    field[Field.SLOT] = [locate(rows.tables[of], slot) for of, slot in zip(rows.sequences, rows.slots, strict=True)]
    field[Field.PAGE_TABLE], field[Field.ANCESTORS] = [table_starts[of] for of in rows.sequences], ancestor_starts
    field[Field.PREFIX_LENGTH] = rows.prefixes
    prefixes = field[Field.PREFIX_LENGTH]
    field[Field.KV_LENGTH] = prefixes + [len(ancestors) for ancestors in rows.ancestor_slots]
    # A row reads by itself any tile that holds one of its ancestors. Its tiles then begin at the same keys as they
    # would in plain decoding, which row invariance needs.
    field[Field.SHARED_LENGTH] = np.where(
        field[Field.KV_LENGTH] > prefixes, prefixes - prefixes % tiling.keys, prefixes
    )
    _plan_splits(records, splits, rows.sequences, tiling)
    return sizes, array


def _plan_splits(records: NDArray[np.int32], splits: NDArray[np.int32], sequences: list[int], tiling: Tiling) -> None:
    """Group the adjacent rows of each sequence, and give every group an equal number of the available splits."""
    groups: list[list[int]] = []
    for _, members in groupby(range(len(sequences)), sequences.__getitem__):
        adjacent = list(members)
        groups += (adjacent[start : start + tiling.rows] for start in range(0, len(adjacent), tiling.rows))
    shared_lengths, planned = records[:, Field.SHARED_LENGTH].tolist(), []
    for group in groups:
        most = min(tiling.splits_per_prefix(len(records)), len(splits) // len(groups))
        shared = max(shared_lengths[row] for row in group)
        length = max(1, -(-shared // (most * tiling.keys))) * tiling.keys
        records[group[0] : group[-1] + 1, Field.SPLIT_LENGTH] = length
        for index, begin in enumerate(range(0, shared, length)):
            planned.append((group[0], len(group), index, min(begin + length, shared)))
    if planned:
        splits[: len(planned)] = planned
