"""What a pass gives back: an array, or rows that lie on a device until their values are needed on the host."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Ranking = tuple[list[int], list[float]]


@dataclass(frozen=True, slots=True)
class Draw:
    """The arguments of `Backend.gumbel_top_k`, and those of the `truncate` that comes before it."""

    temperature: float
    key: int
    count: int
    inverse_temperature: float
    min_p: float = 0.0
    top_k: int = 0
    top_p: float = 1.0

    @property
    def truncates(self) -> bool:
        return self.temperature > 0 and (self.min_p > 0 or self.top_k > 0 or self.top_p < 1)


class Source(Protocol):
    """One result of a pass. Each call makes the host wait once."""

    def fetch(self, rows: slice) -> Floats: ...

    def gumbel_top_k(self, draws: Sequence[tuple[int, Draw]], width: int) -> list[Ranking]:
        """Each draw comes with its row. Only the first `width` tokens take part."""


@dataclass(frozen=True)
class OnDevice:
    """Some rows of a result, or a single one. It is indexed as an array is, and `np.asarray` fetches it."""

    source: Source
    stored_width: int
    rows: range
    width: int
    """Columns beyond the stored ones are -inf."""
    single: bool = False
    _expected: list[tuple[int, Draw]] = field(default_factory=list)
    _ranked: dict[tuple[int, Draw], Ranking] = field(default_factory=dict)

    def __len__(self) -> int:
        return self.width if self.single else len(self.rows)

    def __getitem__(self, index: int | slice) -> "OnDevice":
        assert not self.single
        if isinstance(index, slice):
            return replace(self, rows=self.rows[index])
        return replace(self, rows=range(self.rows[index], self.rows[index] + 1), single=True)

    def __iter__(self) -> Iterator["OnDevice"]:
        return (self[index] for index in range(len(self.rows)))

    def __array__(self, dtype: object = None, copy: object = None) -> Floats:
        values = _resized(self.source.fetch(slice(self.rows.start, self.rows.stop, self.rows.step)), self.width)
        return values[0] if self.single else values

    def expect(self, draw: Draw) -> None:
        """Say that `rank` may be asked this. All that is expected of a result is worked out in one launch."""
        self._expected.append((self.rows.start, draw))

    def gumbel_top_k(self, draw: Draw) -> Ranking:
        if (asked := (self.rows.start, draw)) not in self._ranked:
            draws = list(dict.fromkeys([*self._expected, asked]))
            self._ranked.update(
                zip(draws, self.source.gumbel_top_k(draws, min(self.width, self.stored_width)), strict=True)
            )
            self._expected.clear()
        return self._ranked[asked]


Logits = Floats | OnDevice


def with_width(logits: Logits, width: int) -> Logits:
    """Cut [rows, vocabulary] to another vocabulary's size, or fill it up with -inf."""
    return replace(logits, width=width) if isinstance(logits, OnDevice) else _resized(logits, width)


def _resized(logits: Floats, width: int) -> Floats:
    if logits.shape[1] < width:
        return np.pad(logits, ((0, 0), (0, width - logits.shape[1])), constant_values=-np.inf)
    return logits[:, :width]
