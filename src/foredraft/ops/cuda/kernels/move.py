"""Copies slots of the KV cache in all the layers of a stack, and touches no memory for padding."""

import torch
import triton
import triton.language as tl

_BLOCK = 2048


def move_slots(stack: torch.Tensor, sources: torch.Tensor, destinations: torch.Tensor) -> None:
    """Read all the sources in `stack` [layers, slots, ...], and then write them. A destination of -1 is skipped."""
    (layers, slots, width), count = stack.flatten(2).shape, len(sources)
    if not count:
        return
    staged, columns = stack.new_empty((layers, count, width)), min(_BLOCK, triton.next_power_of_2(width))
    grid = triton.cdiv(count, _BLOCK // columns), layers, triton.cdiv(width, columns)
    for reads in (True, False):
        _move[grid](
            stack, staged, sources, destinations, count, slots,
            READS=reads, WIDTH=width, BLOCK_SLOTS=_BLOCK // columns, BLOCK=columns,
        )  # fmt: skip


@triton.jit(do_not_specialize=["sources", "destinations", "count", "slots"])
def _move(
    stack, staged, sources, destinations, count, slots,
    READS: tl.constexpr, WIDTH: tl.constexpr, BLOCK_SLOTS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    move, layer = (tl.program_id(0) * BLOCK_SLOTS + tl.arange(0, BLOCK_SLOTS))[:, None], tl.program_id(1).to(tl.int64)
    column = (tl.program_id(2) * BLOCK + tl.arange(0, BLOCK))[None, :]
    destination = tl.load(destinations + move, move < count, other=-1)
    mask = (destination >= 0) & (column < WIDTH)
    stack, staged = stack + layer * slots * WIDTH + column, staged + (layer * count + move) * WIDTH + column
    if READS:
        tl.store(staged, tl.load(stack + tl.load(sources + move, destination >= 0, other=0) * WIDTH, mask), mask)
    else:
        tl.store(stack + destination * WIDTH, tl.load(staged, mask), mask)
