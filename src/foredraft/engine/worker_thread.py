"""A thread that runs one job after another, and ends when none has come for a moment."""

import threading
from collections.abc import Callable

_IDLE_SECONDS = 0.5


class WorkerThread:
    """A fresh thread for each job would start on its parent's core, and hold the parent up until it had moved."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._changed = threading.Condition()
        self._job: Callable[[], None] | None = None
        self._alive = False

    def run(self, job: Callable[[], None]) -> None:
        """Returns at once. The job before must have been begun, and none may raise."""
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
            del job  # it holds the models

    def _take(self) -> Callable[[], None] | None:
        with self._changed:
            self._alive = bool(self._changed.wait_for(lambda: self._job, _IDLE_SECONDS))
            job, self._job = self._job, None
            return job
