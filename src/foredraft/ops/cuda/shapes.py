"""Runs a forward function without tensors, to learn which rows each result has and how many heads share a KV head."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NoReturn

from foredraft.ops.protocol import PLAIN_ATTENTION, Activation, AttentionOptions, Floats, Norm
from foredraft.ops.reference.ops import TorchMatrix
from foredraft.ops.rows import Rows


class NoKernelError(Exception):
    """The pass has an operation that cannot be part of a CUDA graph of Triton kernels."""


@dataclass(frozen=True)
class Shape:
    """Stands in for a value of [rows, width]."""

    width: int
    aux_rows: bool
    """Whether its rows are the pass's auxiliary rows."""
    outputs_only: bool = False
    """Whether it has only the rows that asked for logits."""

    def count(self, rows: Rows) -> int:
        """The number of rows that the value has in this pass, without the padding."""
        own = rows.aux_rows if self.aux_rows else rows
        assert own is not None
        return len(own.outputs) if self.outputs_only else len(own)


class ShapeTracer:
    """An `Ops` whose values are shapes."""

    def __init__(self, kv_heads: int, head_dim: int, groups: set[int], aux_rows: bool = False) -> None:
        """Each call of `attention` adds to `groups` its number of query heads for each KV head."""
        self._kv_heads = kv_heads
        self._head_dim = head_dim
        self._groups = groups
        self._aux_rows = aux_rows
        self._stacked: Shape | None = None

    def aux_rows(self) -> "ShapeTracer":
        return ShapeTracer(self._kv_heads, self._head_dim, self._groups, aux_rows=True)

    def embed(self, table: TorchMatrix) -> Shape:
        return self.input_embeds(table.weight.shape[1])

    def input_embeds(self, width: int) -> Shape:
        return Shape(width, self._aux_rows)

    def rope_table(self, frequencies: Sequence[float], factor: float = 1.0) -> Shape:
        return self.input_embeds(2 * len(frequencies))

    def rms_norm(self, x: Shape, norm: Norm) -> Shape:
        return x

    def silu(self, x: Shape) -> Shape:
        return x

    def scale(self, x: Shape, factor: float) -> Shape:
        return x

    def add(self, x: Shape, y: Shape) -> Shape:
        return x

    def soft_cap(self, x: Shape, cap: float) -> Shape:
        return x

    def convolve(self, x: Shape, offsets: Shape, kernel: Floats) -> Shape:
        return x

    def linear(
        self,
        x: Shape,
        matrix: TorchMatrix,
        *,
        norm: Norm | None = None,
        residual: Shape | None = None,
        activation: Activation = "silu",
    ) -> Shape:
        return replace(x, width=len(matrix.weight) // (1 + matrix.gated))

    def attention(
        self,
        qkv: Shape,
        rope_table: Shape,
        layer: int,
        query_norm: Norm | None,
        key_norm: Norm | None,
        scale: float,
        options: AttentionOptions = PLAIN_ATTENTION,
    ) -> Shape:
        if options is not PLAIN_ATTENTION or rope_table.width != self._head_dim:
            raise NoKernelError
        keys = self._kv_heads * self._head_dim
        self._groups.add(qkv.width // keys - 2)
        return replace(qkv, width=qkv.width - 2 * keys)

    def write_kv(self, keys_values: Shape, rope_table: Shape, layer: int, key_norm: Norm | None) -> None:
        pass

    def columns(self, x: Shape, first: int, width: int) -> Shape:
        return replace(x, width=width)

    def concat(self, parts: Sequence[Shape]) -> Shape:
        return replace(parts[0], width=sum(part.width for part in parts))

    def stack(self, x: Shape, aux_rows: Shape) -> Shape:
        self._stacked = aux_rows
        return x

    def unstack(self, both: Shape, like: Shape) -> tuple[Shape, Shape]:
        assert self._stacked
        return both, replace(self._stacked, width=both.width)

    def gather_output_rows(self, x: Shape) -> Shape:
        return replace(x, outputs_only=True)

    def _refuse(self, *inputs: object, **settings: object) -> NoReturn:
        raise NoKernelError

    gate = linear_blocks = experts = short_conv = gated_delta = _refuse
