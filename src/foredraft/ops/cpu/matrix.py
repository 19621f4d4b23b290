"""A linear layer's weights, packed for the C++ kernels."""

import numpy as np
from numpy.typing import NDArray

from foredraft.ops import _native
from foredraft.ops.dtype import DType, Tensor
from foredraft.ops.protocol import Floats
from foredraft.ops.smoothing import SmoothedMatrix


class PackedMatrix(SmoothedMatrix):
    def __init__(self, packed: _native.Matrix, dtype: DType) -> None:
        self.packed = packed
        self.nbytes = packed.nbytes
        self.dtype = dtype

    def contents(self) -> NDArray[np.uint8]:
        """The weights without the bias, in a layout that is the same for every instruction set."""
        return self.packed.contents()

    def load(self, first_row: int, rows: Tensor) -> None:
        rows = np.ascontiguousarray(rows, None if self.dtype.quantized else self.dtype.block)
        scales = [] if self.input_scales is None else self.input_scales.tolist()
        self.packed.load(first_row, DType.of(rows).name, rows.view(np.uint8), scales)

    def load_bias(self, bias: Floats) -> None:
        self.packed.load_bias(bias.tolist())
