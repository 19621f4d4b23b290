"""Packs quantised weights into the blocks of a `DType`, and converts the blocks that only a GPU has kernels for.

A code is one weight's bits in a byte of its own. Codes are [..., inputs]. Blocks, and their scales and zero points,
are [..., inputs / block size].
"""

import numpy as np
from ml_dtypes import float8_e4m3fn
from numpy.typing import NDArray

from foredraft.ops.dtype import DType, Tensor

Codes = NDArray[np.uint8]

FP8_VALUES = np.arange(256, dtype=np.uint8).view(float8_e4m3fn).astype(np.float32)
FP4_VALUES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)
"""This and `FP8_VALUES` give the value of each code."""

_Q5_0_FIELDS = np.dtype([("scale", np.float16), ("fifth_bits", np.uint8, 4), ("values", np.uint8, 16)])
_ZERO_CODES = {DType.Q4_0: 8, DType.Q5_0: 16, DType.Q8_0: 0}


def unpack_codes(packed: Codes, bits: int) -> Codes:
    """The codes that fill the last axis without gaps, starting at the lowest bit of its first byte."""
    if bits == 8:
        return packed
    if bits == 4:
        pairs = packed.astype(np.uint16, order="C")
        return ((pairs | pairs << 4) & 0x0F0F).view(np.uint8)
    stream = np.unpackbits(packed, axis=-1, count=8 * packed.shape[-1] // bits * bits, bitorder="little")
    codes = np.zeros((*packed.shape[:-1], stream.shape[-1] // bits), np.uint8)
    for bit in range(bits):
        codes |= stream[..., bit::bits] << bit
    return codes


def integer_blocks(dtype: DType, codes: Codes, zeros: Codes, scales: Tensor) -> Tensor:
    """The weights scale * (code - zero) in Q4_Z, or in Q4_0, Q5_0 or Q8_0 if that holds every code - zero."""
    groups = _groups(dtype, codes)
    if dtype is DType.Q4_Z:
        pairs = groups.view(np.uint16)
        return _blocks(dtype.block, scale=scales, zero=zeros, values=(pairs | pairs >> 4).astype(np.uint8))
    groups = groups - zeros[..., None] + np.uint8(_ZERO_CODES[dtype])  # Bytes wrap, as two's complement needs.
    if dtype is DType.Q8_0:
        return _blocks(dtype.block, scale=scales, values=groups.view(np.int8))
    if dtype is DType.Q4_0:
        return _blocks(dtype.block, scale=scales, values=_fold_halves(groups))
    fifth_bits = np.packbits(groups >= 16, bitorder="little").reshape(*scales.shape, 4)
    blocks = _blocks(_Q5_0_FIELDS, scale=scales, fifth_bits=fifth_bits, values=_fold_halves(groups & np.uint8(15)))
    return blocks.view(dtype.block)


def float_blocks(dtype: DType, codes: Codes, scales: Tensor) -> Tensor:
    """The weights scale * value in FP8, or in MXFP4, whose scales are float32 powers of 2."""
    if dtype is DType.FP8:
        return _blocks(dtype.block, scale=scales, values=_groups(dtype, codes))
    exponents = scales.view(np.uint32) >> 23  # MXFP4's exponent has float32's bias.
    return _blocks(dtype.block, exponent=exponents, values=_fold_halves(_groups(dtype, codes)))


def q4_z_to_q5_0(blocks: Tensor) -> Tensor:
    """The codes and zero points are kept exactly, and the scales are rounded to fp16."""
    codes = unpack_codes(blocks["values"], 4).reshape(len(blocks), -1)
    zeros, scales = (blocks[field].repeat(DType.Q4_Z.block_size // 32, -1) for field in ("zero", "scale"))
    return integer_blocks(DType.Q5_0, codes, zeros, scales)


def fp8_to_floats(blocks: Tensor) -> Tensor:
    weights: Tensor = FP8_VALUES.take(blocks["values"]) * blocks["scale"][..., None]
    return weights.reshape(len(blocks), -1)


def _groups(dtype: DType, codes: Codes) -> Codes:
    return np.ascontiguousarray(codes).reshape(*codes.shape[:-1], -1, dtype.block_size)


def _fold_halves(groups: Codes) -> Codes:
    """GGUF keeps the first 16 codes of a group in the low halves of its bytes, and the others in the high halves."""
    words = groups.view(np.uint64)  # Eight codes at a time are several times faster.
    return np.stack([words[..., 0] | words[..., 2] << 4, words[..., 1] | words[..., 3] << 4], -1).view(np.uint8)


def _blocks(block: np.dtype[np.void], **fields: Tensor) -> Tensor:
    blocks = np.empty(fields["values"].shape[:-1], block)
    for name, value in fields.items():
        blocks[name] = value
    return blocks
