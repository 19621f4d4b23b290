"""The types in which weights are stored, as NumPy types, so that reading a model needs no PyTorch."""

from enum import Enum
from typing import Any

import numpy as np
from ml_dtypes import bfloat16
from numpy.typing import NDArray

from foredraft.params import Quantization

Tensor = NDArray[Any]
"""Weights in one of the types of `DType`. In a quantised type, each element of the array is a block of weights."""


class DType(Enum):
    """All but the last four have the name that safetensors or GGUF gives them. csrc/kernels/formats has the CPU's."""

    BF16 = np.dtype(bfloat16), 1
    F16 = np.dtype(np.float16), 1
    F32 = np.dtype(np.float32), 1
    Q8_0 = np.dtype([("scale", np.float16), ("values", np.int8, 32)]), 32
    Q4_0 = np.dtype([("scale", np.float16), ("values", np.uint8, 16)]), 32
    MXFP4 = np.dtype([("exponent", np.uint8), ("values", np.uint8, 16)]), 32
    # The blocks of these types are plain bytes, in GGUF's layouts.
    Q5_0 = np.dtype([("Q5_0", np.uint8, 22)]), 32
    IQ4_NL = np.dtype([("IQ4_NL", np.uint8, 18)]), 32
    Q2_K = np.dtype([("Q2_K", np.uint8, 84)]), 256
    Q3_K = np.dtype([("Q3_K", np.uint8, 110)]), 256
    Q4_K = np.dtype([("Q4_K", np.uint8, 144)]), 256
    Q5_K = np.dtype([("Q5_K", np.uint8, 176)]), 256
    Q6_K = np.dtype([("Q6_K", np.uint8, 210)]), 256
    IQ4_XS = np.dtype([("IQ4_XS", np.uint8, 136)]), 256
    # These two are ours. They hold what AWQ, GPTQ, compressed-tensors and FP8 checkpoints have where no GGUF type does.
    Q4_Z = np.dtype([("scale", np.float32), ("zero", np.uint8), ("values", np.uint8, 64)]), 128
    """weight = scale * (code - zero). Each byte has an even input's code in its low half, and the next in its high."""
    FP8 = np.dtype([("scale", np.float32), ("values", np.uint8, 128)]), 128
    """weight = scale * value, where a value is a float8_e4m3fn."""
    # `quantize` makes these two on a CPU, where they exist only packed. See csrc/kernels/formats/rotated.h.
    Q8_H = np.dtype([("Q8_H", np.uint8, 260)]), 256
    Q4_H = np.dtype([("Q4_H", np.uint8, 140)]), 256

    def __init__(self, block: np.dtype[Any], block_size: int) -> None:
        self.block = block
        """The bytes of `block_size` consecutive weights of a row, exactly as a file has them."""
        self.block_size = block_size

    @classmethod
    def of(cls, tensor: Tensor) -> "DType":
        return next(dtype for dtype in cls if dtype.block == tensor.dtype)

    @property
    def quantized(self) -> bool:
        return self.block_size > 1


QUANTIZED: dict[Quantization, DType] = {"int8": DType.Q8_0, "int4": DType.Q4_0}
"""The type that each value of the `quantize` setting stands for."""
ROTATED = {DType.Q8_0: DType.Q8_H, DType.Q4_0: DType.Q4_H}
"""The faster types that a CPU takes instead, for a matrix whose inputs are whole blocks of them."""


def common_dtype(dtypes: set[DType]) -> DType:
    """The type of one matrix for weights of all these types, such as a layer's experts when a file mixes them."""
    if len(dtypes) == 1:
        return next(iter(dtypes))
    return DType.Q8_0 if any(dtype.quantized for dtype in dtypes) else DType.F32
