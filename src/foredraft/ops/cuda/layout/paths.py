"""What the kernels that plan a pass all need: the rows of a sequence, the lengths of their paths, and their slots."""

import triton
import triton.language as tl

from foredraft.ops.cuda.layout.records import PAGE

_BLOCK = tl.constexpr(512)


@triton.jit
def find_rows(keys, key, outputs, slots, count):
    """The first place at which `keys` holds `key`, and the end of that run. Then the same without padding at its ends.

    A place is a row, or an entry of `outputs` if that is given. A run that is empty has a first place beyond its end.
    """
    first, end, first_real, end_real = count, count * 0, count, count * 0
    for block in range(0, count, _BLOCK):
        place = block + tl.arange(0, _BLOCK)
        own = tl.load(keys + place, place < count, other=-1) == key
        row = place if outputs is None else tl.load(outputs + place, own, other=0)
        real = tl.load(slots + row, own, other=-1) >= 0
        first = tl.minimum(first, tl.min(tl.where(own, place, count)))
        end = tl.maximum(end, tl.max(tl.where(own, place + 1, 0)))
        first_real = tl.minimum(first_real, tl.min(tl.where(real, place, count)))
        end_real = tl.maximum(end_real, tl.max(tl.where(real, place + 1, 0)))
    return first, end, first_real, end_real


@triton.jit
def count_ancestors(ancestors, present, depth, last=None):
    """How many slots there are in each of the padded lists that `ancestors` [rows] points to.

    With `last` [rows], each list is counted only as far as that slot.
    """
    counts = tl.zeros(present.shape, tl.int32)
    for block in range(0, depth, 16):
        level = block + tl.arange(0, 16)[None, :]
        listed = tl.load(ancestors[:, None] + level, present[:, None] & (level < depth), other=-1)
        is_counted = listed >= 0 if last is None else (listed >= 0) & (listed == last[:, None])
        counts = tl.maximum(counts, tl.max(tl.where(is_counted, level + 1, 0), 1))
    return counts


@triton.jit
def locate(table, slots):
    """`rows.locate` with the page table that `table` points to. A negative slot gives -1."""
    return tl.where(slots >= 0, tl.load(table + slots // PAGE, slots >= 0, other=0) * PAGE + slots % PAGE, -1)
