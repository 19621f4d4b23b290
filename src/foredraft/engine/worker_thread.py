"""A thread that runs one job after another, and ends when none has come for a moment."""

import os
import threading
from collections.abc import Callable

_IDLE_SECONDS = 0.5


class WorkerThread:
    """The thread is reused, because a new one starts on its parent's core and stalls the parent until it migrates."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._changed = threading.Condition()
        self._job: Callable[[], None] | None = None
        self._alive = False
        self._process = os.getpid()

    def run(self, job: Callable[[], None]) -> None:
        """Start `job` and return at once. The previous job must have begun, and no job may raise an exception."""
        if self._process != os.getpid():  # A fork has left the thread behind.
            self._changed, self._alive, self._process = threading.Condition(), False, os.getpid()
        with self._changed:
            self._job = job
            if self._alive:
                self._changed.notify()
            else:
                threading.Thread(target=self._serve, name=self._name, daemon=True).start()
                self._alive = True

    def _serve(self) -> None:
        while job := self._take():
            job()
            del job  # An idle thread must not keep the models alive.

    def _take(self) -> Callable[[], None] | None:
        with self._changed:
            self._alive = bool(self._changed.wait_for(lambda: self._job, _IDLE_SECONDS))
            job, self._job = self._job, None
            return job
