"""The columns of `layout.attention` and the page size as `tl.constexpr`, the only kind of global for a kernel."""

import triton.language as tl

from foredraft.ops.cache_spec import KV_GROUP
from foredraft.ops.cuda.layout.attention import Field, Piece
from foredraft.ops.rows import PAGE_SIZE

FIELDS, PIECE_FIELDS = tl.constexpr(len(Field)), tl.constexpr(len(Piece))
SLOT, POSITION, PAGE_TABLE, ANCESTORS, PREFIX, START, SHARED, LENGTH, CHUNK, FIRST_PARTIAL, PARTIALS = (
    tl.constexpr(field.value) for field in Field
)
FIRST_ROW, ROWS, INDEX, FIRST_CHUNK, LAST_CHUNK, BEGIN, END = (tl.constexpr(field.value) for field in Piece)

PAGE, SCALE_GROUP = tl.constexpr(PAGE_SIZE), tl.constexpr(KV_GROUP)
