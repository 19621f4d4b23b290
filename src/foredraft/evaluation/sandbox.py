"""Runs a program that a model wrote, in a child process with limits.

The limits contain mistakes: endless loops, runaway memory, a flood of output. They are no defence against malice, for
the child has the user's rights.
"""

import os
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress

SECONDS = 10
MEMORY_BYTES = 1 << 30
FILE_BYTES = 16 << 20

_PASSED = 97  # not 0, so that a program which merely exits has not passed
_CHILD = """
import os, resource, signal, sys
seconds, memory, size, passed = map(int, sys.argv[1:])
signal.alarm(seconds + 1)  # in case the parent is killed
resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
if sys.platform != "darwin":  # which has no such limit
    resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
try:
    exec(compile(sys.stdin.buffer.read(), "solution", "exec"), {"__name__": "solution"})
except BaseException:
    os._exit(1)
os._exit(passed)
"""


def runs_to_its_end(program: str, seconds: int = SECONDS) -> bool:
    """Run the program in an empty folder and environment. Any processes that it starts are ended with it."""
    command = [sys.executable, "-I", "-c", _CHILD, *map(str, (seconds, MEMORY_BYTES, FILE_BYTES, _PASSED))]
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        subprocess.Popen(
            command,
            cwd=folder,
            env={"OPENBLAS_NUM_THREADS": "1"},  # or NumPy's threads alone may exceed the memory
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        ) as child,
    ):
        try:
            with suppress(subprocess.TimeoutExpired):
                child.communicate(program.encode(errors="replace"), timeout=seconds)
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(child.pid, signal.SIGKILL)
    return child.returncode == _PASSED
