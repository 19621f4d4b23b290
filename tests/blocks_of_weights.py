"""Random weights in the types that the gguf library can dequantise but not quantise, and in our own two."""

import gguf
import numpy as np
from ml_dtypes import float8_e4m3fn

from foredraft.ops.dtype import DType

# Where a block has its fp16 factors, if not in its first two bytes alone.
_FACTORS = {"Q2_K": (80, 82), "Q3_K": (108,), "Q4_K": (0, 2), "Q5_K": (0, 2), "Q6_K": (208,)}


def dequantise(dtype, blocks):
    if dtype is DType.Q4_Z:
        codes = np.stack([blocks["values"] % 16, blocks["values"] // 16], -1).reshape(*blocks.shape, -1)
        values = codes.astype(np.float32) - blocks["zero"][..., None]
    elif dtype is DType.FP8:
        values = blocks["values"].view(float8_e4m3fn).astype(np.float32)
    else:
        return gguf.dequantize(blocks.view(np.uint8), gguf.GGMLQuantizationType[dtype.name])
    return (values * blocks["scale"][..., None]).reshape(*blocks.shape[:-1], -1)


def random_blocks(dtype, rows, inputs, *, size=1.0, seed=0, byte=None):
    """Every code and scale is random, or made of `byte`. The weights have about this size, and a mean near 0."""
    generator, shape = np.random.default_rng(seed), (rows, inputs // dtype.block_size)
    data = generator.integers(256, size=(*shape, dtype.block.itemsize), dtype=np.uint8)
    if byte is not None:
        data[:] = byte
    gains = generator.uniform(0.5, 1.5, shape) * generator.choice([-1, 1], shape)

    def with_factors(*factors):
        if dtype in (DType.Q4_Z, DType.FP8):
            return _own_blocks(dtype, data, (factors[0] * gains).astype(np.float16))
        for at, factor in zip(_FACTORS.get(dtype.name, [0]), factors, strict=False):
            data[..., at : at + 2] = (factor * gains).astype(np.float16)[..., None].view(np.uint8)
        return data.reshape(rows, -1).view(dtype.block)

    mean_code = {"Q2_K": 1.5, "Q4_K": 7.5, "Q5_K": 15.5}.get(dtype.name, 0)
    factor = size / max(1, dequantise(dtype, with_factors(1, mean_code)).std())
    return with_factors(factor, factor * mean_code)


def _own_blocks(dtype, data, scales):
    blocks = data.view(dtype.block)[..., 0]
    blocks["scale"] = scales
    if dtype is DType.Q4_Z:
        blocks["zero"] %= 16
    else:
        blocks["values"][blocks["values"] % 128 == 127] -= 1  # These two codes are NaN.
    return blocks
