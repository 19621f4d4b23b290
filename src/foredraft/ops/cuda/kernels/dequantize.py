"""Reads the records of `formats` as fp16 weights, in registers."""

import numpy as np
import torch
import triton
import triton.language as tl

from foredraft.ops.cuda import formats
from foredraft.ops.cuda.kernels import launch
from foredraft.ops.cuda.matrix import QuantizedMatrix

PANEL, PLANE, PLANES, STEP = map(tl.constexpr, (formats.PANEL, formats.PLANE, formats.PLANES, formats.STEP))
_BLOCK_TOKENS = 16
_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)  # The interpreter cannot run assembly.
_BOTH = tl.constexpr(0x10001)  # This repeats 16 bits in both halves of a word.


def _as_words(*values: float) -> list[tl.constexpr]:
    """For each value, the word that has it as an fp16 in both halves."""
    return list(map(tl.constexpr, np.array(values, np.float16).repeat(2).view(np.uint32).tolist()))


_C4, _C3, _C2, _C1, _C0 = _as_words(6.49609375, 41.90625, -1.076171875, 91.5, 1.4326171875)
_ONE, _MINUS_ONE, _EIGHTH, _MINUS_129, _ROUNDER = _as_words(1, -1, 1 / 8, -129, 1536)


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
    """One plane [outputs, PLANE] of these records, before the outputs' factors. Its loads are shared by all planes.

    Until the end, every value is a word that holds two fp16, so that each instruction works on two weights.
    """
    BITS: tl.constexpr = FORMAT.low_bits
    SHIFT: tl.constexpr = INDEX * BITS % 16
    words, record = _words(low, records, INDEX, BITS), scales + records * FORMAT.scale_words
    scale = _scales(record, INDEX, FORMAT)
    shift = _constant(0)
    if FORMAT.numbers == "minifloat":
        # The sign goes to an fp16's, and the other bits to the end of its exponent and the start of its mantissa.
        first = words << 16 - BITS - SHIFT
        magnitudes = first >> 1 & 0x3F80 * _BOTH if BITS == 8 else first >> 3 & 0x0E00 * _BOTH
        numbers = first & 0x8000 * _BOTH | magnitudes
    elif FORMAT.numbers == "table":
        numbers = _iq4_numbers(words >> SHIFT & 0xF * _BOTH)
    else:
        # Read as an fp16, a whole number below 2048 is that number times 2 ** -24. So a code needs no conversion, and
        # can stay where it is within its byte.
        PLACE: tl.constexpr = SHIFT % 8
        numbers = words >> SHIFT - PLACE & (2**BITS - 1 << PLACE) * _BOTH
        if FORMAT.high_bits:
            above = _words(high, records, INDEX, FORMAT.high_bits) << PLACE + BITS - INDEX * FORMAT.high_bits
            numbers |= above & (2**FORMAT.high_bits - 1 << PLACE + BITS) * _BOTH
        scale, shift = scale * 0.5**PLACE, _twice(_shifts(record, scale, INDEX, FORMAT))
    groups = tl.reshape(numbers, [words.shape[0], FORMAT.groups, PLANE // 2 // FORMAT.groups])
    weights = tl.reshape(_fma(groups, _twice(scale)[:, :, None], shift[:, :, None]), words.shape)
    return tl.reshape(tl.join(_half(weights), _half(weights >> 16)), [words.shape[0], PLANE])


@triton.jit
def signed_byte(words, index):
    """A byte of each word, which is stored with 128 added. In the mantissa of 1024 it needs no conversion."""
    return _half(words >> 8 * index & 0xFF | 0x6400) - (1024 + 128)


@triton.jit
def _words(codes, records, INDEX: tl.constexpr, BITS: tl.constexpr):
    """The words [outputs, PLANE / 2] in each of whose halves the plane is a bit field."""
    record = codes + records * (STEP * BITS // 32) + INDEX * BITS // 16 * (PLANE // 2)
    WORDS: tl.constexpr = PLANE // 2 if BITS >= 4 else STEP * BITS // 32
    words = tl.load(record + tl.arange(0, WORDS)[None, :]).to(tl.uint32)
    if BITS == 1:
        words = _followed_by(words, words >> 4)
    if BITS <= 2:
        words = _followed_by(words, words >> 8)
    return words


@triton.jit
def _followed_by(first, second):
    return tl.reshape(tl.permute(tl.join(first, second), 0, 2, 1), [first.shape[0], 2 * first.shape[1]])


@triton.jit
def _scales(record, INDEX: tl.constexpr, FORMAT: tl.constexpr):
    """The scales [outputs, groups] of a plane."""
    own = record + tl.arange(0, FORMAT.groups)[None, :]
    if FORMAT.scales == "pairs":
        return _half(tl.load(record + INDEX // 2))
    elif FORMAT.scales == "halves":
        return _half(tl.load(own + INDEX // 2 * FORMAT.groups) >> INDEX % 2 * 16)
    elif FORMAT.scales == "powers":
        return _half((tl.load(own) >> 8 * INDEX & 0xFF) << 10)
    else:
        return signed_byte(tl.load(own), INDEX) * _half(tl.load(record + (FORMAT.scale_words - 1)))


@triton.jit
def _shifts(record, scale, INDEX: tl.constexpr, FORMAT: tl.constexpr):
    """What is added to each of a plane's scaled codes. Like them, it is 2 ** -24 of its true size."""
    if FORMAT.has_mins:
        mins = tl.load(record + FORMAT.groups + tl.arange(0, FORMAT.groups)[None, :]) >> 8 * INDEX & 0xFF
        return _half(mins) * _half(tl.load(record + (FORMAT.scale_words - 1)) >> 16 ^ 0x8000)
    elif FORMAT.scales == "pairs":
        return scale * _half(tl.load(record + INDEX // 2) >> 16 ^ 0x8000)
    else:
        return scale * tl.full([1, 1], -FORMAT.offset * 2.0**-24, tl.float16)


@triton.jit
def _iq4_numbers(codes):
    """A quartic in code / 8 - 1 rounds to each of IQ4's 16 numbers, in fewer instructions than a look-up takes."""
    x = _fma(codes | 0x6400 * _BOTH, _constant(_EIGHTH), _constant(_MINUS_129))  # (1024 + code) / 8 - 129
    y = _fma(_fma(_fma(x, _constant(_C4), _constant(_C3)), x, _constant(_C2)), x, _constant(_C1))
    rounded = _fma(_fma(y, x, _constant(_C0)), _constant(_ONE), _constant(_ROUNDER))
    return _fma(_constant(_ROUNDER), _constant(_MINUS_ONE), rounded)


@triton.jit
def _fma(x, y, z):
    """x * y + z in each half of the words. Left to itself, the compiler pairs other halves, and shuffles them back."""
    if _INTERPRETED:
        low = _half(x).to(tl.float32) * _half(y) + _half(z)
        high = _half(x >> 16).to(tl.float32) * _half(y >> 16) + _half(z >> 16)
        return _bits(low) | _bits(high) << 16
    else:
        return tl.inline_asm_elementwise("fma.rn.f16x2 $0, $1, $2, $3;", "=r,r,r,r", [x, y, z], tl.uint32, True, 1)


@triton.jit
def _constant(WORD: tl.constexpr):
    return tl.full([1, 1], WORD, tl.uint32)


@triton.jit
def _twice(halves):
    if _INTERPRETED:
        return _bits(halves) * _BOTH
    else:  # This form costs no instruction, since a product can read one half twice.
        return tl.inline_asm_elementwise("mov.b32 $0, {$1, $1};", "=r,h", [halves], tl.uint32, True, 1)


@triton.jit
def _half(bits):
    return bits.to(tl.int16).to(tl.float16, bitcast=True)


@triton.jit
def _bits(values):
    return values.to(tl.float16).to(tl.uint16, bitcast=True).to(tl.uint32)
