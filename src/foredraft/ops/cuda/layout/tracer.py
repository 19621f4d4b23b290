"""Runs a forward function without tensors, to learn which rows each result has."""

from collections.abc import Callable
from dataclasses import dataclass

from foredraft.ops.row_arrays import RowArrays


@dataclass(frozen=True)
class RowSet:
    """Stands in for a value."""

    aux_rows: bool
    outputs_only: bool = False

    def count(self, rows: RowArrays) -> int:
        """The number of rows that the value has in this pass, without the padding."""
        own = rows.aux_rows if self.aux_rows else rows
        assert own is not None
        return len(own.outputs if self.outputs_only else own.tokens)


class Tracer:
    """An `Ops` whose values are sets of rows."""

    def __init__(self, aux_rows: bool = False) -> None:
        self._rows = RowSet(aux_rows)

    def __getattr__(self, operation: str) -> Callable[..., RowSet]:
        """The result of any other operation has the rows of its first value, or else all rows."""
        return lambda x, *others, **settings: x if isinstance(x, RowSet) else self._rows

    def aux_rows(self) -> "Tracer":
        return Tracer(aux_rows=True)

    def concat(self, parts: list[RowSet]) -> RowSet:
        return parts[0]

    def stack(self, x: RowSet, aux_rows: RowSet) -> RowSet:
        self._stacked = aux_rows
        return x

    def unstack(self, both: RowSet, like: RowSet) -> tuple[RowSet, RowSet]:
        return like, self._stacked

    def gather_output_rows(self, x: RowSet) -> RowSet:
        return RowSet(x.aux_rows, outputs_only=True)
