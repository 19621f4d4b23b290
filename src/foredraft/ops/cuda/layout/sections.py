"""What all sections share, and the simple ones."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from foredraft.ops.rows import Rows

Ints = NDArray[np.int32]
Array = Any
"""A field of a plan: an int32 array on the host, and a tensor once it has been uploaded."""

BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 320, 384, 448, 512)
"""The row counts to which a pass is padded. A longer pass is padded to a multiple of `_LONG_STEP`."""

_LONG_STEP = 128
_FREE_OUTPUTS = 64  # Up to this many rows, the logits of all rows cost no more than those of one.


class Section(Protocol):
    """A hashable description of what some operations need to know about the rows."""

    def plan(self, rows: Rows) -> tuple[Array | int, ...]:
        """A named tuple of arrays and sizes. Passes with equal sizes and shapes share their buffers and their graph."""


class TokenPlan(NamedTuple):
    tokens: Array
    positions: Array
    sequences: Array
    outputs: Array
    """The rows whose logits are wanted."""


@dataclass(frozen=True)
class Tokens:
    def plan(self, rows: Rows) -> TokenPlan:
        tokens, positions, sequences = (
            padded(each, bucket(len(rows))) for each in (rows.tokens, rows.positions, rows.sequences)
        )
        return TokenPlan(tokens, positions, sequences, padded(rows.outputs, output_bucket(rows)))


class BlockPlan(NamedTuple):
    blocks: Array


@dataclass(frozen=True)
class Blocks:
    """The blocks of outputs that `linear_blocks` computes."""

    most: int

    def plan(self, rows: Rows) -> BlockPlan:
        return BlockPlan(padded(rows.blocks, self.most, fill=-1))


def bucket(count: int) -> int:
    """The size to which `count` rows are padded."""
    return count + -count % _LONG_STEP if count > BUCKETS[-1] else BUCKETS[bisect_left(BUCKETS, count)]


def output_bucket(rows: Rows) -> int:
    """The size to which the rows that ask for logits are padded."""
    size, outputs = bucket(len(rows)), len(rows.outputs)
    return size if size <= _FREE_OUTPUTS else min(size, capacity(outputs, 16, 2))


def capacity(count: int, least: int, factor: int = 4) -> int:
    """The first of least, least * factor, least * factor ** 2 and so on that holds `count`."""
    while least < count:
        least *= factor
    return least


def padded(values: ArrayLike, size: int, *columns: int, fill: ArrayLike = 0) -> Ints:
    """An array [size, *columns] that starts with the values."""
    given, result = np.asarray(values, np.int32).reshape(-1, *columns), np.empty((size, *columns), np.int32)
    result[: len(given)], result[len(given) :] = given, fill
    return result


def end_to_end(lists: Iterable[Sequence[int]]) -> tuple[Ints, list[int]]:
    """All the lists in one array, and the index at which each begins."""
    starts = list(accumulate(map(len, lists := list(lists)), initial=0))
    return np.fromiter(chain.from_iterable(lists), np.int32, starts.pop()), starts
