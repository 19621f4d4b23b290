"""The columns of the arrays that describe attention. A kernel's globals must be `tl.constexpr`, so each has a twin."""

from enum import IntEnum

import triton.language as tl

from foredraft.ops.cache_spec import KV_GROUP
from foredraft.ops.rows import PAGE_SIZE


class Field(IntEnum):
    """The columns of a row's record. Its path is its prefix and then its ancestors."""

    SLOT = 0
    """The slot of the whole KV cache to which the row writes, or -1 for a row of padding."""
    POSITION = 1
    PAGE_TABLE = 2
    """The index in `lists` at which the page table of the row's sequence begins."""
    ANCESTORS = 3
    """The index in `lists` at which the row's ancestor slots begin."""
    PREFIX = 4
    """The length of its prefix."""
    START = 5
    """The index on its path at which its window begins."""
    SHARED = 6
    """The pieces cover its path up to this index. The row reads the remaining keys by itself."""
    LENGTH = 7
    """The length of its path."""
    CHUNK = 8
    """The chunk whose softmax its own keys go on with."""
    FIRST_PARTIAL = 9
    """Where the result of its first piece lies among all partial results. Those of the others follow."""
    PARTIALS = 10
    """The number of pieces that hold any of its keys."""


class Piece(IntEnum):
    FIRST_ROW = 0
    ROWS = 1
    """The number of rows. It is 0 in a piece that is only padding."""
    INDEX = 2
    """Its number among the pieces of its group."""
    FIRST_CHUNK = 3
    LAST_CHUNK = 4
    BEGIN = 5
    END = 6
    """None of the group's rows shares a key outside [BEGIN, END)."""


FIELDS, PIECE_FIELDS = tl.constexpr(len(Field)), tl.constexpr(len(Piece))
SLOT, POSITION, PAGE_TABLE, ANCESTORS, PREFIX, START, SHARED, LENGTH, CHUNK, FIRST_PARTIAL, PARTIALS = (
    tl.constexpr(field.value) for field in Field
)
FIRST_ROW, ROWS, INDEX, FIRST_CHUNK, LAST_CHUNK, BEGIN, END = (tl.constexpr(field.value) for field in Piece)

PAGE, SCALE_GROUP = tl.constexpr(PAGE_SIZE), tl.constexpr(KV_GROUP)
