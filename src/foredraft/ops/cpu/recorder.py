"""Records the operations of a pass in a native program, which the C++ kernels then replay."""

from collections.abc import Sequence

from foredraft.ops import _native
from foredraft.ops.arrays import Floats
from foredraft.ops.cpu.matrix import PackedMatrix
from foredraft.ops.protocol import PLAIN_ATTENTION, Activation, AttentionOptions, DeltaRule, Norm, Routing


class Recorder:
    """An `Ops` whose values are the ids that the program gave them."""

    def __init__(self, program: _native.Program, aux_rows: bool = False) -> None:
        self._program = program
        self._aux_rows = aux_rows

    def aux_rows(self) -> "Recorder":
        return Recorder(self._program, aux_rows=True)

    def embed(self, table: PackedMatrix) -> int:
        return self._program.embed(table.packed, self._aux_rows)

    def input_embeds(self, width: int) -> int:
        return self._program.input_embeds(width, self._aux_rows)

    def rope_table(self, frequencies: Sequence[float], factor: float = 1.0) -> int:
        return self._program.rope_table(frequencies, factor, self._aux_rows)

    def rms_norm(self, x: int, norm: Norm) -> int:
        return self._program.rms_norm(x, _weights(norm), norm.eps)

    def silu(self, x: int) -> int:
        return self._program.silu(x)

    def scale(self, x: int, factor: float) -> int:
        return self._program.scale(x, factor)

    def add(self, x: int, y: int) -> int:
        return self._program.add(x, y)

    def soft_cap(self, x: int, cap: float) -> int:
        return self._program.soft_cap(x, cap)

    def gate(self, x: int, gates: int, activation: Activation) -> int:
        return self._program.gate(x, gates, _native.Activation[activation])

    def convolve(self, x: int, offsets: int, kernel: Floats) -> int:
        return self._program.convolve(x, offsets, _floats(kernel))

    def linear(
        self,
        x: int,
        matrix: PackedMatrix,
        *,
        norm: Norm | None = None,
        residual: int | None = None,
        activation: Activation = "silu",
    ) -> int:
        weights, eps = _weights_before(matrix, norm), norm.eps if norm else 0
        return self._program.linear(x, matrix.packed, weights, eps, residual, _native.Activation[activation])

    def linear_blocks(self, x: int, matrix: PackedMatrix, most: int) -> int:
        return self._program.linear_blocks(x, matrix.packed, most)

    def experts(
        self,
        x: int,
        router_logits: int,
        gate_up: PackedMatrix,
        down: PackedMatrix,
        *,
        norm: Norm,
        activation: Activation,
        routing: Routing,
    ) -> int:
        weights, gate = _weights_before(gate_up, norm), _native.Activation[activation]
        choice = _native.Routing(routing.top_k, routing.renormalize, _floats(routing.scales))
        return self._program.experts(x, router_logits, gate_up.packed, down.packed, weights, norm.eps, gate, choice)

    def attention(
        self,
        qkv: int,
        rope_table: int,
        layer: int,
        query_norm: Norm | None,
        key_norm: Norm | None,
        scale: float,
        options: AttentionOptions = PLAIN_ATTENTION,
    ) -> int:
        settings = _native.AttentionSettings(
            query_norm=_weights(query_norm),
            key_norm=_weights(key_norm),
            value_norm=_weights(options.value_norm),
            sinks=_floats(options.sinks),
            eps=query_norm.eps if query_norm else 0,
            scale=scale,
            growth=options.growth,
            growth_period=options.growth_period,
            writes=options.writes,
        )
        return self._program.attention(qkv, rope_table, layer, settings)

    def write_kv(self, keys_values: int, rope_table: int, layer: int, key_norm: Norm | None) -> None:
        self._program.write_kv(keys_values, rope_table, layer, _weights(key_norm), key_norm.eps if key_norm else 0)

    def short_conv(self, x: int, layer: int, kernel: Floats) -> int:
        return self._program.short_conv(x, layer, _floats(kernel))

    def gated_delta(self, mixed: int, controls: int, layer: int, rule: DeltaRule) -> int:
        kernel, rates, dt_bias, norm = map(_floats, (rule.kernel, rule.rates, rule.dt_bias, rule.norm.weight))
        settings = _native.DeltaSettings(rule.key_heads, rule.tiled, kernel, rates, dt_bias, norm, rule.norm.eps)
        return self._program.gated_delta(mixed, controls, layer, settings)

    def columns(self, x: int, first: int, width: int) -> int:
        return self._program.columns(x, first, width)

    def concat(self, parts: Sequence[int]) -> int:
        return self._program.concat(parts)

    def stack(self, x: int, aux_rows: int) -> int:
        return self._program.stack(x, aux_rows)

    def unstack(self, both: int, like: int) -> tuple[int, int]:
        return self._program.unstack(both, False), self._program.unstack(both, True)

    def gather_output_rows(self, x: int) -> int:
        return self._program.gather_output_rows(x)


def _floats(values: Floats | None) -> list[float]:
    return [] if values is None else values.ravel().tolist()


def _weights(norm: Norm | None) -> list[float]:
    return _floats(norm.weight if norm else None)


def _weights_before(matrix: PackedMatrix, norm: Norm | None) -> list[float]:
    assert norm or matrix.input_scales is None
    return _weights(norm and matrix.unfolded(norm))
