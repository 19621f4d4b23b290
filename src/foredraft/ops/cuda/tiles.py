"""How a linear layer's work is divided among programs. The rules follow timings on an H100.

Only `choose_splits` changes the order of a sum, and it does not know the number of rows. A tile changes no bit, because
the tensor cores add 16 inputs at a time, from the first to the last, whatever the tile's shape.
"""

from functools import cache
from typing import NamedTuple

import torch
import triton

from foredraft.ops.cuda.formats import STEP, Format

MOST_ARRIVALS = 128
"""A matrix's splits run as programs of their own only if it has fewer tiles than this."""

_MIN_PROGRAMS = 96  # So many keep most multiprocessors busy.
_MOST_SPLITS = 8
_PIPELINE_BYTES = 216 << 10  # A program uses at most this much shared memory for its loads.
_LEAST_SHARED_BYTES = 99 << 10  # Every GPU of compute capability 8.0 or later gives a program this much.


class Tile(NamedTuple):
    """The block of rows and outputs that a program computes, and how many inputs it reads in each step."""

    rows: int
    outputs: int
    inputs: int
    stages: int
    """The depth of the pipeline of loads, which shared memory holds."""
    warps: int


class Product(NamedTuple):
    """What the choice of a tile depends on, beside the rows."""

    outputs: int
    """All that one row needs, over its experts and both halves of a gated matrix."""
    inputs: int
    format: Format | None
    input_dtype: torch.dtype


class Splits(NamedTuple):
    number: int
    inputs: int
    """The length of each but the last, which may be shorter but is never empty."""


@cache
def choose_splits(product: Product) -> Splits:
    """How the inputs are cut into runs. Each run is summed apart, and the sums are then added in order.

    That gives a narrow matrix enough programs. 16-bit weights get narrower tiles instead.
    """
    splits = 1
    if product.format or product.input_dtype == torch.float32:
        while splits < _MOST_SPLITS and splits * product.outputs < 128 * 128 and 2 * splits * STEP <= product.inputs:
            splits *= 2
    length = -(-product.inputs // (splits * STEP)) * STEP
    return Splits(-(-product.inputs // length), length)


@cache
def choose_tile(product: Product, rows: int, shared: int) -> Tile:
    """The tile for so many rows of each matrix or expert, on a GPU with so much shared memory for a program."""
    rows = max(16, triton.next_power_of_2(rows))
    if product.format:
        return _quantized_tile(product, product.format, min(rows, 64), shared)
    if product.input_dtype == torch.float32:  # These are summed without the tensor cores, and are usually small.
        return Tile(min(rows, 32), 32, 32, 3, 4)
    if rows > 64:
        return Tile(128, 128, 64, 3 if shared <= _LEAST_SHARED_BYTES else 4, 8)
    # A pipeline that fills most of the shared memory keeps enough loads in flight. It also spreads the programs one to
    # a multiprocessor, where smaller ones that start early under PDL would crowd onto the few that are free.
    outputs = next((width for width in (64, 32) if product.outputs >= _MIN_PROGRAMS * width), 16)
    step = max(16, min(256, triton.next_power_of_2(product.inputs)))
    while (stages := min(shared, 192 << 10) // (2 * (rows + outputs) * step)) < 3:
        step //= 2
    return Tile(rows, outputs, step, min(stages, 6), 4)


def _quantized_tile(product: Product, layout: Format, rows: int, shared: int) -> Tile:
    """The first tile whose pipeline fits. At few rows, a matrix with few programs wants the deeper one."""
    programs = choose_splits(product).number * product.outputs // 128
    depths = (5, 4, 3) if rows < 64 and programs <= 128 else (3,)
    widths = (128, 64) if programs >= _MIN_PROGRAMS else (64,)
    record = 4 * sum(layout.words)
    is_light = not layout.high_bits and layout.groups == 2  # Any other needs too many registers for 4 warps.
    for tile_rows in (rows, rows // 2):
        for outputs in widths:
            for stages in depths:
                # Before Hopper, which is also where shared memory is small, the pipeline holds one stage less.
                buffers = stages - (shared < _PIPELINE_BYTES)
                if buffers * (2 * tile_rows * STEP + outputs * record) <= min(shared, _PIPELINE_BYTES) - 2048:
                    return Tile(
                        tile_rows, outputs, STEP, stages, 4 if outputs == 64 or (is_light and tile_rows == 16) else 8
                    )
    raise AssertionError("No tile fits.")


@cache
def shared_bytes(device: torch.device) -> int:
    """The most shared memory that a program may have."""
    if device.type != "cuda":
        return _LEAST_SHARED_BYTES
    return int(triton.runtime.driver.active.utils.get_device_properties(device.index)["max_shared_mem"])
