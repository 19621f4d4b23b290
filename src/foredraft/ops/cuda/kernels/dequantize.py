"""Reads the records of `formats` as fp16 weights, in registers."""

import torch
import triton
import triton.language as tl

from foredraft.ops.cuda import formats
from foredraft.ops.cuda.kernels import launch
from foredraft.ops.cuda.matrix import QuantizedMatrix

PANEL, PLANE, PLANES, STEP = map(tl.constexpr, (formats.PANEL, formats.PLANE, formats.PLANES, formats.STEP))
_BLOCK_TOKENS = 16


def look_up(table: QuantizedMatrix, tokens: torch.Tensor) -> torch.Tensor:
    """The table's rows [tokens, inputs] in fp32."""
    result = tokens.new_empty((len(tokens), table.inputs), dtype=torch.float32)
    grid = triton.cdiv(len(tokens), _BLOCK_TOKENS), table.padded_inputs // formats.STEP
    settings = {"FORMAT": table.format, "BLOCK": _BLOCK_TOKENS, **launch.options(tokens.device)}
    _look_up[grid](*table.arrays, tokens, result, len(tokens), table.inputs, **settings)
    return result


@triton.jit(do_not_specialize=["rows"])
def _look_up(
    low, high, scales, factors, tokens, result, rows, inputs,
    FORMAT: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    row, step = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.program_id(1)
    launch.wait_for_inputs(PDL)
    token = tl.load(tokens + row, row < rows, other=0)
    records, factor = first_records(token, tl.num_programs(1)) + step * PANEL, tl.load(factors + token)[:, None]
    for index in tl.static_range(PLANES):
        columns = (tl.arange(0, PLANE) + step * STEP + index * PLANE)[None, :]
        weights = plane(low, high, scales, records, index, FORMAT).to(tl.float32) * factor
        tl.store(result + row[:, None] * inputs + columns, weights, (row < rows)[:, None] & (columns < inputs))


@triton.jit
def first_records(outputs, steps):
    """The number of each output's first record, as [outputs, 1]. Each later step's lies `PANEL` further."""
    return ((outputs // PANEL).to(tl.int64) * steps * PANEL + outputs % PANEL)[:, None]


@triton.jit
def plane(low, high, scales, records, INDEX: tl.constexpr, FORMAT: tl.constexpr):
    """One plane [outputs, PLANE] of these records, before the outputs' factors. Its loads are shared by all planes."""
    BITS: tl.constexpr = FORMAT.low_bits
    words = _words(low, records, INDEX, BITS)
    SHIFT: tl.constexpr = INDEX * BITS % 16
    if FORMAT.numbers == "minifloat":
        # The sign goes to an fp16's, and the other bits to the end of its exponent and the start of its mantissa.
        first = words << (16 - BITS - SHIFT)
        numbers = _half(first & -0x8000 | (first >> 1 & 0x3F80 if BITS == 8 else first >> 3 & 0x0E00))
    elif FORMAT.high_bits:
        above = _words(high, records, INDEX, FORMAT.high_bits) >> INDEX * FORMAT.high_bits & 2**FORMAT.high_bits - 1
        numbers = whole_number(words >> SHIFT & 2**BITS - 1 | above << BITS, FORMAT.offset)
    elif BITS == 4 and INDEX % 2:  # These need one shift less as the sixteenths of 64.
        numbers = _half(words >> SHIFT - 4 & 0xF0 | 0x5400) - (64 + FORMAT.offset)
    else:
        numbers = whole_number(words >> SHIFT & 2**BITS - 1, FORMAT.offset)
    if FORMAT.numbers == "table":
        numbers = _iq4_numbers(numbers)
    return _scaled(numbers, scales + records * FORMAT.scale_words, INDEX, FORMAT)


@triton.jit
def whole_number(codes, OFFSET: tl.constexpr):
    """code - OFFSET in fp16. A code in the mantissa of 1024 is that number plus the code, which needs no conversion."""
    return _half(codes | 0x6400) - (1024 + OFFSET)


@triton.jit
def shared_words(words, SHARERS: tl.constexpr):
    """Repeat each of the words [rows, columns] for the adjacent columns that share it, with their own bits lowest."""
    shifts = (tl.arange(0, SHARERS) * (16 // SHARERS)).to(tl.int16)
    return tl.reshape(words[:, :, None] >> shifts[None, None, :], [words.shape[0], words.shape[1] * SHARERS])


@triton.jit
def _words(codes, records, INDEX: tl.constexpr, BITS: tl.constexpr):
    """The words [outputs, PLANE] of which the plane is a bit field."""
    record = codes + records * (STEP * BITS // 16)
    if BITS < 4:
        return shared_words(tl.load(record + tl.arange(0, PLANE * BITS // 4)[None, :]), 4 // BITS)
    else:
        return tl.load(record + INDEX * BITS // 16 * PLANE + tl.arange(0, PLANE)[None, :])


@triton.jit
def _scaled(numbers, record, INDEX: tl.constexpr, FORMAT: tl.constexpr):
    GROUPS: tl.constexpr = FORMAT.groups
    own = record + tl.arange(0, GROUPS)[None, :]
    groups = tl.reshape(numbers, [numbers.shape[0], GROUPS, PLANE // GROUPS])
    if FORMAT.scales == "pairs":
        pair = tl.load(record + INDEX // 2)[:, :, None]
        weights = (groups if FORMAT.numbers == "minifloat" else groups - _half(pair >> 16)) * _half(pair)
    elif FORMAT.scales == "halves":
        weights = groups * _half(tl.load(own + INDEX // 2 * GROUPS) >> INDEX % 2 * 16)[:, :, None]
    elif FORMAT.scales == "powers":
        weights = groups * _half((tl.load(own) >> 8 * INDEX & 0xFF) << 10)[:, :, None]
    else:
        pair = tl.load(record + (FORMAT.scale_words - 1))
        scale = (whole_number(tl.load(own) >> 8 * INDEX & 0xFF, 128) * _half(pair))[:, :, None]
        if FORMAT.has_mins:
            shift = whole_number(tl.load(own + GROUPS) >> 8 * INDEX & 0xFF, 128) * _half(pair >> 16 ^ 0x8000)
            weights = tl.fma(groups, scale, shift[:, :, None])
        else:
            weights = groups * scale
    return tl.reshape(weights, numbers.shape)


@triton.jit
def _iq4_numbers(codes):
    """A quartic that rounds to each of IQ4's 16 numbers. It takes fewer instructions than a look-up would."""
    x = codes * 0.125 - 1
    y = tl.fma(x, _constant(6.49609375), _constant(41.90625))
    y = tl.fma(tl.fma(tl.fma(y, x, _constant(-1.076171875)), x, _constant(91.5)), x, _constant(1.4326171875))
    return (y + 1536) - 1536


@triton.jit
def _constant(VALUE: tl.constexpr):
    return tl.full([1, 1], VALUE, tl.float16)


@triton.jit
def _half(bits):
    return bits.to(tl.int16).to(tl.float16, bitcast=True)
