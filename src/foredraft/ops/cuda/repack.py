"""Turns quantised weights into the records of `formats`, on the device.

Only the CPU's kernels know where a GGUF file keeps each bit, and only they quantise. So weights arrive here in the
CPU's panels (csrc/kernels/integer_panels.h and superblock_panels.h), but for the two types that the CPU lacks.
"""

from typing import NamedTuple

import torch
from torch.nn import functional

from foredraft.ops.cuda.formats import FORMATS, PANEL, PLANE, PLANES, STEP, Format
from foredraft.ops.dtype import DType

_GROUP = 32


class Unpacked(NamedTuple):
    """Each field is [outputs, ...], with the inputs in order."""

    codes: torch.Tensor
    scales: torch.Tensor
    """fp32. For a K-quant it is [outputs, steps, 1 or 2], and multiplies the whole-number scales and any mins."""
    integers: torch.Tensor | None = None
    """A K-quant's scales and mins [outputs, steps, 1 or 2, sub-blocks], or the offset that goes with each scale."""


def from_blocks(data: torch.Tensor, dtype: DType) -> Unpacked:
    """Read the bytes [outputs, inputs / 128, block] of `Q4_Z` or `FP8`."""
    scales = _floats(data[..., :4], torch.float32)[..., 0]
    if dtype is DType.FP8:
        return Unpacked(data[..., 4:].flatten(1), scales, torch.zeros_like(scales))
    return Unpacked(_fields(data[..., 5:], 4).flatten(1), scales, data[..., 4])


def from_panels(data: torch.Tensor, dtype: DType) -> Unpacked:
    """Read the bytes [panels, panel] in which the CPU's kernels keep a matrix."""
    layout = FORMATS[dtype]
    code_bytes = 4 * PANEL * (layout.low_bits + layout.high_bits)  # of one group of a panel
    if layout.scales == "bytes":
        return _from_superblocks(data, layout, code_bytes)
    factors, groups = data[:, : 4 * PANEL], data[:, 4 * PANEL :].unflatten(1, (-1, code_bytes + 2 * PANEL))
    scales = _floats(groups[..., code_bytes:], torch.float16) * _floats(factors, torch.float32)[:, None]
    codes = _codes(groups[..., :code_bytes], layout)
    # The CPU has Q8_0's codes as signed bytes, and doubles MXFP4's numbers to make them whole.
    scales = 2 * scales if dtype is DType.MXFP4 else scales
    return Unpacked(codes ^ 128 if dtype is DType.Q8_0 else codes, scales.transpose(1, 2).flatten(0, 1))


def _from_superblocks(panels: torch.Tensor, layout: Format, code_bytes: int) -> Unpacked:
    sub_blocks = PLANES * layout.groups
    sizes = [(sub_blocks + 2) * PANEL, STEP // _GROUP * code_bytes, layout.has_mins * (sub_blocks + 2) * PANEL]
    scales, codes, mins = panels.unflatten(1, (-1, sum(sizes))).split(sizes, 2)
    both = torch.stack([scales, mins] if layout.has_mins else [scales], 2)  # [panels, steps, 1 or 2, bytes]
    whole = both[..., : -2 * PANEL].view(torch.int8).unflatten(3, (-1, PANEL, 4)).movedim(4, 1).flatten(4)
    factors = _floats(both[..., -2 * PANEL :], torch.float16).movedim(3, 1)
    codes = _codes(codes.reshape(len(panels), -1, code_bytes), layout)
    return Unpacked(codes, factors.flatten(0, 1), whole.flatten(0, 1))


def _codes(groups: torch.Tensor, layout: Format) -> torch.Tensor:
    """[outputs, inputs], from the bytes [panels, groups, group] of csrc/kernels/bit_planes.h."""

    def read(words: torch.Tensor, bits: int) -> torch.Tensor:
        fields = _fields(words.unflatten(2, (bits, PANEL, 4)), bits)  # [panels, groups, word, output, byte, field]
        return fields.permute(0, 3, 1, 2, 5, 4).reshape(len(groups) * PANEL, -1)

    low_bytes = 4 * PANEL * layout.low_bits
    codes = read(groups[..., :low_bytes], layout.low_bits)
    return codes | read(groups[..., low_bytes:], layout.high_bits) << layout.low_bits if layout.high_bits else codes


def to_records(weights: Unpacked, layout: Format) -> list[torch.Tensor]:
    """The low bits, the high bits and the scales, each [outputs, steps, words], and the factors [outputs]."""
    planes = _whole_steps(weights.codes, PLANE).int()
    low, high = _code_words(planes, layout.low_bits), _code_words(planes >> layout.low_bits, layout.high_bits)

    peaks = weights.scales.abs().flatten(1).amax(1)
    if weights.integers is not None and layout.scales == "bytes":
        peaks = peaks.maximum((weights.scales[:, :, :1] * weights.integers[:, :, 0]).abs().flatten(1).amax(1))
    _, exponents = torch.frexp(peaks.clamp(min=1e-25))
    factors = ((exponents - layout.scale_exponent + 127) << 23).view(torch.float32)
    halves = (weights.scales.flatten(1) / factors[:, None]).half().view(torch.int16).int() & 0xFFFF
    scales = _scale_words(halves.view(weights.scales.shape), weights.integers, layout)
    return [low, high, scales, factors / layout.unit]


def _code_words(planes: torch.Tensor, bits: int) -> torch.Tensor:
    """Pack the low bits of codes [outputs, steps, planes, inputs]. Each word has two adjacent inputs' fields."""
    if bits == 0:
        return planes[..., 0, :0]
    pairs = _join((planes & (1 << bits) - 1).unflatten(3, (-1, 2)), 4, 16)
    if bits == 8:
        return _join(pairs.unflatten(2, (2, 2)), 3, 8).flatten(2)
    return _join(_join(pairs, 2, bits).unflatten(2, (4 // bits, -1)), 2, PLANES * bits)


def _scale_words(halves: torch.Tensor, integers: torch.Tensor | None, layout: Format) -> torch.Tensor:
    if integers is None:
        planes = _whole_steps(halves, layout.groups)
        if layout.scales == "powers":
            return _join(planes >> 10, 2, 8)
        return _join(planes.unflatten(2, (2, 2)), 3, 16).flatten(2)
    if layout.scales == "pairs":
        pairs = halves | integers.int() << 16
        return functional.pad(pairs, (0, pairs.shape[1] % 2)).reshape(len(pairs), -1, 2)
    unsigned = torch.cat([integers[:, :, :1].int() + 128, integers[:, :, 1:].int()], 2)
    in_bytes = _join(unsigned.unflatten(3, (PLANES, -1)), 3, 8).flatten(2)
    return torch.cat([in_bytes, _join(halves, 2, 16)[..., None]], 2)


def _whole_steps(values: torch.Tensor, per_plane: int) -> torch.Tensor:
    """[outputs, steps, planes, per_plane], padded with zeros."""
    padded = functional.pad(values, (0, -values.shape[1] % (PLANES * per_plane)))
    return padded.reshape(len(values), -1, PLANES, per_plane)


def _fields(data: torch.Tensor, bits: int) -> torch.Tensor:
    """The bit fields of each byte, along a new last axis, from the lowest up."""
    return data[..., None] >> torch.arange(0, 8, bits, dtype=torch.uint8, device=data.device) & (1 << bits) - 1


def _join(fields: torch.Tensor, axis: int, bits: int) -> torch.Tensor:
    """Make an int32 of the fields along an axis, with the first lowest."""
    shifts = bits * torch.arange(fields.shape[axis], dtype=torch.int32, device=fields.device)
    return (fields.movedim(axis, -1) << shifts).sum(-1, dtype=torch.int32)


def _floats(data: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return data.clone(memory_format=torch.contiguous_format).view(dtype).float()
