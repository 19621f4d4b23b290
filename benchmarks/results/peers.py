"""Starts and stops the peers' servers, on the loopback interface."""

import os
import re
import signal
import socket
import subprocess
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

from benchmarks.results.commands import ENGINES, HOST, LeftOutError
from benchmarks.results.suites import Server, Suite
from foredraft.bench.settings import PeerSpec
from foredraft.errors import ForedraftError

_START_SECONDS, _STOP_SECONDS = 600, 10


class Launch:
    """One server that is ready to start. `options` are the command line's, with the peers' folders."""

    def __init__(self, server: Server, suite: Suite, options: Namespace, port: int) -> None:
        if server.engine in options.without:
            raise LeftOutError("`--without` named it")
        self.server, self._command = server, ENGINES[server.engine](server, suite, options)
        self._port = port + self._command.port_offset
        self.spec = PeerSpec(server.name, f"http://{HOST}:{self._port}/v1", self._command.model)

    def facts(self) -> dict[str, object]:
        """Describe the server for suite.json."""
        return {
            "engine": self.server.engine,
            "version": self._command.version,
            "command": str(self._command),
            "speculative": bool(self.server.speculation),
            "batches": self._command.batches,
        }

    @contextmanager
    def serving(self, folder: Path) -> Iterator[None]:
        """Start the server with a log in `folder`, wait until it answers, and end its process group afterwards."""
        with socket.socket() as probe:
            if probe.connect_ex((HOST, self._port)) == 0:  # That program's answers would be timed.
                raise ForedraftError(f"another program listens on port {self._port}; give another --port")
        log = folder / (re.sub(r"[^\w.]+", "-", self.server.name) + ".log")
        command = [*self._command.words, "--host", HOST, "--port", str(self._port)]
        with log.open("w") as output:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            environment = os.environ | self._command.environment
            # ik_llama.cpp writes a second log wherever it is started.
            process = subprocess.Popen(command, cwd=folder, env=environment, process_group=0, **streams)
        try:
            deadline = time.monotonic() + _START_SECONDS
            while not self._is_healthy():
                if process.poll() is not None or time.monotonic() > deadline:
                    remedy = f"see {log}, or give --without {self.server.engine}"
                    raise ForedraftError(f"{self.server.name} did not start; {remedy}")
                time.sleep(0.2)
            yield
        finally:
            for ending in (signal.SIGTERM, signal.SIGKILL):
                with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                    os.killpg(process.pid, ending)
                    process.wait(_STOP_SECONDS)

    def _is_healthy(self) -> bool:
        with suppress(httpx.TransportError):
            return httpx.get(f"http://{HOST}:{self._port}/health", trust_env=False).is_success
        return False
