"""Times launches by events on the device, and tells which of them include one-off costs."""

import math

import triton

from foredraft.ops.cuda.stream import Stream

_first_runs = 0


def first_runs() -> int:
    return _first_runs


def note_first_run(*_: object) -> None:
    """Say that something was just compiled or captured, which spoils the timing of every launch in progress."""
    global _first_runs
    _first_runs += 1


triton.knobs.runtime.kernel_load_start_hook.add(note_first_run)


class Timing:
    """The span of one launch on its stream, from now until `stop`."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._first_runs = _first_runs
        self._start = stream.event(timed=True)

    def stop(self) -> None:
        self.end = self._stream.event(timed=True)
        self._is_warm = self._first_runs == _first_runs

    @property
    def seconds(self) -> float:
        if not self._is_warm:
            return math.nan
        self.end.synchronize()  # A launch on another stream may outlast a later one that has been read.
        return float(self._start.elapsed_time(self.end)) / 1000
