"""Pads the rows of a pass to one of a few sizes, so that a graph that was captured for one pass serves many others."""

from bisect import bisect_left

from foredraft.ops.arrays import Array, Arrays
from foredraft.ops.row_arrays import RowArrays, widened
from foredraft.ops.rows import PAGE_SIZE

BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 320, 384, 448, 512)
"""The row counts to which a pass is padded. A longer pass is padded to a multiple of `_LONG_STEP`."""

_LONG_STEP = 128
_FREE_OUTPUTS = 64  # Up to this many rows, the logits of all rows cost no more than those of one.


def bucket(count: int) -> int:
    """The size to which `count` rows are padded."""
    return count + -count % _LONG_STEP if count > BUCKETS[-1] else BUCKETS[bisect_left(BUCKETS, count)]


def capacity(count: int, least: int, factor: int = 4) -> int:
    """The first of least, least * factor, least * factor ** 2 and so on that holds `count`."""
    while least < count:
        least *= factor
    return least


def bucketed(xp: Arrays, rows: RowArrays, *, scans: bool) -> RowArrays:
    """The rows with every size rounded up. `scans` says whether any layer has a recurrent state."""
    count, wanted, depth = bucket(len(rows.tokens)), len(rows.outputs), rows.ancestor_slots.shape[1]
    outputs = count if count <= _FREE_OUTPUTS else min(count, capacity(wanted, 16, 2))
    padded = _padded(xp, rows, count, capacity(len(rows.tables), 1), capacity(wanted, outputs, 2))

    def wide(tables: Array | None) -> Array | None:
        return None if tables is None else widened(xp, tables, capacity(tables.shape[1], 16, 16), 0)

    states, blocks = padded.states if scans else None, rows.blocks
    return padded._replace(
        ancestor_slots=widened(xp, padded.ancestor_slots, depth and capacity(depth, 4), -1),
        tables=wide(padded.tables),
        most_rows=min(capacity(rows.most_rows, 1), count),
        aux_rows=rows.aux_rows and bucketed(xp, rows.aux_rows, scans=scans),
        transient_tables=wide(padded.transient_tables),
        states=None if states is None else widened(xp, states, capacity(states.shape[1], 2, 2), -1),
        # There is always room to replay a page of each sequence, so that the sizes do not change from step to step.
        most_replayed=capacity(rows.most_replayed, PAGE_SIZE, 2) if scans else 0,
        blocks=None if blocks is None else _lengthened(xp, blocks, capacity(len(blocks), 16), -1),
        whole_trees=scans and rows.whole_trees,
    )


def for_kernels(xp: Arrays, rows: RowArrays) -> RowArrays:
    """The rows in contiguous tensors, with at least one row, one sequence and one output."""
    padded = _padded(xp, rows, *(max(1, len(each)) for each in (rows.tokens, rows.tables, rows.outputs)))
    fields = (each.contiguous() if hasattr(each, "contiguous") else each for each in padded)
    return RowArrays._make(fields)._replace(aux_rows=rows.aux_rows and for_kernels(xp, rows.aux_rows))


def _padded(xp: Arrays, rows: RowArrays, count: int, sequences: int, outputs: int) -> RowArrays:
    sizes = {
        "tokens": (count, 0),
        "positions": (count, 0),
        "sequences": (count, sequences - 1),
        "slots": (count, -1),
        "prefixes": (count, 0),
        "ancestor_slots": (count, -1),
        "input_embeds": (count, 0.0),
        "tables": (sequences, 0),
        "transient_tables": (sequences, 0),
        "states": (sequences, -1),
        "outputs": (outputs, 0),
    }
    return rows._replace(**{name: _lengthened(xp, getattr(rows, name), *size) for name, size in sizes.items()})


def _lengthened(xp: Arrays, values: Array, length: int, fill: float) -> Array:
    if values is None or len(values) == length:
        return values
    return xp.concat([values, xp.full((length - len(values), *values.shape[1:]), fill)])
