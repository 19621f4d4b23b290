"""A process that serves one model on a private socket. Its memory returns to the system when it ends.

It is given orders on its standard input and answers on its standard output, each as a line of JSON.
"""

import asyncio
import json
import os
import shutil
from asyncio.subprocess import PIPE, Process
from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager, suppress
from typing import Any, Self

import httpcore
import psutil

from foredraft.server.errors import ApiError

BROKEN = (httpcore.NetworkError, httpcore.ProtocolError)
"""What a request to a worker raises if its process has ended."""

_LONGEST_ANSWER = 1 << 28
_STOP_SECONDS = 20  # It may still be writing a preamble to disk.


class Worker:
    def __init__(self, process: Process) -> None:
        self.process = process
        self.facts: dict[str, Any] = {}
        """What /v1/models says of its model."""
        self.planned_bytes: dict[str, int] = {}
        self._socket: str | None = None

    @classmethod
    async def start(cls, command: Sequence[str]) -> Self:
        """It has a session of its own, so that Ctrl-C reaches only the server, which first lets requests finish."""
        pipes: dict[str, Any] = {"stdin": PIPE, "stdout": PIPE, "limit": _LONGEST_ANSWER}
        return cls(await asyncio.create_subprocess_exec(*command, start_new_session=True, **pipes))

    async def ask(self, **order: object) -> dict[str, Any]:
        assert self.process.stdin
        assert self.process.stdout
        self.process.stdin.write(json.dumps(order).encode() + b"\n")
        if not (line := await self.process.stdout.readline()):
            raise ApiError(503, "The model's process has ended; the server's log says why.")
        return dict(json.loads(line))

    async def load(self, name: str, arguments: Sequence[str], promised_bytes: int | None) -> bool:
        """Returns False if the other models leave it too little memory. It may then be asked again."""
        answer = await self.ask(name=name, arguments=arguments, promised_bytes=promised_bytes)
        if "error" in answer:
            raise ApiError(
                400, f"The model cannot be loaded: {answer['error']}", param="model", code="model_not_loaded"
            )
        if "socket" in answer:
            self._socket, self.facts, self.planned_bytes = answer["socket"], answer["facts"], answer["planned_bytes"]
        return "socket" in answer

    def request(
        self, method: str, path: str, headers: Mapping[str, bytes] | None = None, content: bytes | None = None
    ) -> AbstractAsyncContextManager[httpcore.Response]:
        """Each request has a connection of its own, which closes with the context."""
        connections = httpcore.AsyncConnectionPool(uds=self._socket, max_keepalive_connections=0)
        return connections.stream(
            method, f"http://localhost{path}", headers=[*(headers or {}).items()], content=content
        )

    async def get(self, path: str) -> str | None:
        """The body of a response, or None unless there was one in good time and with status 200."""
        with suppress(*BROKEN, TimeoutError):
            async with asyncio.timeout(_STOP_SECONDS), self.request("GET", path) as response:
                return (await response.aread()).decode() if response.status == 200 else None
        return None

    @property
    def promised_bytes(self) -> int:
        """The host memory in its plan that still looks free: mapped weights, and a cache that it has yet to fill."""
        with suppress(psutil.Error):
            used = psutil.Process(self.process.pid).memory_info()
            return max(0, self.planned_bytes.get("cpu", 0) - used.rss + getattr(used, "shared", 0))
        return 0

    def dismiss(self) -> None:
        """Its open requests fail with an error of their protocol."""
        assert self.process.stdin
        self.process.stdin.close()
        with suppress(ProcessLookupError):
            self.process.terminate()

    async def stop(self) -> None:
        self.dismiss()
        try:
            await asyncio.wait_for(self.process.wait(), _STOP_SECONDS)
        except TimeoutError:
            self.process.kill()
            await self.process.wait()
        if self._socket:  # If it was killed, it has left this behind.
            shutil.rmtree(os.path.dirname(self._socket), ignore_errors=True)
