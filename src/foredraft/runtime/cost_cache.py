"""Remembers the timings of each model on this machine, so that only its first start has to take them.

Each pass has one small JSON file, with the fields of `_Record`. A pass is timed again if its file is damaged or a month
old, or if real passes have refuted it.
"""

import hashlib
import json
import logging
import math
import os
import platform
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from foredraft.checkpoints.packed import cache_folder
from foredraft.data.files import write_bytes
from foredraft.drafters.loading.timing import TimedPass
from foredraft.engine.costs import AttentionCost, CostCurve, row_counts, time_attention, time_pass
from foredraft.errors import ForedraftError
from foredraft.ops import _native

_FORMAT = 1
_MAX_AGE_SECONDS = 30 * 24 * 3600
_FEWEST_BYTES = 4 << 20  # A pass that reads fewer bytes of weights is timed in a moment.


@dataclass(frozen=True)
class _Record:
    key: dict[str, object]
    """Everything that the timings depend on."""
    seconds: list[float]
    """One timing for each of the key's `rows`."""
    attention: list[float]
    """The fields of `AttentionCost`."""
    refuted: bool = False


class CostCache:
    """Makes the cost curves of one start-up."""

    def __init__(self) -> None:
        self._records: dict[Path, _Record] = {}
        self._has_announced = False

    def curve(self, timed: TimedPass, threads: int, parent: CostCurve | None = None) -> CostCurve:
        """The cost curve of a pass on this many threads, from its file if there is a good one.

        A GPU is timed at every start, since those passes also compile its kernels and capture its graphs.
        """
        folder = cache_folder("costs")
        if timed.backend.accelerated and timed.weight_bytes >= _FEWEST_BYTES:
            self._announce("Compiling and timing the GPU's kernels.")
        if folder is None or timed.backend.accelerated or timed.weight_bytes < _FEWEST_BYTES:
            return CostCurve(time_pass(timed), parent, attention=time_attention(timed), window=timed.window)
        key, rows = _key(timed, threads), row_counts(timed.backend)
        path = folder / f"{timed.name}-{hashlib.sha256(json.dumps(key).encode()).hexdigest()[:24]}.json"
        record = _read(path, key, len(rows))
        if record is None or record.refuted:
            self._announce("Timing the models on this machine, for this and later starts.")
            timings = time_pass(timed)
            # Noise only adds time, so taking the faster of two timings makes the curve better each time.
            earlier = record.seconds if record else [math.inf] * len(rows)
            seconds = [min(timings[count], old) for count, old in zip(rows, earlier, strict=True)]
            record = _Record(key, seconds, list(time_attention(timed)))
            _write(path, record)
        self._records[path] = record
        attention = AttentionCost(*record.attention)
        return CostCurve(dict(zip(rows, record.seconds, strict=True)), parent, self._refute, attention, timed.window)

    def _announce(self, message: str) -> None:
        if not self._has_announced:
            self._has_announced = True
            logging.getLogger("foredraft").info(message)

    def _refute(self) -> None:
        """Have the next start time all these passes again. They were probably timed together, on a busy machine."""
        for path, record in self._records.items():
            _write(path, replace(record, refuted=True))


def _key(timed: TimedPass, threads: int) -> dict[str, object]:
    return {
        "format": _FORMAT,
        "cpu": _cpu_name(),
        "backend": timed.backend.name,  # The name includes the instruction set.
        "kernels": os.path.getsize(_native.__file__),  # Other kernels almost surely make a library of another size.
        "threads": threads,
        "kv_cache_dtype": timed.backend.kv_cache_dtype,
        "shape": list(timed.shape),
        "weight_bytes": timed.weight_bytes,
        "rows": list(row_counts(timed.backend)),
    }


def _cpu_name() -> str:
    """The CPU's model. Where the system does not give it, the machine's name stands in."""
    with suppress(OSError), open("/proc/cpuinfo") as lines:
        if name := next((line for line in lines if line.startswith(("model name", "CPU part"))), None):
            return name.partition(":")[2].strip()
    return platform.node()


def _read(path: Path, key: dict[str, object], count: int) -> _Record | None:
    """The stored record, or None unless it is recent, has this key, and has `count` positive, rising timings."""
    with suppress(OSError, ValueError, TypeError, RecursionError):
        record = _Record(**json.loads(path.read_bytes()))
        seconds, age = record.seconds, time.time() - path.stat().st_mtime
        complete = len(seconds) == count and all(0 < each < math.inf for each in seconds)
        complete = complete and all(0 <= each < math.inf for each in AttentionCost(*record.attention))
        if complete and seconds == sorted(seconds) and record.key == key and age < _MAX_AGE_SECONDS:
            return record
    return None


def _write(path: Path, record: _Record) -> None:
    with suppress(ForedraftError):  # A folder that cannot be written costs only the next start's time.
        write_bytes(path, json.dumps(asdict(record)).encode())
