"""Starts and keeps the processes of the `vetting` program. A start takes 0.1 s, and a usual trial far less."""

import json
import os
import signal
import subprocess
import sys
import weakref
from collections import deque
from contextlib import suppress

from foredraft.errors import ForedraftError
from foredraft.sampling.structured.spec import Trial, unusable

_REUSED_SECONDS = 0.2  # A process that has compiled for longer may hold much memory, and is not kept.


class _Process:
    """It ends when this object is collected, or when its standard input closes."""

    def __init__(self) -> None:
        self.parent = os.getpid()
        self.popen = subprocess.Popen(
            [sys.executable, "-P", "-m", "foredraft.sampling.structured.vetting"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            start_new_session=True,  # Ctrl-C in the terminal is for the caller to handle.
        )
        self.end = weakref.finalize(self, _end, self.popen, self.parent)
        self.said = ""
        """What it has printed during the last trial, other than the outcome."""

    def run(self, trial: Trial) -> bytes | None:
        """Return the outcome as JSON, or None if the process has died."""
        assert self.popen.stdin
        assert self.popen.stdout
        self.said = ""
        try:
            with suppress(BrokenPipeError):
                self.popen.stdin.write(json.dumps(vars(trial)).encode() + b"\n")
                self.popen.stdin.flush()
            for line in self.popen.stdout:
                if line.startswith(b'{"') and line.endswith(b"\n"):
                    return line
                self.said += line.decode(errors="replace")
            self.popen.wait()
        except BaseException:  # The caller has been interrupted.
            self.end()
            raise
        return None


def _end(popen: "subprocess.Popen[bytes]", parent: int) -> None:
    if os.getpid() == parent:
        with suppress(BrokenPipeError), popen:
            popen.kill()


class Vetter:
    """Threads may share it. Each trial has a process to itself, and one idle process is kept for the next."""

    def __init__(self) -> None:
        self._idle: deque[_Process] = deque(maxlen=1)

    def vet(self, trial: Trial) -> tuple[str, float]:
        """Return the grammar's definition, and the processor time that it took to compile."""
        process = self._take_idle()
        line = process and process.run(trial)
        # A used process may have been killed while it was idle, or have run out of memory because of earlier trials.
        if not process or not (line or process.popen.returncode == -signal.SIGPROF):
            line = (process := _Process()).run(trial)
        if not line:
            process.end()
            raise _why_it_died(process, trial)
        if "error" in (outcome := json.loads(line)):
            process.end()
            raise ForedraftError(outcome["error"])
        if outcome["seconds"] < _REUSED_SECONDS:
            self._idle.append(process)
        return outcome["definition"], outcome["seconds"]

    def close(self) -> None:
        self._idle.clear()

    def _take_idle(self) -> _Process | None:
        """After a fork, the idle process still belongs to the parent."""
        with suppress(IndexError):
            if (process := self._idle.pop()).parent == os.getpid():
                return process
        return None


def _why_it_died(process: _Process, trial: Trial) -> ForedraftError:
    if (status := process.popen.returncode) == -signal.SIGPROF:
        return unusable(
            f"compiling it takes more than {trial.seconds:g} s, which a server sets with --max-grammar-seconds"
        )
    if status < 0 or "MemoryError" in process.said:
        return unusable("it is nested too deeply, or takes too much memory to compile")
    return unusable(process.said.strip().rpartition("\n")[2])
