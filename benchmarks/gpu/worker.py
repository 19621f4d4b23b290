"""The process that measures. A CUDA error spoils its process, and a kernel may hang, so a failure ends the worker.

It otherwise serves one case after another, since starting PyTorch and Triton takes as long as most cases do.
"""

import multiprocessing
import os
import signal
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Self, TypeVar

from foredraft.errors import ForedraftError

T = TypeVar("T")


class Worker:
    def __init__(self) -> None:
        self._process: multiprocessing.process.BaseProcess | None = None

    def run(self, task: Callable[[], Iterator[T]], seconds: float) -> Iterator[T]:
        """Yield what `task` yields in the worker. Any failure there is a `ForedraftError` here."""
        try:
            yield from self._run(task, seconds)
        except BaseException:
            self.stop()
            raise

    def stop(self) -> None:
        """End the worker, and any program that it has started."""
        if process := self._process:
            self._process = None
            process.kill()
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.join()
            self._pipe.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def _run(self, task: Callable[[], Iterator[T]], seconds: float) -> Iterator[T]:
        deadline, process = time.monotonic() + seconds, self._process or self._start()
        try:
            self._pipe.send(task)
            while self._pipe.poll(max(0, deadline - time.monotonic())):
                if (message := self._pipe.recv()) is None:
                    return
                if isinstance(message, ForedraftError):
                    raise message
                yield message
        except (EOFError, ConnectionError):
            process.join()
            raise ForedraftError(f"Its process ended with status {process.exitcode}.") from None
        raise ForedraftError(f"It was stopped after {seconds:.0f} seconds.")

    def _start(self) -> multiprocessing.process.BaseProcess:
        context = multiprocessing.get_context("spawn")
        self._pipe, far_end = context.Pipe()
        process = context.Process(target=_serve, args=(far_end,))
        process.start()
        far_end.close()
        self._process = process
        return process


def _serve(pipe: Connection) -> None:
    """After a task's messages comes None, or else the error that ended it."""
    os.setsid()
    while True:
        task = pipe.recv()
        try:
            for message in task():
                pipe.send(message)
            pipe.send(None)
        except ForedraftError as error:
            pipe.send(ForedraftError(str(error)))
        except Exception as error:
            traceback.print_exc()
            pipe.send(ForedraftError(f"{type(error).__name__}: {error}"))
