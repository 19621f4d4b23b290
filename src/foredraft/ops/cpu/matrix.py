"""A linear layer's weights, packed for the C++ kernels."""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from foredraft.ops import _native
from foredraft.ops.arrays import Floats
from foredraft.ops.dtype import DType, Tensor
from foredraft.ops.smoothing import SmoothedMatrix
from foredraft.ops.weight_blocks import fp8_to_floats, q4_z_to_q5_0

_HELD_AS = {DType.Q4_Z: DType.Q5_0, DType.FP8: DType.Q8_0}
"""The types that have no kernels, and the types whose kernels run them."""
_CONVERSIONS = {DType.Q4_Z: q4_z_to_q5_0, DType.FP8: fp8_to_floats}
_BLOCK_INPUTS = 64  # kBlock in csrc/kernels/kernels.h
_SUPERBLOCK_INPUTS = 256


class PackedMatrix(SmoothedMatrix):
    def __init__(
        self, device: _native.Device, outputs: int, inputs: int, dtype: DType, gated: bool, *memory: NDArray[np.uint8]
    ) -> None:
        """It starts as zeros, unless it is given the `memory` that already begins with its `contents`."""
        self.packed = _native.Matrix(device, _HELD_AS.get(dtype, dtype).name, outputs, inputs, gated, *memory)
        self.nbytes = self.packed.nbytes
        self.dtype = dtype

    def contents(self) -> NDArray[np.uint8]:
        """The weights without the bias, in a layout that is the same for every instruction set."""
        return self.packed.contents()

    def load(self, first_row: int, rows: Tensor) -> None:
        if rows.dtype == self.dtype.block and self.dtype in _CONVERSIONS:
            rows = _CONVERSIONS[self.dtype](rows)
        rows = np.ascontiguousarray(rows, None if self.dtype.quantized else self.dtype.block)
        scales = [] if self.input_scales is None else self.input_scales.tolist()
        self.packed.load(first_row, DType.of(rows).name, rows.view(np.uint8), scales)

    def load_bias(self, bias: Floats) -> None:
        self.packed.load_bias(bias.tolist())


def packed_bytes(rows: int, inputs: int, dtype: DType) -> int:
    """The size of a `PackedMatrix`. Its rows are padded to whole panels, and its inputs to whole blocks."""
    header, block = _panel_layout(dtype)
    return -(-rows // _native.BLOCK_OUTPUTS) * (header + -(-inputs // _BLOCK_INPUTS) * block)


@cache
def _panel_layout(dtype: DType) -> tuple[int, int]:
    """The bytes of a panel's header and of each of its blocks, from the sizes of two small matrices."""
    device = _native.Device(_native.instruction_sets()[0], 1, 1)
    memory = np.empty(2 * _SUPERBLOCK_INPUTS * _native.BLOCK_OUTPUTS, np.float32).view(np.uint8)
    one, two = (PackedMatrix(device, 1, count * _SUPERBLOCK_INPUTS, dtype, False, memory).nbytes for count in (1, 2))
    return 2 * one - two, (two - one) * _BLOCK_INPUTS // _SUPERBLOCK_INPUTS
