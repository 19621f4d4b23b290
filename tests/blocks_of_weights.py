"""Random weights in the types that the gguf library can dequantise but not quantise."""

import gguf
import numpy as np

# Where a block has its fp16 factors, if not in its first two bytes alone.
_FACTORS = {"Q2_K": (80, 82), "Q3_K": (108,), "Q4_K": (0, 2), "Q5_K": (0, 2), "Q6_K": (208,)}


def dequantise(dtype, blocks):
    return gguf.dequantize(blocks.view(np.uint8), gguf.GGMLQuantizationType[dtype.name])


def random_blocks(dtype, rows, inputs, *, size=1.0, seed=0, byte=None):
    """Every code and scale is random, or made of `byte`. The weights have about this size, and a mean near 0."""
    generator, shape = np.random.default_rng(seed), (rows, inputs // dtype.block_size)
    data = generator.integers(256, size=(*shape, dtype.block.itemsize), dtype=np.uint8)
    if byte is not None:
        data[:] = byte
    gains = generator.uniform(0.5, 1.5, shape) * generator.choice([-1, 1], shape)

    def with_factors(*factors):
        for at, factor in zip(_FACTORS.get(dtype.name, [0]), factors, strict=False):
            data[..., at : at + 2] = (factor * gains).astype(np.float16)[..., None].view(np.uint8)
        return data.reshape(rows, -1).view(dtype.block)

    mean_code = {"Q2_K": 1.5, "Q4_K": 7.5, "Q5_K": 15.5}.get(dtype.name, 0)
    factor = size / max(1, dequantise(dtype, with_factors(1, mean_code)).std())
    return with_factors(factor, factor * mean_code)
