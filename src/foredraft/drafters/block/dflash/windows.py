"""Sliding windows and causal blocks, for the layers of a block drafter that have them.

The kernels' own window counts back from the end of a row's path, which for a block lies beyond the row. So both are
expressed by changing what the rows of a pass say they see: the first `prefix` slots, and then a list of others.
"""

from foredraft.drafters.block.blocks import joined_lists
from foredraft.ops.arrays import Array, Arrays
from foredraft.ops.row_arrays import RowArrays
from foredraft.ops.rows import PAGE_SIZE


def restrict(xp: Arrays, rows: RowArrays, window: int | None, *, causal: bool) -> RowArrays:
    """The same rows, but each sees none of the later rows of its block if `causal`, and nothing before its window.

    The window of a row at position p begins at p - window + 1. It must be at least as long as a block.
    """
    if causal:
        is_seen = xp.arange(rows.ancestor_slots.shape[1]) <= (rows.positions - rows.prefixes)[:, None]
        rows = rows._replace(ancestor_slots=xp.where(is_seen, rows.ancestor_slots, -1))
    if window is None or (xp.on_host and rows.positions.max() < window):
        return rows
    return _within_windows(xp, rows, window)


def _within_windows(xp: Arrays, rows: RowArrays, window: int) -> RowArrays:
    """Cached keys carry their positions, so the order of the pages does not matter.

    Each table is rotated until it begins with the first page that lies wholly inside all its rows' windows. A row
    lists the slots of its window before that page one by one.
    """
    (sequences, pages), size = rows.tables.shape, rows.ancestor_slots.shape[1]
    turns = xp.full((sequences,), 0)  # All the blocks of a sequence have the same prefix.
    turns[rows.sequences] = (xp.maximum(rows.prefixes + size - window, 0) + PAGE_SIZE - 1) // PAGE_SIZE
    shifts, prefixes = turns[rows.sequences, None] * PAGE_SIZE, rows.prefixes[:, None]
    earlier = xp.maximum(rows.positions - window + 1, 0)[:, None] + xp.arange(PAGE_SIZE + size)
    earlier = xp.where(earlier < xp.minimum(prefixes, shifts), earlier, -1)

    def moved(slots: Array) -> Array:
        return xp.where(slots >= 0, (slots - shifts) % (pages * PAGE_SIZE), -1)

    return rows._replace(
        slots=moved(rows.slots[:, None])[:, 0],
        prefixes=xp.maximum(prefixes - shifts, 0)[:, 0],
        ancestor_slots=moved(joined_lists(xp, earlier, rows.ancestor_slots)),
        tables=rows.tables[xp.arange(sequences)[:, None], (xp.arange(pages) + turns[:, None]) % pages],
    )
