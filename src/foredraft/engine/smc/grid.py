"""A batch's particles as arrays [requests, particles, columns], and the rows that they take in either model's pass.

A particle's columns are the last two committed tokens and then its own. All of a request's particles are rows of one
sequence. Each column names its cache slot, so particles with the same tokens share slots and rows, and a copy of a
particle moves nothing in the cache.
"""

from typing import NamedTuple

from foredraft.ops.arrays import Array, Arrays
from foredraft.ops.row_arrays import RowArrays
from foredraft.sampling.protocol import Paths

COMMITTED = 2  # The drafter has seen neither the last draft token of a round nor the target's token after it.


class Size(NamedTuple):
    """Bounds on a pass, to which a GPU pads it."""

    rows: int
    outputs: int
    most_rows: int


class Grid(NamedTuple):
    tokens: Array
    """Padded with -1."""
    slots: Array
    """Counted from `origins`, and padded with -1. A token's slot is above its parent's."""
    reach: Array
    """[requests, particles]: how many columns a token can follow. Only one that ends the particle is left out."""
    origins: Array
    """The position of the first column. This field and the later ones have an entry for each request."""
    ends: Array
    """The column in which the unfinished particles end before the round."""
    free_slots: Array
    widths: Array
    """The number of particles."""
    depths: Array
    """How many tokens each particle drafts."""
    rooms: Array
    """How many more tokens an unfinished particle may have."""
    stop_tokens: Array
    """[requests, tokens], padded with -1."""
    guards: Array
    tables: Array
    transient_tables: Array | None

    def run(self, xp: Arrays, values: Array, first: int, count: int) -> Array:
        """So many columns of an array with the shape of `tokens`, where column 0 is that of `ends`."""
        requests, particles, _ = values.shape
        columns = self.ends[:, None, None] + first + xp.arange(count)
        return values[xp.arange(requests)[:, None, None], xp.arange(particles)[:, None], columns]

    def extended(self, xp: Arrays, level: int | Array, tokens: Array) -> "Grid":
        """The grid with one more token, or -1 for none, for each particle that has `level` of them from this round.

        Each level has a slot for every particle, and equal tokens after one parent share the first one's.
        """
        parents = self.slots[xp.arange(len(tokens)), :, self.ends + level]
        same = (parents[:, :, None] == parents[:, None]) & (tokens[:, :, None] == tokens[:, None])
        slots = (self.free_slots + level * self.widths)[:, None] + (same.cumsum(2) == 0).sum(2)
        is_token, stops = tokens >= 0, (tokens[:, :, None] == self.stop_tokens[:, None]).any(2)
        is_next = (xp.arange(self.slots.shape[2]) == (self.ends + level + 1)[:, None, None]) & is_token[:, :, None]
        return self._replace(
            tokens=xp.where(is_next, tokens[:, :, None], self.tokens),
            slots=xp.where(is_next, slots[:, :, None], self.slots),
            reach=self.reach + (is_token & ~stops & (self.rooms > level + 1)[:, None]),
        )

    def distinct_drafts(self, xp: Arrays) -> Array:
        """Which entries of `tokens` are from this round, and are not shared with an earlier particle."""
        _, particles, width = self.slots.shape
        levels = xp.arange(width) - self.ends[:, None] - 1
        firsts = xp.where(levels >= 0, self.free_slots[:, None] + levels * self.widths[:, None], -particles - 1)
        return self.slots == firsts[:, None] + xp.arange(particles)[:, None]

    def lay_out(self, xp: Arrays, starts: Array, size: Size) -> tuple[RowArrays, Paths, Array]:
        """A row for each distinct token from the columns in `starts` on, with logits for those from `ends` on.

        Returns the rows, what each row of logits follows, and the row of logits after each entry of `tokens`, or -1.
        """
        count, particles, width = self.tokens.shape
        each, columns, span = xp.arange(count)[:, None, None], xp.arange(width), particles * width
        wanted = (starts[:, None, None] <= columns) & (columns < self.reach[:, :, None])
        cells = xp.full((count, span + 1), -1)  # For each slot, any entry that names it. The last takes the others.
        cells[each, xp.where(wanted, self.slots, span)] = xp.arange(span).reshape(particles, width)
        cells = cells[:, :span].reshape(-1)
        nodes, real, row_of = _compact(xp, cells >= 0, size.rows)

        requests, cells = nodes // span, xp.where(real, cells[nodes], COMMITTED - 1)
        line, column, origins = (requests, cells // width), cells % width, self.origins[requests]
        is_on_path = (columns <= column[:, None])[:, COMMITTED:]
        outputs, _, output_of = _compact(xp, real & (column >= self.ends[requests]), size.outputs)
        rows = RowArrays(
            tokens=xp.maximum(self.tokens[(*line, column)], 0),
            positions=origins + column,
            sequences=requests,
            slots=xp.where(real, origins + nodes % span, -1),
            prefixes=origins + xp.minimum(column + 1, COMMITTED),
            ancestor_slots=xp.where(is_on_path, origins[:, None] + self.slots[line][:, COMMITTED:], -1),
            tables=self.tables,
            outputs=outputs,
            most_rows=size.most_rows,
            transient_tables=self.transient_tables,
        )
        paths = Paths(requests[outputs], xp.where(is_on_path, self.tokens[line][:, COMMITTED:], -1)[outputs])
        places = output_of[row_of[each * span + self.slots]] if len(nodes) else self.slots
        return rows, paths, xp.where(wanted & (columns >= self.ends[:, None, None]), places, -1)


def _compact(xp: Arrays, wanted: Array, size: int) -> tuple[Array, Array, Array]:
    """The wanted indices, which a GPU pads to `size`; which of those are real; and each index's place among them."""
    counts = wanted.cumsum(0)
    places = xp.arange(wanted.sum() if xp.on_host else size)
    return xp.minimum(xp.searchsorted(counts, places), len(wanted) - 1), places < counts[-1:], counts - 1
