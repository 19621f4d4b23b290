"""Remembers the timings of each model on this machine, so that only its first start has to take them.

Each pass has one small JSON file: {"key": what the timings depend on, "seconds": one for each of the key's rows}. A
file is timed again if it is damaged, if it is a month old, or if real passes have refuted it.
"""

import hashlib
import json
import math
import os
import platform
import time
from contextlib import suppress
from pathlib import Path

from foredraft.checkpoints.packed import cache_folder
from foredraft.data.files import write_bytes
from foredraft.drafters.timing import TimedPass
from foredraft.engine.costs import CostCurve, row_counts, time_pass
from foredraft.errors import ForedraftError
from foredraft.ops import _native

_FORMAT = 1
_MAX_AGE_SECONDS = 30 * 24 * 3600
_FEWEST_BYTES = 4 << 20  # A pass that reads fewer bytes of weights is timed in a moment.


class CostCache:
    """Makes the cost curves of one start-up."""

    def __init__(self) -> None:
        self._paths: list[Path] = []

    def curve(self, timed: TimedPass, threads: int, parent: CostCurve | None = None) -> CostCurve:
        """The cost curve of a pass on this many threads, from its file if there is a good one.

        A GPU is timed at every start, since those passes also compile its kernels and capture its graphs.
        """
        folder = cache_folder("costs")
        if folder is None or timed.backend.accelerated or timed.weight_bytes < _FEWEST_BYTES:
            return CostCurve(time_pass(timed), parent)
        key, rows = _key(timed, threads), row_counts(timed.backend)
        path = folder / f"{timed.name}-{hashlib.sha256(json.dumps(key).encode()).hexdigest()[:24]}.json"
        if (seconds := _read(path, key, len(rows))) is None:
            timings = time_pass(timed)
            seconds = [timings[count] for count in rows]
            with suppress(ForedraftError):  # A folder that cannot be written costs only the next start's time.
                write_bytes(path, json.dumps({"key": key, "seconds": seconds}).encode())
        self._paths.append(path)
        return CostCurve(dict(zip(rows, seconds, strict=True)), parent, on_refuted=self._forget)

    def _forget(self) -> None:
        """Delete the files of all these curves. They were probably timed together, on the same busy machine."""
        for path in self._paths:
            with suppress(OSError):
                path.unlink()


def _key(timed: TimedPass, threads: int) -> dict[str, object]:
    return {
        "format": _FORMAT,
        "cpu": _cpu_name(),
        "backend": timed.backend.name,  # The name includes the instruction set.
        "kernels": os.path.getsize(_native.__file__),  # Other kernels almost surely make a library of another size.
        "threads": threads,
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


def _read(path: Path, key: dict[str, object], count: int) -> list[float] | None:
    """The stored timings, or None unless they are recent, complete, positive and in rising order."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        stored = json.loads(path.read_bytes())
        seconds = [float(each) for each in stored["seconds"]]
        plausible = (
            len(seconds) == count and all(0 < each < math.inf for each in seconds) and seconds == sorted(seconds)
        )
        if plausible and stored["key"] == key and time.time() - path.stat().st_mtime < _MAX_AGE_SECONDS:
            return seconds
    return None
