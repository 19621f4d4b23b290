"""How long a model's pass takes, by its number of rows."""

import statistics
import time
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Sequence
from itertools import accumulate

from foredraft.cache.pages import pages_for
from foredraft.drafters.dflash.model import BlockModel
from foredraft.drafters.flexdraft.model import FlexModel
from foredraft.models.decoder import Decoder
from foredraft.ops.protocol import Backend
from foredraft.ops.rows import Rows

_ROW_COUNTS = (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 16, 24)
_ACCELERATED_ROW_COUNTS = (1, 8, 16, 32, 64, 128, 256)
_ROUNDS = 5
_SECONDS = 2.0  # no further round starts after this long, once there are two
_SAMPLE_BYTES = 400 << 20  # more than a CPU's caches hold


class CostCurve:
    """The shape is measured once. The level follows the median of recent passes, which one slow pass cannot move."""

    def __init__(self, seconds: dict[int, float], parent: "CostCurve | None" = None) -> None:
        self._parent = parent
        self._rows = sorted(seconds)
        self._seconds = [seconds[rows] for rows in self._rows]
        self._levels = deque([1.0] * 3, maxlen=15)
        self._level = 1.0

    def __call__(self, rows: float) -> float:
        return self._level * self._inherited_level() * self._shape(rows)

    def observe(self, rows: int, seconds: float) -> None:
        self._levels.append(seconds / self._inherited_level() / self._shape(rows))
        self._level = statistics.median(self._levels)

    def on_share(self, share: float) -> "CostCurve":
        """The best to hope for on a share of the cores, where only arithmetic slows. Passes there correct it."""
        row_seconds = self._seconds[-1] / self._rows[-1] / share
        return CostCurve({rows: max(self._shape(rows), rows * row_seconds) for rows in self._rows}, self)

    def _inherited_level(self) -> float:
        return self._parent._level if self._parent else 1.0

    def _shape(self, rows: float) -> float:
        if rows >= self._rows[-1]:  # arithmetic is the limit by now
            return self._seconds[-1] * rows / self._rows[-1]
        above = max(1, bisect_left(self._rows, rows))
        (low, high), (fast, slow) = self._rows[above - 1 : above + 1], self._seconds[above - 1 : above + 1]
        return fast + (slow - fast) * (rows - low) / (high - low)


def measure(model: Decoder | BlockModel | FlexModel) -> CostCurve:
    """Of a whole pass. For a decoder on the CPU, only a few layers and the head are timed."""
    counts = _row_counts(model.backend)
    if isinstance(model, Decoder):
        weights = model.weights
        layers = max(2, (_SAMPLE_BYTES - weights.head.nbytes) // weights.layers[0].nbytes + 1)
        sample = model.some_layers(slice(None if model.backend.accelerated else layers), pages_for(counts[-1]))
        return _time(sample.run, counts, weights.pass_bytes / sample.weights.pass_bytes)
    return _time(model.with_cache(pages_for(counts[-1])).run, counts)


def measure_masks(model: FlexModel, parent: CostCurve | None) -> CostCurve:
    """Of the tuned layers alone. Its level follows the parent's."""
    counts = _row_counts(model.backend)
    return _time(model.with_cache(pages_for(counts[-1])).run_masks, counts, parent=parent)


def _row_counts(backend: Backend) -> Sequence[int]:
    return _ACCELERATED_ROW_COUNTS if backend.accelerated else _ROW_COUNTS


def _time(
    run: Callable[[Rows], object], counts: Sequence[int], scale: float = 1.0, parent: CostCurve | None = None
) -> CostCurve:
    """In interleaved rounds. Noise only adds time, so the best round counts."""

    def timed(count: int) -> float:
        rows = Rows(outputs=list(range(count)))
        rows.add_sequence(list(range(pages_for(count))), [0] * count)
        started = time.perf_counter()
        run(rows)
        return (time.perf_counter() - started) * scale

    deadline = time.perf_counter() + _SECONDS
    rounds: list[list[float]] = []
    while len(rounds) < 2 or (len(rounds) < _ROUNDS and time.perf_counter() < deadline):
        rounds.append([timed(count) for count in reversed(counts)])
    falling = accumulate(map(min, zip(*rounds, strict=True)), min)  # fewer rows never truly cost more
    return CostCurve(dict(zip(reversed(counts), falling, strict=True)), parent)
