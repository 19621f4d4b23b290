"""The column numbers of `layout` and the page size as `tl.constexpr`, the only kind of global that a kernel may use."""

import triton.language as tl

from foredraft.ops.cuda.layout import Field, Split
from foredraft.ops.rows import PAGE_SIZE

FIELDS = tl.constexpr(len(Field))
SLOT = tl.constexpr(Field.SLOT.value)
PAGE_TABLE = tl.constexpr(Field.PAGE_TABLE.value)
ANCESTORS = tl.constexpr(Field.ANCESTORS.value)
PREFIX_LENGTH = tl.constexpr(Field.PREFIX_LENGTH.value)
KV_LENGTH = tl.constexpr(Field.KV_LENGTH.value)
SHARED_LENGTH = tl.constexpr(Field.SHARED_LENGTH.value)
SPLIT_LENGTH = tl.constexpr(Field.SPLIT_LENGTH.value)

SPLIT_FIELDS = tl.constexpr(len(Split))
FIRST_ROW = tl.constexpr(Split.FIRST_ROW.value)
ROWS = tl.constexpr(Split.ROWS.value)
INDEX = tl.constexpr(Split.INDEX.value)
END = tl.constexpr(Split.END.value)

PAGE = tl.constexpr(PAGE_SIZE)
