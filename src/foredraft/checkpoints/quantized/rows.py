"""Turns the rows of a stored matrix into floats, or into the blocks of the type that holds them exactly."""

import numpy as np
from numpy.typing import NDArray

from foredraft.checkpoints.quantized.layouts import StoredMatrix
from foredraft.ops.dtype import DType, Tensor
from foredraft.ops.weight_blocks import FP4_VALUES, FP8_VALUES, Codes, float_blocks, integer_blocks

_WEIGHTS_AT_ONCE = 1 << 19  # The temporary arrays then stay in the processor's cache.
_LARGEST_SCALE = 2.0**14  # FP8 that is rounded to int8 needs scales 3.5 times as large, and fp16 ends at 65,504.
_SCALE_TOLERANCE = 2.0**-8  # This is the precision of bf16.


class RowReader:
    """It reads the matrix's scales, zero points and groups once, and checks them against the config."""

    def __init__(self, matrix: StoredMatrix) -> None:
        self._matrix, self._scheme = matrix, matrix.scheme
        self._scales = np.broadcast_to(self._read_scales(), matrix.grid)
        self._zeros = np.broadcast_to(self._read_zeros(), matrix.grid)
        self._groups = self._read_groups()

    def read(self, first: int, count: int, dtype: DType) -> Tensor:
        """`dtype` is a float type, or the scheme's `exact_type`."""
        step, end = max(1, _WEIGHTS_AT_ONCE // self._matrix.inputs), first + count
        rows = np.empty((count, self._matrix.inputs // dtype.block_size), dtype.block)
        for start in range(first, end, step):
            rows[start - first :][:step] = self._convert(start, min(step, end - start), dtype)
        return rows

    def scales_fit_fp16(self) -> bool:
        """Whether rounding changes every scale only a little, beside its own size or the usual one."""
        if self._scheme.title == "MXFP4":  # Its type has exponents in place of scales.
            return True
        sizes = np.abs(self._scales)
        if (largest := sizes.max()) > _LARGEST_SCALE:
            raise self._matrix.parts.misfit("", f"has a scale of {largest:.3g}, which is too large for the kernels")
        return bool((np.abs(sizes.astype(np.float16) - sizes) <= _SCALE_TOLERANCE * sizes.clip(sizes.mean())).all())

    def _convert(self, first: int, count: int, dtype: DType) -> Tensor:
        codes, rows = self._matrix.codes(first, count), np.arange(first, first + count) // self._scheme.group_rows

        def per_block(grid: Tensor) -> Tensor:
            return grid[rows].take(self._groups[:: dtype.block_size], axis=1)

        scales = per_block(self._scales)
        if not self._scheme.floating:
            zeros = per_block(self._zeros)
            if dtype.quantized:
                return integer_blocks(dtype, codes, zeros, scales)
            return scales * (codes.astype(np.int16) - zeros)
        if self._scheme.bits == 8 and (codes | 0x80).max() == 0xFF:
            raise self._matrix.parts.misfit("", "has values that are not numbers")
        if dtype.quantized:
            return float_blocks(dtype, codes, scales)
        return scales * (FP8_VALUES if self._scheme.bits == 8 else FP4_VALUES).take(codes)

    def _read_scales(self) -> NDArray[np.float32]:
        if not np.isfinite(scales := self._matrix.scales()).all():
            raise self._matrix.parts.misfit("", "has scales that are not finite")
        return scales

    def _read_zeros(self) -> Codes:
        zeros, middle = self._matrix.zeros(), np.array(2 ** (self._scheme.bits - 1), np.uint8)
        if zeros is not None and self._scheme.symmetric and (zeros != middle).any():
            problem = f"has zero points other than {middle}, where its config says that it is symmetric"
            raise self._matrix.parts.misfit("", problem)
        return middle if zeros is None else zeros

    def _read_groups(self) -> Tensor:
        matrix, listed = self._matrix, self._matrix.groups()
        in_order = np.arange(matrix.inputs) // (self._scheme.group_size or matrix.inputs)
        if listed is None:
            return in_order
        if not 0 <= listed.min() <= listed.max() < matrix.grid[1]:
            raise matrix.parts.misfit("", f"has a g_idx that leads beyond its {matrix.grid[1]} groups")
        if not self._scheme.act_order and not np.array_equal(listed, in_order):
            raise matrix.parts.misfit("", "has a g_idx that reorders its inputs, though its config has no act-order")
        return listed
