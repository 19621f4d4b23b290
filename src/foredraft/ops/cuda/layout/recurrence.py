"""The sections of the layers that carry a state: which records each token convolves, and the order of the scan."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import numpy as np

from foredraft.ops.cuda.layout.sections import Array, Ints, bucket, capacity, end_to_end, padded
from foredraft.ops.rows import PAGE_SIZE, Rows

_MIN_STEPS = 256


class _Token(NamedTuple):
    sequence: int
    prefix: int
    ancestors: tuple[int, ...]
    """The slots of its drafted ancestors and then its own, if it is a draft token."""


class ConvolutionPlan(NamedTuple):
    taps: Array
    """[rows, taps]: the slots of the whole cache that each row convolves, its own being last, or -1 for none."""


@dataclass(frozen=True)
class Convolution:
    taps: int

    def plan(self, rows: Rows) -> ConvolutionPlan:
        return ConvolutionPlan(_tap_slots(rows, _row_tokens(rows), self.taps, bucket(len(rows))))


class ScanPlan(NamedTuple):
    taps: Array
    """As in `ConvolutionPlan`, for the padded rows and then for the earlier tokens that are replayed."""
    sequences: Array
    """[sequences, 4]: the id of the state to start from or -1, the first step, the first draft step, and the end."""
    steps: Array
    """[steps, 2]: an index into `taps`, and a number. For a committed token that is the id under which to save the
    state after it, or -1. For a draft token it is its depth, so that 0 returns to the last committed state."""


@dataclass(frozen=True)
class Scan:
    """A sequence's scan goes from its saved state through its committed tokens, and then down to each leaf of its tree.

    Paths that share draft tokens repeat them, which costs less than keeping a state for each open branch.
    """

    taps: int

    def plan(self, rows: Rows) -> ScanPlan:
        size, own = bucket(len(rows)), _row_tokens(rows)
        numbers, replayed = {token: row for row, token in enumerate(own)}, list[_Token]()

        def number(token: _Token) -> int:
            if token not in numbers:
                numbers[token] = size + len(replayed)
                replayed.append(token)
            return numbers[token]

        sequences, steps = [], list[tuple[int, int]]()
        for sequence, members in groupby(own, lambda token: token.sequence):
            tokens, first_step = list(members), len(steps)
            (start, state), *saves = rows.states[sequence] if rows.states else [(0, 0)]
            length, saved = max(token.prefix for token in tokens), dict(saves)
            steps += ((number(_Token(sequence, end, ())), saved.get(end, -1)) for end in range(start + 1, length + 1))
            first_draft, parents = len(steps), {token.ancestors[:-1] for token in tokens}
            for path in (token.ancestors for token in tokens if token.ancestors not in parents):
                steps += ((number(_Token(sequence, length, path[: depth + 1])), depth) for depth in range(len(path)))
            sequences.append((state if start else -1, first_step, first_draft, len(steps)))

        # There is always room to replay a page of each sequence, so that the sizes do not change from step to step.
        count = capacity(len(sequences), 1, 2)
        room = capacity(len(replayed), PAGE_SIZE * count, 2)
        return ScanPlan(
            taps=np.vstack([_tap_slots(rows, own, self.taps, size), _tap_slots(rows, replayed, self.taps, room)]),
            sequences=padded(sequences, count, 4, fill=[-1, 0, 0, 0]),
            steps=padded(steps, capacity(len(steps), max(_MIN_STEPS, size + room)), 2),
        )


def _row_tokens(rows: Rows) -> list[_Token]:
    return list(map(_Token, rows.sequences, rows.prefixes, map(tuple, rows.ancestor_slots)))


def _tap_slots(rows: Rows, tokens: Sequence[_Token], taps: int, size: int) -> Ints:
    pages, starts = end_to_end(rows.transient_tables or rows.tables)
    paths = [[*range(prefix - taps, prefix), *ancestors][-taps:] for _, prefix, ancestors in tokens]
    slots = np.array(paths, np.int32).reshape(-1, taps)
    tables = np.array([starts[token.sequence] for token in tokens], np.int32)[:, None]
    located = pages[tables + slots.clip(0) // PAGE_SIZE] * PAGE_SIZE + slots % PAGE_SIZE
    return padded(np.where(slots < 0, -1, located), size, taps, fill=-1)
