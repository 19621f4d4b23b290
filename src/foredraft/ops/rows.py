"""The input of one pass."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from foredraft.ops._native import BLOCK_OUTPUTS as BLOCK_OUTPUTS
from foredraft.ops._native import PAGE_SIZE as PAGE_SIZE


@dataclass
class Rows:
    """A flat set of rows from any number of sequences, with one entry a row in each of the first six lists.

    A sequence's pages give it numbered slots. Its committed tokens fill them in order, and drafts borrow the slots
    after those. A row writes its key and value to one slot, and then sees the first `prefix` slots followed by
    its `ancestor_slots`. That is its path. All rows of a pass write before any looks, so a path may name a later row:
    that is how a block attends in both directions. In a recurrent layer a path ends at the row's own slot, so a block
    is a chain there. Adjacent rows of one sequence share the reading of its cache.
    """

    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    sequences: list[int] = field(default_factory=list)
    """Indices into `tables`."""
    slots: list[int] = field(default_factory=list)
    prefixes: list[int] = field(default_factory=list)
    ancestor_slots: list[Sequence[int]] = field(default_factory=list)
    tables: list[Sequence[int]] = field(default_factory=list)
    """The page ids of each sequence."""
    outputs: list[int] = field(default_factory=list)
    """The rows whose logits the pass returns, in this order."""
    input_embeds: NDArray[np.float32] | None = None
    """[rows, width], for a pass that starts from these and not from the tokens."""
    aux_rows: "Rows | None" = None
    """Rows that join the pass at a later layer. In each layer they attend after these have written."""
    transient_tables: list[Sequence[int]] = field(default_factory=list)
    """Each sequence's page ids for the layers that read only recent slots, if they differ from `tables`."""
    states: list[Sequence[tuple[int, int]]] = field(default_factory=list)
    """For each sequence, pairs of a number of committed tokens and the id of the recurrent state after them. The pass
    starts from the first pair, and saves the others. Without any, it replays each sequence from its start."""
    blocks: Sequence[int] = ()
    """The blocks of `BLOCK_OUTPUTS` outputs that `linear_blocks` computes."""

    def __len__(self) -> int:
        return len(self.tokens)

    def add_sequence(self, pages: Sequence[int], tokens: Sequence[int] = (), start: int = 0) -> None:
        """Begin a sequence, with ordinary causal rows for `tokens`, the first of which is at position `start`."""
        end = start + len(tokens)
        self.sequences += [len(self.tables)] * len(tokens)
        self.tables.append(pages)
        self.tokens += tokens
        self.positions += range(start, end)
        self.slots += range(start, end)
        self.prefixes += range(start + 1, end + 1)
        self.ancestor_slots += [()] * len(tokens)

    def add_node(self, token: int, prefix: int, path: Sequence[int]) -> None:
        """Add a tree node to the latest sequence. `path` is the slots of its drafted ancestors, then its own.

        With an empty path it is the root: the last of the `prefix` committed tokens.
        """
        self.sequences.append(len(self.tables) - 1)
        self.tokens.append(token)
        self.positions.append(prefix + len(path) - 1)
        self.slots.append(path[-1] if path else prefix - 1)
        self.prefixes.append(prefix)
        self.ancestor_slots.append(path)

    def want_logits(self) -> None:
        """Ask for the logits of the latest row."""
        self.outputs.append(len(self.tokens) - 1)


def locate(pages: Sequence[int], slot: int) -> int:
    """Where a sequence's slot lies in the whole store."""
    return pages[slot // PAGE_SIZE] * PAGE_SIZE + slot % PAGE_SIZE


def block_count(outputs: int) -> int:
    return -(-outputs // BLOCK_OUTPUTS)


def block_outputs(blocks: Sequence[int]) -> NDArray[np.int64]:
    """The outputs that `linear_blocks` computes for these blocks, in its order."""
    return np.add.outer(BLOCK_OUTPUTS * np.array(blocks, np.int64), np.arange(BLOCK_OUTPUTS)).ravel()
