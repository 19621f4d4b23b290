"""The input of one pass as arrays of the back end, so that one pass's results can make the rows of the next."""

from collections.abc import Sequence
from itertools import chain, groupby
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from foredraft.ops.arrays import Array, Arrays, rounded_up
from foredraft.ops.rows import Rows

_LEAST_PAGES = 64  # A GPU's tables are at least so wide, so that short contexts share their graphs.


class RowArrays(NamedTuple):
    """The fields mean what those of `Rows` mean. Lists of lists are padded at their ends.

    `sequences` never falls. A row whose slot is -1 is padding: it writes nothing, and its results are finite but mean
    nothing. Its other fields must still be valid. Only a back end whose arrays are not `on_host` is given such rows.
    """

    tokens: Array
    positions: Array
    sequences: Array
    slots: Array
    prefixes: Array
    ancestor_slots: Array
    """[rows, depth], padded with -1."""
    tables: Array
    """[sequences, pages], padded with any valid page."""
    outputs: Array
    most_rows: int
    """No sequence has more rows than this, not counting padding after the last real row of the pass."""
    input_embeds: Array | None = None
    aux_rows: "RowArrays | None" = None
    transient_tables: Array | None = None
    states: Array | None = None
    """[sequences, pairs, 2], padded with -1."""
    most_replayed: int = 0
    """With `states`, no sequence has more tokens than this between its first state and its first row."""
    blocks: Array | None = None
    """Padded with -1."""
    whole_trees: bool = False
    """Whether every ancestor is a row of this pass. A GPU's recurrent layers then need no room to replay any."""

    def take(self, rows: Array) -> "RowArrays":
        """Only these rows. The caller must replace `outputs` and any `input_embeds`."""
        return self._replace(
            tokens=self.tokens[rows],
            positions=self.positions[rows],
            sequences=self.sequences[rows],
            slots=self.slots[rows],
            prefixes=self.prefixes[rows],
            ancestor_slots=self.ancestor_slots[rows],
        )


def padded_lists(lists: Sequence[Sequence[int]], fill: int, width: int = 0) -> NDArray[np.int64]:
    """The lists as the rows of an array, which is at least `width` wide."""
    lengths = np.fromiter(map(len, lists), np.int64, len(lists))
    result = np.full((len(lists), max(width, lengths.max(initial=0))), fill)
    result[np.arange(result.shape[1]) < lengths[:, None]] = np.fromiter(chain.from_iterable(lists), np.int64)
    return result


def padded_states(states: Sequence[Sequence[tuple[int, int]]]) -> NDArray[np.int64]:
    """`Rows.states` as `RowArrays.states`. There is always room to save one state, so that the shape seldom changes."""
    return padded_lists([list(chain(*pairs)) for pairs in states], -1, 4).reshape(len(states), -1, 2)


def replay_room(tokens: int) -> int:
    """A `RowArrays.most_replayed` for so many tokens, which seldom changes from one step to the next."""
    return max(32, 1 << tokens.bit_length())


def table_width(xp: Arrays, pages: int) -> int:
    """The width of a launch's page tables, when the longest sequence has so many pages."""
    return pages if xp.on_host else max(_LEAST_PAGES, rounded_up(xp, pages))


def to_arrays(rows: Rows) -> RowArrays:
    """The same rows in NumPy's arrays, which `Backend.launch` uploads."""
    firsts = dict(zip(reversed(rows.sequences), reversed(rows.prefixes), strict=True))
    starts = [pairs[0][0] for pairs in rows.states] or [0] * len(rows.tables)
    return RowArrays(
        tokens=np.array(rows.tokens, np.int64),
        positions=np.array(rows.positions, np.int64),
        sequences=np.array(rows.sequences, np.int64),
        slots=np.array(rows.slots, np.int64),
        prefixes=np.array(rows.prefixes, np.int64),
        ancestor_slots=padded_lists(rows.ancestor_slots, -1),
        tables=padded_lists(rows.tables, 0),
        outputs=np.array(rows.outputs, np.int64),
        most_rows=max((len(list(own)) for _, own in groupby(rows.sequences)), default=0),
        input_embeds=rows.input_embeds,
        aux_rows=None if rows.aux_rows is None else to_arrays(rows.aux_rows),
        transient_tables=padded_lists(rows.transient_tables, 0) if rows.transient_tables else None,
        states=padded_states(rows.states) if rows.states else None,
        most_replayed=max((prefix - starts[sequence] for sequence, prefix in firsts.items()), default=0),
        blocks=np.array(rows.blocks, np.int64) if len(rows.blocks) else None,
    )


def to_lists(rows: Rows | RowArrays) -> Rows:
    """The rows as the reference back end takes them."""
    if isinstance(rows, Rows):
        return rows
    depths, states = (rows.ancestor_slots >= 0).sum(1).tolist(), _list(rows.states)
    return Rows(
        tokens=rows.tokens.tolist(),
        positions=rows.positions.tolist(),
        sequences=rows.sequences.tolist(),
        slots=rows.slots.tolist(),
        prefixes=rows.prefixes.tolist(),
        ancestor_slots=[slots[:depth] for slots, depth in zip(rows.ancestor_slots.tolist(), depths, strict=True)],
        tables=rows.tables.tolist(),
        outputs=rows.outputs.tolist(),
        input_embeds=None if rows.input_embeds is None else np.ascontiguousarray(rows.input_embeds),
        aux_rows=None if rows.aux_rows is None else to_lists(rows.aux_rows),
        transient_tables=_list(rows.transient_tables),
        states=[[(length, state) for length, state in pairs if length >= 0] for pairs in states],
        blocks=[block for block in _list(rows.blocks) if block >= 0],
    )


def join_rows(xp: Arrays, parts: Sequence[RowArrays]) -> RowArrays:
    """One pass over the sequences of all the parts. They may have no embeddings, auxiliary rows or blocks."""
    if len(parts) == 1:
        return parts[0]

    def joined(name: str, fill: int = 0) -> Array | None:
        arrays = [getattr(part, name) for part in parts]
        if arrays[0] is None:
            return None
        if arrays[0].ndim > 1:
            width = max(each.shape[1] for each in arrays)
            arrays = [widened(xp, each, width, fill) for each in arrays]
        return xp.concat(arrays)

    sequences, outputs, first_sequence, first_row = [], [], 0, 0
    for part in parts:
        sequences.append(part.sequences + first_sequence)
        outputs.append(part.outputs + first_row)
        first_sequence, first_row = first_sequence + len(part.tables), first_row + len(part.tokens)
    return RowArrays(
        tokens=joined("tokens"),
        positions=joined("positions"),
        sequences=xp.concat(sequences),
        slots=joined("slots"),
        prefixes=joined("prefixes"),
        ancestor_slots=joined("ancestor_slots", -1),
        tables=joined("tables"),
        outputs=xp.concat(outputs),
        most_rows=max(part.most_rows for part in parts),
        transient_tables=joined("transient_tables"),
        states=joined("states", -1),
        most_replayed=max(part.most_replayed for part in parts),
        whole_trees=all(part.whole_trees or not part.ancestor_slots.shape[1] for part in parts),
    )


def widened(xp: Arrays, values: Array, width: int, fill: float) -> Array:
    """Pad the second axis to `width` entries."""
    rows, own, *rest = values.shape
    return values if own == width else xp.concat([values, xp.full((rows, width - own, *rest), fill)], 1)


def _list(values: Array | None) -> list[Any]:
    return [] if values is None else list(values.tolist())
