"""What must be known of a pass before it runs: which rows each result has, and how many queries share a key."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from foredraft.ops.protocol import Activation, CacheSpec, Floats, Norm
from foredraft.ops.reference.ops import TorchMatrix
from foredraft.ops.rows import Rows


@dataclass(frozen=True)
class Shape:
    """Of a value."""

    width: int
    aux_rows: bool
    selected: bool = False

    def count(self, rows: Rows) -> int:
        """Its rows in this pass, without the padding."""
        own = rows.aux_rows if self.aux_rows else rows
        assert own is not None
        return len(own.outputs) if self.selected else len(own)


class ShapeTracer:
    """Operations that follow only the values' outlines."""

    def __init__(self, spec: CacheSpec, groups: set[int], aux_rows: bool = False) -> None:
        """`groups` gets the number of query heads to a key-value head, from each attention."""
        self._spec = spec
        self._groups = groups
        self._aux_rows = aux_rows
        self._stacked: Shape | None = None

    def aux_rows(self) -> "ShapeTracer":
        return ShapeTracer(self._spec, self._groups, aux_rows=True)

    def embed(self, table: TorchMatrix) -> Shape:
        return self.input_embeds(table.weight.shape[1])

    def input_embeds(self, width: int) -> Shape:
        return Shape(width, self._aux_rows)

    def rope_table(self, frequencies: Sequence[float]) -> Shape:
        return self.input_embeds(2 * len(frequencies))

    def rms_norm(self, x: Shape, norm: Norm) -> Shape:
        return x

    def silu(self, x: Shape) -> Shape:
        return x

    def scale(self, x: Shape, factor: float) -> Shape:
        return x

    def add(self, x: Shape, y: Shape) -> Shape:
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
        self, qkv: Shape, rope_table: Shape, layer: int, query_norm: Norm | None, key_norm: Norm | None, scale: float
    ) -> Shape:
        keys = self._spec[layer].kv_heads * self._spec[layer].head_dim
        self._groups.add(qkv.width // keys - 2)
        return replace(qkv, width=qkv.width - 2 * keys)

    def write_kv(self, keys_values: Shape, rope_table: Shape, layer: int, key_norm: Norm | None) -> None:
        pass

    def concat(self, parts: Sequence[Shape]) -> Shape:
        return replace(parts[0], width=sum(part.width for part in parts))

    def stack(self, x: Shape, aux_rows: Shape) -> Shape:
        self._stacked = aux_rows
        return x

    def unstack(self, both: Shape, like: Shape) -> tuple[Shape, Shape]:
        assert self._stacked
        return both, replace(self._stacked, width=both.width)

    def gather_output_rows(self, x: Shape) -> Shape:
        return replace(x, selected=True)
