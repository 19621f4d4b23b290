"""A linear layer's weights, packed for the C++ kernels."""

from collections.abc import Iterable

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
_SAMPLED_ROWS = 4  # `balance` reads one in so many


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

    def balance(self, chunks: Iterable[Tensor]) -> None:
        """Prepare a rotated type for rows like these, before any is loaded.

        An input whose weights are mostly tiny tends to be huge, and the transform would give those weights the rounding
        error of all the others. So they are scaled up and the input down, as AWQ does from calibration text. This about
        halves SmolLM2-1.7B's divergence in 4 bits. Scaling large weights down as well harms the head.
        """
        roots = sum(np.sqrt(np.abs(rows[::_SAMPLED_ROWS], dtype=np.float32)).sum(0) for rows in chunks)
        typical = np.square(roots) + np.float32(1e-30)  # A few large weights hardly move this mean.
        self.packed.load_balance((np.clip(typical / np.median(typical), 0.02, 1) ** 0.75).tolist())

    def load_bias(self, bias: Floats) -> None:
        self.packed.load_bias(bias.tolist())


def packed_bytes(rows: int, inputs: int, dtype: DType) -> int:
    """The size of a `PackedMatrix`. Its rows are padded to whole panels, and its inputs to whole blocks."""
    return _native.Matrix.size(_HELD_AS.get(dtype, dtype).name, rows, inputs)
