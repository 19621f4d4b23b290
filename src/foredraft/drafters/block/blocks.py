"""Blocks as arrays: where each stands in its tree, and the rows of the pass that fills it."""

from typing import NamedTuple

from foredraft.drafters.grow.growth import Growth
from foredraft.ops.arrays import Array, Arrays, needed
from foredraft.ops.row_arrays import RowArrays


class Blocks(NamedTuple):
    """The inputs of a pass. Each is the last committed token, the draft tokens down to an anchor, and then masks."""

    requests: Array
    """[blocks]. It never falls."""
    places: Array
    """How many blocks of the same request come before it."""
    real: Array
    """False for padding."""
    shown: Array
    """[blocks, the trees' depth]: the draft tokens down to the anchor, padded with -1."""
    depths: Array
    """The depth of the last mask."""
    depth: int
    """No block is deeper than this."""
    most: int
    """No request has more blocks than this."""

    @classmethod
    def at_roots(cls, growth: Growth, depth: int) -> "Blocks":
        """A block for each request that the model drafts for."""
        xp, requests = growth.xp, needed(growth.xp, growth.wanted)
        return cls(
            requests=requests,
            places=xp.full((len(requests),), 0),
            real=growth.wanted[requests],
            shown=xp.full((len(requests), growth.tree.ancestors.shape[2]), -1),
            depths=xp.minimum(growth.sequences.max_depths[requests], depth),
            depth=depth,
            most=1,
        )

    def rows(self, growth: Growth, tokens: Array) -> tuple[RowArrays, Array]:
        """`block_rows` for these `tokens` [blocks, size], in the slots from the last committed token's on.

        The last `depth` rows predict the draft tokens. Those down to a block's anchor ask for no logits.
        """
        xp, size = growth.xp, tokens.shape[1]
        starts = growth.sequences.lengths[self.requests] - 1
        firsts = growth.sequences.rows(
            xp,
            self.requests,
            tokens[:, 0],
            positions=starts,
            slots=xp.where(self.real, starts + self.places * size, -1),
            prefixes=starts,
            ancestor_slots=xp.full((len(starts), 0), -1),
            most_rows=self.most,
        )
        is_drafted = xp.arange(self.depth) >= (self.shown >= 0).sum(1)[:, None]
        return block_rows(xp, firsts, tokens, self.depths + (size - self.depth), is_drafted)


def block_rows(xp: Arrays, firsts: RowArrays, tokens: Array, sizes: Array, wanted: Array) -> tuple[RowArrays, Array]:
    """Turn each row of `firsts` into a block of rows, which see its path and one another.

    A block has the first `sizes` of its `tokens` [blocks, size]. `wanted` [blocks, depth] says which of the last
    `depth` columns ask for logits. The second result has that shape, and gives each one's place among the outputs.
    """
    size, skipped = tokens.shape[1], tokens.shape[1] - wanted.shape[1]
    is_real = (xp.arange(size) < sizes[:, None]) & (firsts.slots[:, None] >= 0)
    slots = xp.where(is_real, firsts.slots[:, None] + xp.arange(size), -1)
    (entries, row_numbers), (outputs, output_numbers) = packed(xp, is_real), packed(xp, wanted & is_real[:, skipped:])
    blocks = entries // size
    rows = RowArrays(
        tokens=tokens.reshape(-1)[entries],
        positions=firsts.positions[blocks] + entries % size,
        sequences=firsts.sequences[blocks],
        slots=slots.reshape(-1)[entries],
        prefixes=firsts.prefixes[blocks],
        ancestor_slots=joined_lists(xp, firsts.ancestor_slots, slots)[blocks],
        tables=firsts.tables,
        outputs=row_numbers[:, skipped:].reshape(-1)[outputs],
        most_rows=firsts.most_rows * size,
        transient_tables=firsts.transient_tables,
        states=firsts.states,
        most_replayed=firsts.most_replayed,
    )
    return rows, output_numbers


def lone_rows(xp: Arrays, tokens: Array, input_embeds: Array | None = None) -> RowArrays:
    """Rows for a pass that attends to nothing."""
    count = len(tokens)
    zeros = xp.full((count,), 0)
    return RowArrays(
        tokens=tokens,
        positions=zeros,
        sequences=zeros,
        slots=zeros,
        prefixes=zeros + 1,
        ancestor_slots=xp.full((count, 0), -1),
        tables=zeros[None, :1],
        outputs=xp.arange(count),
        most_rows=count,
        input_embeds=input_embeds,
    )


def packed(xp: Arrays, wanted: Array) -> tuple[Array, Array]:
    """The flat indices of the `needed` entries of a mask, and in the mask's shape, each entry's place among them."""
    entries = needed(xp, wanted.reshape(-1))
    return entries, (wanted.reshape(-1).cumsum(0) - 1 if xp.on_host else entries).reshape(wanted.shape)


def joined_lists(xp: Arrays, first: Array, second: Array) -> Array:
    """Row by row, the entries of `first` and then those of `second`. All three are padded with -1."""
    (count, width), total = first.shape, first.shape[1] + second.shape[1]
    if not width:
        return second
    columns, lengths = xp.arange(total), (first >= 0).sum(1)[:, None]
    sources = xp.where(columns < lengths, columns, xp.minimum(columns - lengths + width, total))
    return xp.concat([first, second, xp.full((count, 1), -1)], 1)[xp.arange(count)[:, None], sources]
