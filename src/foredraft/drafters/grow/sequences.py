"""A batch of decoding sequences as arrays, and the hidden states that a pass of the target gives for them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from foredraft.drafters.base import Context
from foredraft.ops.arrays import Array, Arrays
from foredraft.ops.row_arrays import RowArrays, padded_lists
from foredraft.ops.tree import Frontier
from foredraft.ops.verification import Selection
from foredraft.sampling.protocol import Paths


class LatestTokens:
    """Each seat's tokens from its latest step. The next step reads them here, so the host need not know them yet."""

    def __init__(self, xp: Arrays, seats: int, most: int) -> None:
        self.tokens = xp.full((seats, most), -1)


class Sequences(NamedTuple):
    """Each array has an entry for each sequence. The host fills them in from what it knows, and a launch calls
    `up_to_date` before anything else."""

    seats: Array
    """A running request keeps its seat, so a drafter can keep state for it in an array. Seat 0 is for padding."""
    lengths: Array
    last_tokens: Array
    capacities: Array
    """How many slots its pages have."""
    max_depths: Array
    """The most draft tokens on one path of its draft."""
    in_flight: Array
    """Whether it is in a step whose tokens the host has not read."""
    tables: Array
    transient_tables: Array | None = None
    latest: LatestTokens | None = None
    states: Array | None = None
    most_replayed: int = 0
    """These two are as in `RowArrays`, for a drafter that reads the target's recurrent states and saves none."""
    unread: Array | None = None
    """[sequences, tokens]: the tokens of that step, padded with -1."""

    @classmethod
    def of(cls, contexts: Sequence[Context], max_depth: int) -> "Sequences":
        """For drafting outside an engine. Each context must have a seat of its own."""
        columns = [
            (each.seat, len(each.tokens), each.tokens[-1], each.table.capacity, max_depth, 0) for each in contexts
        ]
        seats, lengths, last_tokens, capacities, depths, in_flight = np.array(columns).T
        tables = padded_lists([each.table.pages for each in contexts], 0)
        return cls(seats, lengths, last_tokens, capacities, depths, in_flight, tables)

    @property
    def count(self) -> int:  # type: ignore[override]
        return len(self.seats)

    def up_to_date(self, xp: Arrays) -> "Sequences":
        """Add the tokens that the host has not read."""
        if self.latest is None:
            return self
        unread = xp.where(self.in_flight[:, None] > 0, self.latest.tokens[self.seats], -1)
        counts = (unread >= 0).sum(1)
        return self._replace(
            lengths=self.lengths + counts,
            last_tokens=xp.where(counts > 0, unread[xp.arange(self.count), counts - 1], self.last_tokens),
            unread=unread,
        )

    def row_limits(self, xp: Arrays, max_rows: int) -> Array:
        """The most draft tokens that may be verified for each sequence, given its free slots."""
        return xp.minimum(self.capacities - self.lengths, max_rows)

    def paths(self, xp: Arrays, requests: Array, draft_tokens: Array) -> Paths:
        """What the samplers, which know only the tokens that the host has read, are told about some rows."""
        return Paths(
            requests, draft_tokens if self.unread is None else xp.concat([self.unread[requests], draft_tokens], 1)
        )

    def rows(
        self,
        xp: Arrays,
        requests: Array,
        tokens: Array,
        *,
        positions: Array,
        slots: Array,
        prefixes: Array,
        ancestor_slots: Array,
        most_rows: int,
    ) -> RowArrays:
        """Rows of these sequences, which all ask for logits. Those of a sequence of padding become padding."""
        return RowArrays(
            tokens=tokens,
            positions=positions,
            sequences=requests,
            slots=slots if xp.on_host else xp.where(self.seats[requests] > 0, slots, -1),
            prefixes=prefixes,
            ancestor_slots=ancestor_slots,
            tables=self.tables,
            outputs=xp.arange(len(tokens)),
            most_rows=most_rows,
            transient_tables=self.transient_tables,
        )

    def tree_rows(self, xp: Arrays, nodes: Frontier | Selection, offsets: Array, path_offsets: Array) -> RowArrays:
        """A row for each node of the sequences' trees, which sees the committed tokens and its own path.

        A root has its token's slot. `offsets` [nodes] and `path_offsets` [nodes, depth] count slots from there, and the
        second is padded with 0.
        """
        lengths = self.lengths[nodes.requests]
        roots, has_paths = lengths - 1, path_offsets.shape[1] > 0
        return self.rows(
            xp,
            nodes.requests,
            nodes.tokens,
            positions=roots + nodes.depths,
            slots=roots + offsets if xp.on_host else xp.where(nodes.real, roots + offsets, -1),
            prefixes=lengths,
            ancestor_slots=xp.where(path_offsets > 0, roots[:, None] + path_offsets, -1) if has_paths else path_offsets,
            most_rows=nodes.most,
        )


class Verified(NamedTuple):
    """The target's hidden states for the tokens that a pass has committed."""

    rows: RowArrays
    """A causal row for each token. Its `tokens` entry is the token that follows, its `input_embeds` are the states,
    and `outputs` has each sequence's last row. With `FINAL_STATES`, only rows that had logits are there."""
    seats: Array
    """The seat of each entry of `rows.outputs`."""

    def without_padding(self) -> "Verified":
        """A GPU's, once it has been read, for a model on the host."""
        rows, kept, is_real = self.rows, (self.rows.slots >= 0).nonzero()[0], self.seats > 0
        assert rows.input_embeds is not None
        outputs, states = kept.searchsorted(rows.outputs[is_real]), rows.input_embeds[kept]
        return Verified(rows.take(kept)._replace(outputs=outputs, input_embeds=states), self.seats[is_real])
