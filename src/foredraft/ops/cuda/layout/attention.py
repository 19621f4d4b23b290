"""Divides attention into pieces of work, without changing any row's order of sums.

A row's path is cut into *chunks* at fixed indices. Each chunk has a softmax of its own, and the results are merged
from the first to the last. It therefore makes no difference whether one program takes all of a row's chunks, as in a
prefill, or each has a program of its own, as in decoding after a long prompt.

Adjacent rows of one sequence whose prefixes end in the same chunk are a *group*, which reads its keys once. A *piece*
is a group and some of its chunks. Only a group's first piece may have several chunks, and its last chunk is always
a piece of its own, since draft tokens go on with that chunk's softmax.
"""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from enum import IntEnum
from functools import cache
from itertools import groupby
from typing import NamedTuple

import numpy as np

from foredraft.ops.cuda.layout.sections import Array, Ints, bucket, capacity, end_to_end, output_bucket, padded
from foredraft.ops.rows import Rows, locate

TILE_KEYS = 64
"""The kernels' tiles of keys have this size, or a size that divides it."""

_SHORTEST_CHUNK = 128
_CHUNKS_PER_DOUBLING = 8
_LONGEST_PATH = 1 << 24
_GROUP_ROWS = 64
_SPARE_PIECES = 32  # With a program for each KV head, this many pieces fill a GPU.
_MOST_PIECES_PER_ROW, _SPARE_PARTIALS = 64, 2048  # These bound the memory for the pieces' results.
_MIN_LIST_ENTRIES = 1 << 12


class Field(IntEnum):
    """The columns of a row's record. Its path is its prefix and then its ancestors."""

    SLOT = 0
    """The slot of the whole KV cache to which the row writes, or -1 for a row of padding."""
    POSITION = 1
    PAGE_TABLE = 2
    """The index in `lists` at which the page table of the row's sequence begins."""
    ANCESTORS = 3
    """The index in `lists` at which the row's ancestor slots begin."""
    PREFIX = 4
    """The length of its prefix."""
    START = 5
    """The index on its path at which its window begins."""
    SHARED = 6
    """The pieces cover its path up to this index. The row reads the remaining keys by itself."""
    LENGTH = 7
    """The length of its path."""
    CHUNK = 8
    """The chunk in which its prefix ends."""
    FIRST_PARTIAL = 9
    """Where the result of its first piece lies among all partial results. Those of the others follow."""
    PARTIALS = 10
    """The number of its pieces."""


class Piece(IntEnum):
    FIRST_ROW = 0
    ROWS = 1
    """The number of rows. It is 0 in a piece that is only padding."""
    INDEX = 2
    """Its number among the pieces of its group."""
    FIRST_CHUNK = 3
    LAST_CHUNK = 4
    BEGIN = 5
    END = 6
    """None of the group's rows shares a key outside [BEGIN, END)."""


class AttentionPlan(NamedTuple):
    records: Array
    """[rows, len(Field)]"""
    pieces: Array
    """[pieces, len(Piece)]"""
    lists: Array
    """Every sequence's page table and then every row's ancestor slots, end to end."""
    partials: int
    """The room for partial results."""
    group_rows: int
    """No group has more rows than this."""


class _Group(NamedTuple):
    rows: list[int]
    chunks: range
    begin: int
    end: int


@cache
def chunk_borders(window: int | None) -> Ints:
    """The index at which each chunk begins. Chunks grow with the index, so that any context has a few dozen at most."""
    borders, length = [0], _SHORTEST_CHUNK
    while borders[-1] < _LONGEST_PATH:
        if min(borders[-1], window or _LONGEST_PATH) >= 2 * _CHUNKS_PER_DOUBLING * length:
            length *= 2
        borders.append(borders[-1] + length)
    return np.array(borders, np.int32)


@dataclass(frozen=True)
class Paths:
    """The section for the attention layers with one window. With `outputs_only` it has just the rows with logits."""

    window: int | None
    outputs_only: bool = False

    def plan(self, rows: Rows) -> AttentionPlan:
        chosen = rows.outputs if self.outputs_only else range(len(rows))
        size = output_bucket(rows) if self.outputs_only else bucket(len(rows))
        tables = (self.window and rows.transient_tables) or rows.tables
        lists, starts = end_to_end([*tables, *rows.ancestor_slots])
        borders, records = chunk_borders(self.window).data, []
        for row in chosen:
            sequence, prefix, drafted = rows.sequences[row], rows.prefixes[row], len(rows.ancestor_slots[row])
            # A row reads by itself any tile that holds one of its ancestors, so its tiles are those of plain decoding.
            shared, length = prefix - prefix % TILE_KEYS if drafted else prefix, prefix + drafted
            start, chunk = max(0, length - (self.window or length)), max(0, bisect_left(borders, prefix) - 1)
            place = locate(tables[sequence], rows.slots[row]), rows.positions[row]
            records.append([*place, starts[sequence], starts[len(tables) + row], prefix, start, shared, length, chunk])

        groups = _groups(records, borders)
        room = capacity(min(sum(len(group.chunks) for group in groups), 2 * len(groups) + _SPARE_PIECES), 4)
        partials = max(2 * size, min(_MOST_PIECES_PER_ROW * size, _SPARE_PARTIALS))
        pieces = _share_out(groups, _most_pieces(groups, room, partials), records)
        return AttentionPlan(
            records=padded(records, size, len(Field), fill=[-1] + [0] * (len(Field) - 1)),
            pieces=padded(pieces, room, len(Piece)),
            lists=padded(lists, capacity(len(lists), _MIN_LIST_ENTRIES)),
            partials=partials,
            group_rows=capacity(max((len(group.rows) for group in groups), default=1), 1),
        )


def _groups(records: list[list[int]], borders: memoryview) -> list[_Group]:
    groups = []
    keys = [(record[Field.PAGE_TABLE], record[Field.CHUNK]) for record in records]
    for (_, chunk), members in groupby(range(len(records)), keys.__getitem__):
        adjacent = list(members)
        for first in range(0, len(adjacent), _GROUP_ROWS):
            own = adjacent[first : first + _GROUP_ROWS]
            begin, end = min(records[row][Field.START] for row in own), max(records[row][Field.SHARED] for row in own)
            groups.append(_Group(own, range(min(chunk, bisect_right(borders, begin) - 1), chunk + 1), begin, end))
    return groups


def _most_pieces(groups: list[_Group], pieces: int, partials: int) -> int:
    """The highest limit on the pieces of a group with which they and their results all fit. It is at least 2."""

    def overflows(limit: int) -> bool:
        counts = [min(limit, len(group.chunks)) for group in groups]
        results = sum(count * len(group.rows) for count, group in zip(counts, groups, strict=True))
        return sum(counts) > pieces or results > partials

    most = max((len(group.chunks) for group in groups), default=1)
    return bisect_left(range(most), True, key=overflows) - 1 if overflows(most) else most


def _share_out(groups: list[_Group], most: int, records: list[list[int]]) -> list[tuple[int, ...]]:
    """List the pieces, and complete each row's record with the place of its partial results."""
    pieces: list[tuple[int, ...]] = []
    partials = 0
    for rows, chunks, begin, end in groups:
        for index, last in enumerate(lasts := chunks[-most:]):
            pieces.append((rows[0], len(rows), index, last if index else chunks[0], last, begin, end))
        for row in rows:
            records[row] += partials, len(lasts)
            partials += len(lasts)
    return pieces
