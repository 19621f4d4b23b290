"""Starts peers' servers, waits for them, and ends them."""

import os
import re
import signal
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

from benchmarks.results.peers import HOST, Launch
from foredraft.errors import ForedraftError

_START_SECONDS = 600
_STOP_SECONDS = 10


@contextmanager
def serving(launch: Launch, folder: Path) -> Iterator[None]:
    """The server's output goes to a log in `folder`."""
    _check_free(launch.port)
    log = folder / (re.sub(r"[^\w.]+", "-", launch.rival.name) + ".log")
    environment = os.environ | {name: str(value) for name, value in launch.environment.items()}
    with log.open("w") as output:
        process = subprocess.Popen(
            launch.arguments(), env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output, process_group=0
        )
    try:
        deadline = time.monotonic() + _START_SECONDS
        while not _is_healthy(launch.port):
            if process.poll() is not None or time.monotonic() > deadline:
                raise ForedraftError(
                    f"{launch.rival.name} did not start; see {log}, or give --without {launch.rival.engine}"
                )
            time.sleep(0.2)
        yield
    finally:
        _stop(process)


def _check_free(port: int) -> None:
    """Or else another program's answers would be timed."""
    try:
        socket.create_server((HOST, port)).close()
    except OSError as error:
        raise ForedraftError(f"cannot use port {port} ({os.strerror(error.errno)}); give another --port") from None


def _is_healthy(port: int) -> bool:
    try:
        return httpx.get(f"http://{HOST}:{port}/health", trust_env=False).is_success
    except httpx.TransportError:
        return False


def _stop(process: subprocess.Popen[bytes]) -> None:
    """Ends the server's whole process group, since vLLM has workers."""
    with suppress(ProcessLookupError, subprocess.TimeoutExpired):
        os.killpg(process.pid, signal.SIGTERM)
        process.wait(_STOP_SECONDS)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
