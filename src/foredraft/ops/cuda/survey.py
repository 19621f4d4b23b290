"""What must be known of a pass before it runs: which rows each result has, and how many queries share a key."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from foredraft.ops.backend import CacheShape, Norm
from foredraft.ops.rows import Rows
from foredraft.ops.torch_ops import TorchMatrix


@dataclass(frozen=True)
class Outline:
    """Of a value."""

    width: int
    late: bool
    selected: bool = False

    def count(self, rows: Rows) -> int:
        """Its rows in this pass, without the padding."""
        own = rows.late if self.late else rows
        assert own is not None
        return len(own.outputs) if self.selected else len(own)


class Survey:
    """Operations that follow only the values' outlines."""

    def __init__(self, shape: CacheShape, groups: set[int], late: bool = False) -> None:
        """`groups` gets the number of query heads to a key-value head, from each attention."""
        self._shape = shape
        self._groups = groups
        self._late = late
        self._stacked: Outline | None = None

    def late(self) -> "Survey":
        return Survey(self._shape, self._groups, late=True)

    def embed(self, table: TorchMatrix) -> Outline:
        return self.vectors(table.weight.shape[1])

    def vectors(self, width: int) -> Outline:
        return Outline(width, self._late)

    def rotation(self, frequencies: Sequence[float]) -> Outline:
        return self.vectors(2 * len(frequencies))

    def normalise(self, x: Outline, norm: Norm) -> Outline:
        return x

    def silu(self, x: Outline) -> Outline:
        return x

    def linear(
        self, x: Outline, matrix: TorchMatrix, *, norm: Norm | None = None, residual: Outline | None = None
    ) -> Outline:
        return replace(x, width=len(matrix.weight) // (1 + matrix.gated))

    def attention(
        self, qkv: Outline, rotation: Outline, layer: int, query_norm: Norm | None, key_norm: Norm | None
    ) -> Outline:
        keys = self._shape.kv_heads * self._shape.head_dim
        self._groups.add(qkv.width // keys - 2)
        return replace(qkv, width=qkv.width - 2 * keys)

    def remember(self, keys_values: Outline, rotation: Outline, layer: int, key_norm: Norm | None) -> None:
        pass

    def join(self, parts: Sequence[Outline]) -> Outline:
        return replace(parts[0], width=sum(part.width for part in parts))

    def stack(self, x: Outline, late: Outline) -> Outline:
        self._stacked = late
        return x

    def unstack(self, both: Outline, like: Outline) -> tuple[Outline, Outline]:
        assert self._stacked
        return both, replace(self._stacked, width=both.width)

    def select(self, x: Outline) -> Outline:
        return replace(x, selected=True)
