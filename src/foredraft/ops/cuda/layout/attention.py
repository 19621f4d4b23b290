"""Divides attention into pieces of work, without changing any row's order of sums.

A row's path is cut into *chunks* at fixed indices. Each chunk has a softmax of its own, and the results are merged
from the first to the last. It therefore makes no difference whether one program takes all of a row's chunks, as in a
prefill, or each has a program of its own, as in decoding after a long prompt.

Up to 64 adjacent rows of one sequence are a *group*, which reads its keys once. A *piece* is a group and some of its
chunks. Only a group's first piece may have several chunks. A draft token goes on with the softmax of the chunk in which
its prefix ends, so that chunk should be a piece of its own. Where it is not, the row reads the chunk by itself.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray

from foredraft.ops.cuda.layout import records as columns
from foredraft.ops.cuda.layout.buckets import capacity
from foredraft.ops.cuda.layout.paths import count_ancestors, find_rows, locate
from foredraft.ops.cuda.layout.records import FIELDS, Field, Piece
from foredraft.ops.row_arrays import RowArrays
from foredraft.ops.rows import PAGE_SIZE

TILE_KEYS = 64
"""The kernels' tiles of keys have this size, or a size that divides it."""
GROUP_ROWS = 64

_SHORTEST_CHUNK, _CHUNKS_PER_DOUBLING = tl.constexpr(128), tl.constexpr(8)
_LONGEST_PATH = 1 << 24
_SPARE_PIECES = 256  # Few groups share this many pieces, so that one long context among short ones fills a GPU.
_LEAST_PIECES, _MOST_PIECES = 4, 64  # for each group
_SPARE_PARTIALS = 2048  # This bounds the memory for the pieces' results.


class AttentionPlan(NamedTuple):
    records: torch.Tensor
    """[rows, len(Field)]"""
    pieces: torch.Tensor
    """[pieces, len(Piece)]. Every group has room for the same number."""
    lists: torch.Tensor
    """Every sequence's page table and then every row's ancestor slots, end to end."""
    partials: int
    """The room for partial results."""
    group_rows: int
    """No group has more rows than this."""


@cache
def chunk_borders(window: int | None) -> NDArray[np.int32]:
    """The index at which each chunk begins. Chunks grow with the index, so that any context has a few dozen at most."""
    borders, length = [0], _SHORTEST_CHUNK.value
    while borders[-1] < _LONGEST_PATH:
        if min(borders[-1], window or _LONGEST_PATH) >= 2 * _CHUNKS_PER_DOUBLING.value * length:
            length *= 2
        borders.append(borders[-1] + length)
    return np.array(borders, np.int32)


def plan_attention(rows: RowArrays, window: int | None, *, outputs_only: bool = False) -> AttentionPlan:
    """The plan for the layers with one window. With `outputs_only` it has just the rows with logits."""
    tables = rows.transient_tables if window and rows.transient_tables is not None else rows.tables
    count = len(rows.outputs if outputs_only else rows.tokens)
    group_rows = capacity(min(rows.most_rows, count, GROUP_ROWS), 1)
    groups, group_count = _output_groups(rows, group_rows) if outputs_only else _groups(rows)
    room = _pieces_per_group(count, group_count, tables.shape[1] * PAGE_SIZE, window)
    lists = torch.cat([tables.flatten(), rows.ancestor_slots.flatten()]).int()
    records, pieces = lists.new_empty((count, len(Field))), lists.new_empty((group_count * room, len(Piece)))
    _plan_attention[(group_count,)](
        groups, rows.outputs if outputs_only else None, rows.positions, rows.sequences, rows.slots, rows.prefixes,
        lists, records, pieces, count, tables.shape[1], tables.numel(), rows.ancestor_slots.shape[1],
        window or _LONGEST_PATH, room, TILE=TILE_KEYS, BLOCK_ROWS=GROUP_ROWS, BLOCK_PIECES=_MOST_PIECES,
    )  # fmt: skip
    return AttentionPlan(records, pieces, lists, count * room, group_rows)


def _groups(rows: RowArrays) -> tuple[torch.Tensor, int]:
    """Each row's group, and the number of groups. Some may have no rows."""
    count, sequences = len(rows.tokens), len(rows.tables)
    if min(rows.most_rows, count) <= GROUP_ROWS:
        return rows.sequences, sequences
    cuts = torch.arange(count, device=rows.sequences.device) // GROUP_ROWS
    return rows.sequences + cuts, sequences + (count - 1) // GROUP_ROWS


def _output_groups(rows: RowArrays, group_rows: int) -> tuple[torch.Tensor, int]:
    """The same for the outputs, which may come in any order. A group has the number of its first output."""
    places = torch.arange(len(rows.outputs), device=rows.outputs.device)
    if group_rows > 1:
        sequences = rows.sequences[rows.outputs]
        firsts = (places * (sequences != sequences.roll(1))).cummax(0).values
        places = places - (places - firsts) % group_rows
    return places, len(places)


def _pieces_per_group(rows: int, groups: int, longest: int, window: int | None) -> int:
    chunks = int(chunk_borders(window).searchsorted(longest))
    if window:
        chunks = min(chunks, window // _SHORTEST_CHUNK.value + 3)
    useful = max(_LEAST_PIECES, _SPARE_PIECES // groups)
    return max(1, min(chunks, useful, _MOST_PIECES, max(2, _SPARE_PARTIALS // rows)))


@triton.jit
def _chunk_of(indices, window):
    """The number and the first index of the chunk that holds each index; see `chunk_borders`."""
    limits = 2 * _CHUNKS_PER_DOUBLING * _SHORTEST_CHUNK << tl.arange(0, 16)
    doublings = tl.sum((tl.minimum(indices, window)[:, None] >= limits[None, :]).to(tl.int32), 1)
    length = (tl.zeros_like(doublings) + _SHORTEST_CHUNK) << doublings
    return indices // length + _CHUNKS_PER_DOUBLING * doublings, indices - indices % length


@triton.jit(
    do_not_specialize=[
        "groups", "outputs", "positions", "sequences", "slots", "prefixes", "count", "pages", "first_ancestor", "depth",
        "window", "room",
    ]
)  # fmt: skip
def _plan_attention(
    groups, outputs, positions, sequences, slots, prefixes, lists, records, pieces, count, pages, first_ancestor, depth,
    window, room, TILE: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_PIECES: tl.constexpr,
):  # fmt: skip
    """Each program writes the records and the pieces of one group."""
    group = tl.program_id(0)
    first_row, end_row, first_real, end_real = find_rows(groups, group, outputs, slots, count)

    # A row of padding has no keys and no pieces, but a piece that spans it stores a result for it.
    for block in range(first_row, end_row, BLOCK_ROWS):
        spare = block + tl.arange(0, BLOCK_ROWS)[:, None]
        field = tl.arange(0, 16)[None, :]
        blank = tl.where(field == columns.SLOT, -1, tl.where(field == columns.FIRST_PARTIAL, spare * room, 0))
        tl.store(records + spare * FIELDS + field, blank, (spare < end_row) & (field < FIELDS))
    tl.debug_barrier()

    place = first_real + tl.arange(0, BLOCK_ROWS)
    row = place if outputs is None else tl.load(outputs + place, place < end_real, other=0).to(tl.int32)
    slot = tl.load(slots + row, place < end_real, other=-1).to(tl.int32)
    real = slot >= 0
    table = tl.load(sequences + row, real, other=0).to(tl.int32) * pages
    prefix, ancestors = tl.load(prefixes + row, real, other=0).to(tl.int32), first_ancestor + row * depth
    length = prefix + count_ancestors(lists + ancestors, real, depth)
    start, is_draft = tl.maximum(length - window, 0), length > prefix
    # A row reads by itself any tile that holds one of its ancestors, so its tiles are those of plain decoding.
    shared = tl.where(is_draft, prefix - prefix % TILE, prefix)
    chunk, border = _chunk_of(tl.maximum(prefix - 1, 0), window)

    last_chunk = tl.max(chunk)
    first_chunk = tl.min(tl.where(real, _chunk_of(start, window)[0], last_chunk))
    first_chunk = tl.minimum(first_chunk, last_chunk)
    used = tl.minimum(last_chunk - first_chunk + 1, room)
    joint = last_chunk - used + 1  # The first piece ends with this chunk.
    alone = is_draft & (chunk <= joint) & ((chunk < joint) | (joint > first_chunk))
    shared = tl.where(alone, border, shared)

    record = records + place * FIELDS
    tl.store(record + columns.SLOT, locate(lists + table, slot), real)
    tl.store(record + columns.POSITION, tl.load(positions + row, real, other=0), real)
    tl.store(record + columns.PAGE_TABLE, table, real)
    tl.store(record + columns.ANCESTORS, ancestors, real)
    tl.store(record + columns.PREFIX, prefix, real)
    tl.store(record + columns.START, start, real)
    tl.store(record + columns.SHARED, shared, real)
    tl.store(record + columns.LENGTH, length, real)
    tl.store(record + columns.CHUNK, chunk - alone.to(tl.int32), real)
    tl.store(record + columns.PARTIALS, tl.maximum(chunk - joint, 0) + 1, real)

    index = tl.arange(0, BLOCK_PIECES)
    piece, inside = pieces + (group * room + index) * columns.PIECE_FIELDS, index < room
    tl.store(piece + columns.FIRST_ROW, first_real, inside)
    tl.store(piece + columns.ROWS, tl.where(index < used, tl.maximum(end_real - first_real, 0), 0), inside)
    tl.store(piece + columns.INDEX, index, inside)
    tl.store(piece + columns.FIRST_CHUNK, tl.where(index == 0, first_chunk, joint + index), inside)
    tl.store(piece + columns.LAST_CHUNK, joint + index, inside)
    tl.store(piece + columns.BEGIN, tl.min(tl.where(real, start, tl.max(start))), inside)
    tl.store(piece + columns.END, tl.max(shared), inside)
