"""The layers that carry a state: LFM2's short convolution, and gated DeltaNet.

A row first writes its record to the cache, and its result is then a function of the records along its path. Prompts
are scanned token by token too, with the state in registers, so that they have the bits of decoding.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from foredraft.ops.cuda.kernels import launch
from foredraft.ops.cuda.kernels.pointwise import gated
from foredraft.ops.cuda.layout.recurrence import ScanPlan

_BLOCK_TOKENS, _BLOCK_CHANNELS = 8, 128
_STATE_BLOCK = 512  # One warp keeps this many values of a head's state.


class DeltaConstants(NamedTuple):
    """The arrays of a `DeltaRule`, on the device."""

    kernel: torch.Tensor
    rates: torch.Tensor
    dt_bias: torch.Tensor


def short_conv(x: torch.Tensor, records: torch.Tensor, taps: torch.Tensor, kernel: torch.Tensor) -> torch.Tensor:
    """See `Ops.short_conv`. `taps` comes from `list_taps`."""
    before, after, inputs = x.chunk(3, 1)
    _write(before, inputs, records, taps, multiply=True)
    result = x.new_empty(after.shape, dtype=torch.float32)
    _short_conv[_grid(*result.shape)](
        after, records, taps, kernel, result, len(x), x.stride(0), result.shape[1],
        TAPS=taps.shape[1], BLOCK_TOKENS=_BLOCK_TOKENS, BLOCK=_BLOCK_CHANNELS, **launch.options(x.device),
    )  # fmt: skip
    return result


def gated_delta(
    mixed: torch.Tensor,
    controls: torch.Tensor,
    records: torch.Tensor,
    states: torch.Tensor,
    plan: ScanPlan,
    constants: DeltaConstants,
    key_heads: int,
    *,
    tiled: bool,
) -> torch.Tensor:
    """Each row's Sᵀq, as [rows * value heads, value_dim]. `mixed` is q, k and v, and `controls` is b and a."""
    (rows, channels), (heads, value_dim, key_dim), (tokens, taps) = mixed.shape, states.shape[1:], plan.taps.shape
    _write(mixed, controls, records, plan.taps, multiply=False)
    block_keys, block_values = triton.next_power_of_2(key_dim), triton.next_power_of_2(value_dim)
    shape = {"KEY_HEADS": key_heads, "HEADS": heads, "KEY_DIM": key_dim, "VALUE_DIM": value_dim, "TILED": tiled}
    shape |= {"BLOCK_KEYS": block_keys} | launch.options(mixed.device)

    prepared = records.new_empty((tokens, channels + 2 * heads))
    result, columns = records.new_empty((rows * heads, value_dim)), min(block_values, _STATE_BLOCK // block_keys)
    _prepare[triton.cdiv(tokens, _BLOCK_TOKENS), heads](
        records, plan.taps, *constants, prepared, result, tokens, rows,
        TAPS=taps, BLOCK_TOKENS=_BLOCK_TOKENS, BLOCK_VALUES=block_values, **shape,
    )  # fmt: skip
    _scan[triton.cdiv(value_dim, columns), heads, len(plan.sequences)](
        prepared, states, plan.sequences, plan.steps, result, rows, BLOCK_VALUES=columns, num_warps=1, **shape
    )
    return result


def _grid(rows: int, width: int) -> tuple[int, int]:
    return triton.cdiv(rows, _BLOCK_TOKENS), triton.cdiv(width, _BLOCK_CHANNELS)


def _write(x: torch.Tensor, y: torch.Tensor, records: torch.Tensor, taps: torch.Tensor, *, multiply: bool) -> None:
    """Write x * y, or else x beside y, as each row's record."""
    _write_records[_grid(len(x), records.shape[1])](
        x, y, records, taps, len(x), x.stride(0), y.stride(0), x.shape[1], records.shape[1], MULTIPLY=multiply,
        TAPS=taps.shape[1], BLOCK_TOKENS=_BLOCK_TOKENS, BLOCK=_BLOCK_CHANNELS, **launch.options(x.device),
    )  # fmt: skip


@triton.jit(do_not_specialize=["rows"])
def _write_records(
    first, second, records, taps, rows, x_stride, y_stride, x_width, width,
    MULTIPLY: tl.constexpr, TAPS: tl.constexpr, BLOCK_TOKENS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    row = (tl.program_id(0) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS))[:, None]
    column = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[None, :]
    slot = tl.load(taps + row * TAPS + TAPS - 1, row < rows, other=-1).to(tl.int64)
    mask, y_column = (slot >= 0) & (column < width), column if MULTIPLY else column - x_width
    launch.wait_for_inputs(PDL)
    x = tl.load(first + row * x_stride + column, mask & (column < x_width), other=0)
    y = tl.load(second + row * y_stride + y_column, mask & (y_column >= 0), other=0)
    tl.store(records + slot * width + column, x * y if MULTIPLY else x + y, mask)


@triton.jit
def _convolve(records, width, taps, present, kernel, channels, channel, inside, TAPS: tl.constexpr):
    """The convolution [tokens, channel] of the records in the slots that `taps` [tokens, 1] points to."""
    total = tl.zeros([taps.shape[0], channel.shape[1]], tl.float32)
    for tap in tl.static_range(TAPS):
        slot = tl.load(taps + tap, present, other=-1).to(tl.int64)
        values = tl.load(records + slot * width + channel, (slot >= 0) & inside, other=0)
        total = tl.fma(values, tl.load(kernel + tap * channels + channel, inside, other=0), total)
    return total


@triton.jit(do_not_specialize=["rows"])
def _short_conv(
    gates, records, taps, kernel, result, rows, stride, width,
    TAPS: tl.constexpr, BLOCK_TOKENS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    row = (tl.program_id(0) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS))[:, None]
    channel = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[None, :]
    inside = channel < width
    launch.wait_for_inputs(PDL)
    y = _convolve(records, width, taps + row * TAPS, row < rows, kernel, width, channel, inside, TAPS)
    y += tl.load(kernel + TAPS * width + channel, inside, other=0)
    y *= tl.load(gates + row * stride + channel, (row < rows) & inside, other=0)
    tl.store(result + row * width + channel, y, (row < rows) & inside)


@triton.jit
def _offsets(
    head, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    TILED: tl.constexpr,
):  # fmt: skip
    """Where a value head's query, key, value, b and a begin in a record, and then the record's width."""
    query = (head % KEY_HEADS if TILED else head // (HEADS // KEY_HEADS)) * KEY_DIM
    KEYS: tl.constexpr = KEY_HEADS * KEY_DIM
    b = 2 * KEYS + HEADS * VALUE_DIM + head
    return query, KEYS + query, 2 * KEYS + head * VALUE_DIM, b, b + HEADS, 2 * KEYS + HEADS * (VALUE_DIM + 2)


@triton.jit(do_not_specialize=["tokens", "rows"])
def _prepare(
    records, taps, kernel, rates, dt_bias, prepared, result, tokens, rows,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, TILED: tl.constexpr,
    TAPS: tl.constexpr, BLOCK_TOKENS: tl.constexpr, BLOCK_KEYS: tl.constexpr, BLOCK_VALUES: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """Compute all that does not depend on the state, laid out like a record. b becomes a strength, and a a decay.

    Value heads that share a key head all store the same query and key. No scan reaches a row of padding, so its result
    is cleared here.
    """
    token, head = (tl.program_id(0) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS))[:, None], tl.program_id(1)
    query, key, value, b, a, width = _offsets(head, KEY_HEADS, HEADS, KEY_DIM, VALUE_DIM, TILED)
    taps, prepared, channels = taps + token * TAPS, prepared + token * width, width - 2 * HEADS
    slot = tl.load(taps + TAPS - 1, token < tokens, other=-1).to(tl.int64)
    present, keys, values = slot >= 0, tl.arange(0, BLOCK_KEYS)[None, :], tl.arange(0, BLOCK_VALUES)[None, :]
    launch.wait_for_inputs(PDL)
    tl.store(
        result + (token * HEADS + head) * VALUE_DIM + values, 0.0, ~present & (token < rows) & (values < VALUE_DIM)
    )
    if tl.max(slot) < 0:
        return

    for part in tl.static_range(2):
        channel = (key if part else query) + keys
        x = gated(_convolve(records, width, taps, present, kernel, channels, channel, keys < KEY_DIM, TAPS), 1, "silu")
        x *= tl.rsqrt(tl.sum(x * x, 1) + 1e-6)[:, None] * (1 if part else KEY_DIM**-0.5)
        tl.store(prepared + channel, x, present & (keys < KEY_DIM))
    y = _convolve(records, width, taps, present, kernel, channels, value + values, values < VALUE_DIM, TAPS)
    tl.store(prepared + value + values, gated(y, 1, "silu"), present & (values < VALUE_DIM))

    tl.store(prepared + b, gated(tl.load(records + slot * width + b, present, other=0), 1, "sigmoid"), present)
    step = tl.load(records + slot * width + a, present, other=0) + tl.load(dt_bias + head)
    softplus = tl.maximum(step, 0) + tl.log(1 + tl.exp(-tl.abs(step)))
    tl.store(prepared + a, tl.exp(-tl.load(rates + head) * softplus), present)


@triton.jit(do_not_specialize=["rows"])
def _scan(
    prepared, states, sequences, steps, result, rows,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, TILED: tl.constexpr,
    BLOCK_KEYS: tl.constexpr, BLOCK_VALUES: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Each program takes some values of one head through all the steps of one sequence; see `ScanPlan`."""
    head, sequence = tl.program_id(1), sequences + 4 * tl.program_id(2)
    keys = tl.arange(0, BLOCK_KEYS)[None, :]
    values = (tl.program_id(0) * BLOCK_VALUES + tl.arange(0, BLOCK_VALUES))[:, None]
    query, key, value, b, a, width = _offsets(head, KEY_HEADS, HEADS, KEY_DIM, VALUE_DIM, TILED)
    states += (head * VALUE_DIM + values) * KEY_DIM + keys
    saved, first_draft = tl.load(sequence).to(tl.int64), tl.load(sequence + 2)
    inside = (keys < KEY_DIM) & (values < VALUE_DIM)
    launch.wait_for_inputs(PDL)

    state = tl.load(states + saved * HEADS * VALUE_DIM * KEY_DIM, inside & (saved >= 0), other=0)
    committed = state
    for step in range(tl.load(sequence + 1), tl.load(sequence + 3)):
        token, number = tl.load(steps + 2 * step), tl.load(steps + 2 * step + 1)
        own = prepared + token * width
        q, k = tl.load(own + query + keys, keys < KEY_DIM, other=0), tl.load(own + key + keys, keys < KEY_DIM, other=0)
        v, strength, decay = (
            tl.load(own + value + values, values < VALUE_DIM, other=0),
            tl.load(own + b),
            tl.load(own + a),
        )
        if step == first_draft:
            committed = state
        if step > first_draft and number == 0:
            state = committed
        state *= decay
        state = tl.fma(strength * (v - tl.sum(state * k, 1)[:, None]), k, state)
        read = tl.sum(state * q, 1)[:, None]
        tl.store(result + (token * HEADS + head) * VALUE_DIM + values, read, (token < rows) & (values < VALUE_DIM))
        if step < first_draft and number >= 0:
            tl.store(states + number.to(tl.int64) * HEADS * VALUE_DIM * KEY_DIM, state, inside)
