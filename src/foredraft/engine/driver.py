"""Runs the engine on its callers' threads: whoever is waiting for a piece takes the next step for everyone."""

import os
import threading
import weakref
from collections.abc import Callable, Iterable

from foredraft.engine.interrupts import DeferredInterrupt
from foredraft.engine.request import Outbox, Request
from foredraft.engine.step import Engine
from foredraft.errors import ForedraftError
from foredraft.results import Piece

CLOSED = "This LLM is closed; make a new one."
_FORKED = "This process was forked while another thread was generating; make a new LLM in it, or fork while idle."

_drivers: "weakref.WeakSet[Driver]" = weakref.WeakSet()


class Driver:
    """Makes an engine safe to share between threads, with no thread of its own."""

    def __init__(self, engine: Engine) -> None:
        self._engine: Engine | None = engine
        self._changed = threading.Condition()
        self._busy = False  # True while a thread is using the engine.
        self._queued = 0  # The threads waiting in `between_steps`. They go before the next step.
        self._why_closed = CLOSED
        _drivers.add(self)

    @property
    def engine(self) -> Engine:
        if self._engine is None:
            raise ForedraftError(self._why_closed)
        return self._engine

    def submit(self, requests: Iterable[Request]) -> None:
        self.engine.scheduler.waiting.extend(requests)

    def next_piece(self, outbox: Outbox) -> Piece:
        """Wait for the next piece from the requests that share this outbox."""
        while not outbox:
            self._with_engine(self._step, unless=lambda: bool(outbox), patient=True)
        item = outbox.popleft()
        if isinstance(item, BaseException):
            raise item
        return item

    def step(self) -> None:
        """Take one step. This is for a thread that steps on behalf of others and reads their outboxes itself."""
        self._with_engine(self._step, patient=True)

    def cancel(self, requests: Iterable[Request]) -> None:
        """Cancel the requests. This never waits, since the garbage collector may call it in the middle of a step."""
        for request in requests:
            request.done = True
        self._with_engine(lambda: None, unless=lambda: self._busy)

    def between_steps(self, action: Callable[[], None]) -> None:
        """Run `action` as soon as the current step has ended, while no other thread uses the engine."""
        with DeferredInterrupt():
            with self._changed:
                self._queued += 1
            try:
                self._with_engine(action)
            finally:
                with self._changed:
                    self._queued -= 1
                    self._changed.notify_all()

    def close(self) -> None:
        """Let go of the engine and its memory. Unfinished requests fail when they are next read."""
        self.between_steps(lambda: setattr(self, "_engine", None))

    def _step(self) -> None:
        engine = self.engine
        try:
            engine.step()
        except BaseException:  # After a fault or a forced stop, other callers recompute their KV cache and go on.
            engine.scheduler.restart()
            raise

    def _with_engine(
        self, action: Callable[[], None], *, unless: Callable[[], bool] = lambda: False, patient: bool = False
    ) -> None:
        """Wait for the engine and run `action`, but give up once `unless` holds. A `patient` caller goes last.

        Ctrl-C takes effect only afterwards, so it never finds a request half changed or the engine held.
        """
        with DeferredInterrupt() as interrupt:
            mine = False
            try:
                with self._changed:
                    while not (unless() or interrupt.pending) and (self._busy or (patient and self._queued)):
                        self._changed.wait()
                    if unless() or self._busy:  # It can be busy only after an interrupt, which is raised on leaving.
                        return
                    mine = self._busy = True
                action()
            finally:
                if mine:
                    with self._changed:
                        if self._engine:
                            self._engine.scheduler.sweep()  # This frees the requests that were cancelled meanwhile.
                        self._busy = False
                        self._changed.notify_all()

    def _after_fork(self) -> None:
        """The child has none of the other threads, so their locks and any step of theirs would never end."""
        if self._busy:
            self._engine, self._why_closed = None, _FORKED
        self._changed, self._busy, self._queued = threading.Condition(), False, 0


def _after_fork() -> None:
    for driver in _drivers:
        driver._after_fork()


os.register_at_fork(after_in_child=_after_fork)
