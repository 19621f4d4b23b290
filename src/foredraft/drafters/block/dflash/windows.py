"""Sliding windows and causal blocks, for the layers of a block drafter that have them.

The kernels' own window counts back from the end of a row's path, which for a block lies beyond the row. So both are
expressed by changing what the rows of a pass say they see: the first `prefix` slots, and then a list of others.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from foredraft.cache.table import pages_for
from foredraft.ops.rows import PAGE_SIZE, Rows


def restrict(rows: Rows, window: int | None, *, causal: bool) -> Rows:
    """The same rows, but each sees none of the later rows of its block if `causal`, and nothing before its window.

    The window of a row at position p begins at p - window + 1. It must be at least as long as a block.
    """
    if causal:
        seen = zip(rows.ancestor_slots, rows.positions, rows.prefixes, strict=True)
        rows = replace(rows, ancestor_slots=[slots[: position - prefix + 1] for slots, position, prefix in seen])
    if window is None or max(rows.positions) < window:
        return rows
    narrowed = replace(rows, tables=list(rows.tables), slots=[], prefixes=[], ancestor_slots=[])
    for sequence, own in groupby(range(len(rows)), rows.sequences.__getitem__):
        _add_windows(narrowed, rows, sequence, {row: max(0, rows.positions[row] - window + 1) for row in own})
    return narrowed


def _add_windows(narrowed: Rows, rows: Rows, sequence: int, starts: dict[int, int]) -> None:
    """Add the rows of one sequence to `narrowed`. `starts` gives the first slot that each of them sees.

    Cached keys carry their positions, so the order of the pages does not matter. The pages before the windows are
    dropped, those in which a window begins move to the end of the table, and their slots are listed one by one.
    """
    pages, end = rows.tables[sequence], pages_for(1 + max(rows.slots[row] for row in starts))
    first, first_whole = min(starts.values()) // PAGE_SIZE, pages_for(max(starts.values()))
    narrowed.tables[sequence] = [*pages[first_whole:end], *pages[first:first_whole]]
    shift, capacity = first_whole * PAGE_SIZE, (end - first) * PAGE_SIZE

    def moved(slots: Sequence[int]) -> list[int]:
        return [(slot - shift) % capacity for slot in slots]

    for row, start in starts.items():
        prefix = rows.prefixes[row]
        narrowed.slots += moved([rows.slots[row]])
        narrowed.prefixes.append(max(0, prefix - shift))
        narrowed.ancestor_slots.append(moved([*range(start, min(prefix, shift)), *rows.ancestor_slots[row]]))
