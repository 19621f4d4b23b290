"""`layout.Field` and the page size, in the form in which kernels may use constants."""

import triton.language as tl

from foredraft.ops.cuda.layout import Field
from foredraft.ops.rows import PAGE_SIZE

FIELDS = tl.constexpr(len(Field))
WRITTEN = tl.constexpr(Field.WRITTEN.value)
TABLE = tl.constexpr(Field.TABLE.value)
TAIL = tl.constexpr(Field.TAIL.value)
PREFIX = tl.constexpr(Field.PREFIX.value)
LENGTH = tl.constexpr(Field.LENGTH.value)
SHARED = tl.constexpr(Field.SHARED.value)
COMPANY = tl.constexpr(Field.COMPANY.value)
SPAN = tl.constexpr(Field.SPAN.value)
PAGE = tl.constexpr(PAGE_SIZE)
