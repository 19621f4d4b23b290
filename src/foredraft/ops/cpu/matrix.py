"""A linear layer's weights, packed for the C++ kernels."""

import numpy as np
from numpy.typing import NDArray

from foredraft.ops import _native
from foredraft.ops.dtype import DType, Tensor
from foredraft.ops.protocol import Floats, Norm


class PackedMatrix:
    def __init__(self, packed: _native.Matrix, dtype: DType) -> None:
        self.packed = packed
        self.nbytes = packed.nbytes
        self.dtype = dtype
        self.input_scales: Floats | None = None

    def fold_norm_scales(self, norm: Norm) -> None:
        """Take over the square root of the weights of the norm that feeds the matrix, before it is quantised.

        Inputs that the norm makes large then get finer weights, and crowd out their neighbours less when the inputs
        are quantised in turn. `linear` takes as much out of the norm, so the layer computes what it did.
        These scales are computed again for cached weights, so any change to them needs a new kPackingVersion.
        """
        sizes = np.abs(norm.weight)
        lower_median = np.sort(sizes)[(len(sizes) - 1) // 2]
        self.input_scales = np.sqrt(np.clip(sizes / max(lower_median, np.float32(1e-12)), 0.05, 20))

    def contents(self) -> NDArray[np.uint8]:
        """The weights without the bias, in a layout that is the same for every instruction set."""
        return self.packed.contents()

    def load(self, first_row: int, rows: Tensor) -> None:
        rows = np.ascontiguousarray(rows, None if self.dtype.quantized else self.dtype.block)
        scales = [] if self.input_scales is None else self.input_scales.tolist()
        self.packed.load(first_row, DType.of(rows).name, rows.view(np.uint8), scales)

    def load_bias(self, bias: Floats) -> None:
        self.packed.load_bias(bias.tolist())
