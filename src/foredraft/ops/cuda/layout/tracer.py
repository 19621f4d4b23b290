"""Runs a forward function without tensors, to learn which sections it reads and which rows each result has."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from foredraft.ops.cache_spec import CacheSpec
from foredraft.ops.cuda.layout.attention import Paths
from foredraft.ops.cuda.layout.recurrence import Convolution, Scan
from foredraft.ops.cuda.layout.sections import Blocks, Section, Tokens
from foredraft.ops.protocol import PLAIN_ATTENTION, AttentionOptions
from foredraft.ops.rows import Rows


@dataclass(frozen=True)
class RowSet:
    """Stands in for a value."""

    aux_rows: bool
    outputs_only: bool = False

    def count(self, rows: Rows) -> int:
        """The number of rows that the value has in this pass, without the padding."""
        own = rows.aux_rows if self.aux_rows else rows
        assert own is not None
        return len(own.outputs) if self.outputs_only else len(own)


class Tracer:
    """An `Ops` whose values are sets of rows."""

    def __init__(self, spec: CacheSpec, aux_rows: bool = False) -> None:
        self.sections: set[Section] = {Tokens()}
        self.aux_tracer: Tracer | None = None
        self._spec: Any = spec
        self._rows = RowSet(aux_rows)

    def __getattr__(self, operation: str) -> Callable[..., RowSet]:
        """Any other operation reads only `Tokens`. Its result has the rows of its first value, or else all rows."""
        return lambda x, *others, **settings: x if isinstance(x, RowSet) else self._rows

    def aux_rows(self) -> "Tracer":
        self.aux_tracer = self.aux_tracer or Tracer(self._spec, aux_rows=True)
        return self.aux_tracer

    def concat(self, parts: list[RowSet]) -> RowSet:
        return parts[0]

    def stack(self, x: RowSet, aux_rows: RowSet) -> RowSet:
        self._stacked = aux_rows
        return x

    def unstack(self, both: RowSet, like: RowSet) -> tuple[RowSet, RowSet]:
        return like, self._stacked

    def gather_output_rows(self, x: RowSet) -> RowSet:
        return RowSet(x.aux_rows, outputs_only=True)

    def linear_blocks(self, x: RowSet, matrix: object, most: int) -> RowSet:
        return self._read(Blocks(most), x)

    def attention(
        self,
        qkv: RowSet,
        rope_table: RowSet,
        layer: int,
        query_norm: object,
        key_norm: object,
        scale: float,
        options: AttentionOptions = PLAIN_ATTENTION,
    ) -> RowSet:
        return self._read(Paths(self._spec[layer].window, options.outputs_only), qkv)

    def write_kv(self, keys_values: RowSet, rope_table: RowSet, layer: int, key_norm: object) -> None:
        self._read(Paths(self._spec[layer].window), keys_values)

    def short_conv(self, x: RowSet, layer: int, kernel: object) -> RowSet:
        return self._read(Convolution(self._spec[layer].window), x)

    def gated_delta(self, mixed: RowSet, controls: RowSet, layer: int, rule: object) -> RowSet:
        return self._read(Scan(self._spec[layer].window), mixed)

    def _read(self, section: Section, x: RowSet) -> RowSet:
        self.sections.add(section)
        return x
