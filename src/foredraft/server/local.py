"""Serves from this process, with uvicorn."""

import asyncio
import faulthandler
import signal
import socket
import sys
from collections.abc import Callable
from types import FrameType

import uvicorn
from fastapi import FastAPI

from foredraft.errors import ForedraftError
from foredraft.server.settings import ServerSettings

_KEEP_ALIVE_SECONDS = 75  # Clients and proxies keep idle connections for less, so they close them first.
# The engine takes the GIL back after each forward pass, and by default would wait 5 ms for a busy worker every time.
_SWITCH_SECONDS = 0.001
_EXIT_SECONDS = 20  # A process that is still there this long after the drain is ended by force.


def bind(settings: ServerSettings) -> socket.socket:
    """Bind the port before the model loads, so that a busy one fails at once. It accepts nothing until `run`."""
    try:
        family, kind, protocol, _, address = min(
            socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM)
        )
        listener = socket.socket(family, kind, protocol)
        try:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(address)
        except OSError:
            listener.close()
            raise
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", error)
        raise ForedraftError(
            f"cannot listen at {settings.url(settings.port)} ({reason}); change --host or --port"
        ) from None
    return listener


class Server(uvicorn.Server):
    """A uvicorn server that sends an OpenAI error to requests that outlast the drain, rather than cutting them off."""

    def __init__(self, app: FastAPI, settings: ServerSettings) -> None:
        timeouts = {"timeout_keep_alive": _KEEP_ALIVE_SECONDS, "timeout_graceful_shutdown": settings.drain_seconds + 5}
        super().__init__(uvicorn.Config(app, log_level="warning", ws="none", **timeouts))  # type: ignore[arg-type]
        self._drain_seconds = settings.drain_seconds
        self._runner = app.state.runner

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Also start a watchdog, which needs no other thread's help, and prints where each was stuck."""
        if not self.should_exit and sys.__stderr__:
            faulthandler.dump_traceback_later(self._drain_seconds + _EXIT_SECONDS, exit=True, file=sys.__stderr__)
        super().handle_exit(sig, frame)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        deadline = asyncio.create_task(self._end_drain())
        await super().shutdown(sockets)
        deadline.cancel()
        self._runner.close()  # After a second Ctrl-C, uvicorn skips the application's own shutdown.

    async def _end_drain(self) -> None:
        """Fail the open requests when their time is up, or sooner if the engine is stuck."""
        for _ in range(self._drain_seconds):
            if self._runner.trouble():
                break
            await asyncio.sleep(1)
        self._runner.close()


def run(app: FastAPI, settings: ServerSettings, listener: socket.socket, announce: Callable[[], None]) -> None:
    """Serve until SIGTERM or Ctrl-C. Then accept no more connections, and let the open requests finish."""
    server = Server(app, settings)
    sys.setswitchinterval(_SWITCH_SECONDS)
    for kind in (signal.SIGTERM, signal.SIGINT):  # uvicorn raises the signal again once it has drained.
        signal.signal(kind, server.handle_exit)
    listener.listen()
    announce()
    server.run([listener])
