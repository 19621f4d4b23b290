"""Runs the engine on a thread of its own, for as long as some caller is waiting for it.

A signal handler can raise an exception in a caller's thread at any moment. So a caller never runs the engine and never
holds one of its locks: it only sets flags and uses queues whose operations are atomic.
"""

import atexit
import math
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from queue import Empty, SimpleQueue
from typing import NamedTuple

from foredraft.engine.request import Outbox, Request
from foredraft.engine.step import Engine
from foredraft.errors import ForedraftError
from foredraft.results import Piece

CLOSED = "This LLM is closed; make a new one."
_FORKED = "This process was forked while another thread was generating; make a new LLM in it, or fork while idle."
PATIENCE_SECONDS = 5.0
"""Closing the engine, or ending the process, waits this long for a step that is under way."""
_POLL_SECONDS = 0.05  # An exception that is set from another thread does not wake a thread that is blocked.

_drivers: "weakref.WeakSet[Driver]" = weakref.WeakSet()


class _Call(NamedTuple):
    """The arguments of `Driver.drive`. Only its calls refer to the driver, so an idle thread keeps no model alive."""

    driver: "Driver"
    until: Callable[[], object]
    then: Callable[[BaseException | None], None]


class Driver:
    """Makes an engine safe to share between threads."""

    def __init__(self, engine: Engine) -> None:
        self._engine: Engine | None = engine
        self._why_closed = CLOSED
        self._waiting_since: float | None = None  # It is None while the engine's thread is idle.
        self._forget_thread()
        _drivers.add(self)

    @property
    def engine(self) -> Engine:
        if (engine := self._engine) is None:
            raise ForedraftError(self._why_closed)
        return engine

    @property
    def stalled_seconds(self) -> float:
        """How long callers have been waiting without the target finishing a pass."""
        since = self._waiting_since
        return time.monotonic() - since if since else 0.0

    def submit(self, requests: Iterable[Request]) -> None:
        self.engine.scheduler.waiting.extend(requests)

    def cancel(self, requests: Iterable[Request]) -> None:
        """End the requests. Their pages are freed before any other request could need them."""
        for request in requests:
            request.done = True

    def drive(self, until: Callable[[], object], then: Callable[[BaseException | None], None]) -> None:
        """Have the engine step until a condition holds, and return at once.

        The engine's thread calls `until` between steps, and `then` at the end, with any error that ended the wait.
        """
        if not self._serving.locked():  # If several threads are started at once, only one of them stays.
            threading.Thread(target=_serve, args=(self._calls, self._serving), name="foredraft", daemon=True).start()
        self._calls.put(_Call(self, until, then))

    def step_until(self, condition: Callable[[], object]) -> None:
        """Wait while the engine steps, until `condition` holds between two steps."""
        if not condition():
            self._wait(condition)

    def next_piece(self, outbox: Outbox) -> Piece:
        """Wait for the next piece from the requests that share this outbox."""
        self.step_until(outbox.__len__)
        item = outbox.popleft()
        if isinstance(item, BaseException):
            raise item
        return item

    def between_steps(self, action: Callable[[], None]) -> None:
        """Run `action` on the engine's thread as soon as the current step has ended, and wait for it."""

        def act() -> bool:
            action()
            return True

        self._wait(act)

    def close(self) -> None:
        """Let go of the engine and its memory. Unfinished requests fail when they are next read."""
        self._engine = None
        self._finish_step()

    def _finish_step(self) -> None:
        if self._waiting_since:
            self._wait(lambda: True, PATIENCE_SECONDS)

    def _wait(self, until: Callable[[], object], seconds: float = math.inf) -> None:
        reply: SimpleQueue[BaseException | None] = SimpleQueue()
        has_left, deadline = False, time.monotonic() + seconds
        try:
            self.drive(lambda: has_left or until(), reply.put)
            while time.monotonic() < deadline:
                try:
                    error = reply.get(timeout=_POLL_SECONDS)
                except Empty:
                    continue
                if error:
                    raise error
                return
        finally:
            has_left = True

    def _work(self, calls: list[_Call]) -> None:
        """Step until every call has ended. The error of a step goes to one call, and the others go on."""
        self._waiting_since = time.monotonic()
        error: BaseException | None = None
        while calls:
            ended: list[tuple[_Call, BaseException | None]] = [(calls.pop(0), error)] if error else []
            while not self._calls.empty():
                calls += filter(None, [self._calls.get()])
            calls = [call for call in calls if _goes_on(call, ended)]
            self._attempt(lambda engine: engine.scheduler.sweep())
            if not calls:
                self._waiting_since = None
            for call, outcome in ended:
                call.then(outcome)
            error = self._attempt(self._step) if calls else None

    def _step(self, engine: Engine) -> None:
        passes = engine.passes
        engine.step()
        if engine.passes > passes:
            self._waiting_since = time.monotonic()

    def _attempt(self, action: Callable[[Engine], None]) -> BaseException | None:
        try:
            action(self.engine)
        except BaseException as error:
            if engine := self._engine:
                engine.restart()
            return error
        return None

    def _forget_thread(self) -> None:
        """The next call starts a thread, which ends when the driver is collected."""
        self._calls: SimpleQueue[_Call | None] = SimpleQueue()
        self._serving = threading.Lock()
        self._waiting_since = None
        weakref.finalize(self, self._calls.put, None).atexit = False


def _serve(calls: SimpleQueue[_Call | None], serving: threading.Lock) -> None:
    if serving.acquire(blocking=False):
        while call := calls.get():
            call.driver._work([call])
            del call


def _goes_on(call: _Call, ended: list[tuple[_Call, BaseException | None]]) -> bool:
    """Return True if the call wants another step. Otherwise add it to `ended`, with any error of its condition."""
    try:
        if not call.until():
            return True
        ended.append((call, None))
    except BaseException as error:
        ended.append((call, error))
    return False


def _after_fork() -> None:
    """The child has none of the other threads, so a step that was under way would never end."""
    for driver in _drivers:
        if driver._waiting_since:
            driver._engine, driver._why_closed = None, _FORKED
        driver._forget_thread()


@atexit.register
def _before_exit() -> None:
    """A thread that returns from a kernel while the interpreter is being torn down would abort the process."""
    for driver in list(_drivers):
        driver._finish_step()


os.register_at_fork(after_in_child=_after_fork)
