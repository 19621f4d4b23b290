"""The plans of the layers that carry a state: which records each token convolves, and the order of the scan.

A sequence's scan goes from its saved state through its committed tokens, and then down to each leaf of its tree. Paths
that share draft tokens repeat them, which costs less than keeping a state for each open branch.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from foredraft.ops.cuda.kernels.launch import ALL_REGISTERS
from foredraft.ops.cuda.layout.buckets import capacity
from foredraft.ops.cuda.layout.paths import count_ancestors, find_rows, locate
from foredraft.ops.row_arrays import RowArrays

_BLOCK = 64
_VARYING = ["sequences", "slots", "prefixes", "ancestors", "tables", "states", "count", "pages", "depth", "pairs"]


class ScanPlan(NamedTuple):
    taps: torch.Tensor
    """As from `list_taps`, for the rows and then for the earlier tokens that are replayed."""
    sequences: torch.Tensor
    """[sequences, 4]: the id of the state to start from or -1, the first step, the first draft step, and the end."""
    steps: torch.Tensor
    """[steps, 2]: an index into `taps`, and a number. For a committed token that is the id under which to save the
    state after it, or -1. For a draft token it is its depth, so that 0 returns to the last committed state."""


def list_taps(rows: RowArrays, taps: int, spare: int = 0) -> torch.Tensor:
    """[rows + spare, taps]: the slots of the whole cache that each row convolves, its own being last, or -1."""
    listed = torch.full((len(rows.slots) + spare, taps), -1, dtype=torch.int32, device=rows.slots.device)
    _list_taps[(triton.cdiv(len(rows.slots), _BLOCK),)](*_paths(rows), listed, TAPS=taps, BLOCK=_BLOCK)
    return listed


def plan_scan(rows: RowArrays, taps: int) -> ScanPlan:
    """After the rows, `taps` has room for each sequence's committed tokens, and then for each row's ancestors."""
    (count, depth), sequences, states = rows.ancestor_slots.shape, len(rows.tables), rows.states
    replayed = sequences * rows.most_replayed
    listed = list_taps(rows, taps, replayed + (0 if rows.whole_trees else count * depth))
    plan = ScanPlan(listed, listed.new_empty((sequences, 4)), listed.new_empty((replayed + count * max(depth, 1), 2)))
    _plan_scan[(sequences,)](
        *_paths(rows), states, 0 if states is None else states.shape[1], rows.most_replayed, len(listed), *plan,
        TAPS=taps, BLOCK=_BLOCK, BLOCK_DEPTH=capacity(depth, 16), **ALL_REGISTERS,
    )  # fmt: skip
    return plan


def _paths(rows: RowArrays) -> tuple[torch.Tensor | int, ...]:
    tables = rows.tables if rows.transient_tables is None else rows.transient_tables
    count, depth = rows.ancestor_slots.shape
    return rows.sequences, rows.slots, rows.prefixes, rows.ancestor_slots, tables, count, tables.shape[1], depth


@triton.jit
def _store_taps(taps, token, present, table, prefix, ancestors, length, TAPS: tl.constexpr):
    """List the taps of the tokens that end the first `length` entries of a path."""
    for tap in tl.static_range(TAPS):
        index = length - TAPS + tap
        drafted = tl.load(ancestors + (index - prefix), present & (index >= prefix), other=-1)
        slot = tl.where(present & (index < prefix), index, drafted)
        tl.store(taps + token * TAPS + tap, locate(table, slot), present)


@triton.jit(do_not_specialize=_VARYING)
def _list_taps(
    sequences, slots, prefixes, ancestors, tables, count, pages, depth, taps, TAPS: tl.constexpr, BLOCK: tl.constexpr
):  # fmt: skip
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    slot = tl.load(slots + row, row < count, other=-1)
    real = slot >= 0
    table, prefix = tables + tl.load(sequences + row, real, other=0) * pages, tl.load(prefixes + row, real, other=0)
    own = ancestors + row * depth
    _store_taps(taps, row, real, table, prefix, own, prefix + count_ancestors(own, real, depth, slot), TAPS)


@triton.jit
def _store_committed(steps, first_step, states, pairs, start, length, token, present):
    """List the steps that lead to these numbers of committed tokens."""
    saved = tl.full(length.shape, -1, tl.int32)
    if states is not None:
        for pair in range(1, pairs):
            saved = tl.where(length == tl.load(states + 2 * pair), tl.load(states + 2 * pair + 1).to(tl.int32), saved)
    step = steps + 2 * (first_step + length - start - 1)
    tl.store(step, token, present)
    tl.store(step + 1, saved, present)


@triton.jit(do_not_specialize=[*_VARYING, "most_replayed", "tokens"])
def _plan_scan(
    sequences, slots, prefixes, ancestors, tables, count, pages, depth, states, pairs, most_replayed, tokens,
    taps, scans, steps, TAPS: tl.constexpr, BLOCK: tl.constexpr, BLOCK_DEPTH: tl.constexpr,
):  # fmt: skip
    """Each program lists the steps of one sequence, and the taps of those of its tokens that are not rows."""
    sequence = tl.program_id(0)
    _, _, first_row, end_row = find_rows(sequences, sequence, None, slots, count)
    table, start, state = tables + sequence * pages, sequence * 0, sequence * 0 - 1
    if states is not None:
        states += sequence * pairs * 2
        start = tl.load(states).to(tl.int32)
        state = tl.where(start > 0, tl.load(states + 1).to(tl.int32), -1)
    first_step = sequence * most_replayed + first_row * tl.maximum(depth, 1)

    length, first_draft_row = start, end_row
    replayed_end = start + most_replayed
    for block in range(first_row, end_row, BLOCK):
        row = block + tl.arange(0, BLOCK)
        real = tl.load(slots + row, row < end_row, other=-1) >= 0
        prefix = tl.load(prefixes + row, real, other=0).to(tl.int32)
        is_draft = tl.load(ancestors + row * depth, real & (depth > 0), other=-1) >= 0
        is_causal = real & ~is_draft & (prefix > start)
        _store_committed(steps, first_step, states, pairs, start, prefix, row, is_causal)
        length = tl.maximum(length, tl.max(prefix))
        replayed_end = tl.minimum(replayed_end, tl.min(tl.where(is_causal, prefix - 1, replayed_end)))
        first_draft_row = tl.minimum(first_draft_row, tl.min(tl.where(is_draft, row, end_row)))

    replayed_end = tl.minimum(replayed_end, length)
    for block in range(start, replayed_end, BLOCK):
        ends = block + 1 + tl.arange(0, BLOCK)
        token, present = count + sequence * most_replayed + ends - start - 1, ends <= replayed_end
        _store_committed(steps, first_step, states, pairs, start, ends, token, present)
        _store_taps(taps, token, present, table, length, ancestors, ends, TAPS)

    first_draft = first_step + length - start
    end, level = first_draft, tl.arange(0, BLOCK_DEPTH)
    for leaf in range(first_draft_row, end_row):
        own, own_slot = ancestors + leaf * depth, tl.load(slots + leaf)
        path = tl.load(own + level, (level < depth) & (own_slot >= 0), other=-1)
        size = tl.sum((path >= 0).to(tl.int32))
        node = tl.full([BLOCK_DEPTH], -1, tl.int32)
        # A row of a block also lists the rows after it, which are its descendants here.
        children = tl.sum(((path == own_slot) & (level < size - 1)).to(tl.int32))
        for block in range(first_draft_row, end_row, BLOCK):
            other = block + tl.arange(0, BLOCK)
            other_slot = tl.load(slots + other, other < end_row, other=-1)
            node = tl.maximum(node, tl.max(tl.where(path[:, None] == other_slot[None, :], other[None, :], -1), 1))
            below = ancestors + other * depth + size
            is_deeper = tl.load(below, (other_slot >= 0) & (size > 0) & (size < depth), other=-1) >= 0
            children += tl.sum((is_deeper & (tl.load(below - 1, is_deeper, other=-1) == own_slot)).to(tl.int32))
        if children == 0:
            spare = count + tl.num_programs(0) * most_replayed + leaf * depth + level
            is_replayed = (level < size) & (node < 0) & (spare < tokens)
            _store_taps(taps, spare, is_replayed, table, length, own, length + level + 1, TAPS)
            tl.store(steps + 2 * (end + level), tl.where(is_replayed, spare, node), level < size)
            tl.store(steps + 2 * (end + level) + 1, level, level < size)
            end += size

    tl.store(scans + 4 * sequence, tl.where(first_row < end_row, state, -1))
    tl.store(scans + 4 * sequence + 1, first_step)
    tl.store(scans + 4 * sequence + 2, first_draft)
    tl.store(scans + 4 * sequence + 3, end)
