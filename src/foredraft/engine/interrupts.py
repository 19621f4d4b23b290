"""Holds Ctrl-C back while the engine's state is half changed."""

import signal
import threading
import time
from collections.abc import Callable
from types import FrameType

PATIENCE_SECONDS = 3.0


class DeferredInterrupt:
    """Inside this context SIGINT only sets `pending`, and is handled on the way out.

    One that comes `PATIENCE_SECONDS` after the first is handled at once, so that a pass that hangs can still be
    stopped. Python gives signals only to the main thread, so on any other this does nothing.
    """

    def __init__(self) -> None:
        self.pending = False
        self._deadline = 0.0
        self._handler: Callable[[int, FrameType | None], object] | None = None

    def __enter__(self) -> "DeferredInterrupt":
        handler = signal.getsignal(signal.SIGINT)
        if threading.current_thread() is threading.main_thread() and callable(handler):
            self._handler = handler
            signal.signal(signal.SIGINT, self._defer)
        return self

    def __exit__(self, *exception: object) -> None:
        if self._handler:
            signal.signal(signal.SIGINT, self._handler)
            if self.pending:
                self._handler(signal.SIGINT, None)

    def _defer(self, number: int, frame: FrameType | None) -> None:
        assert self._handler
        if not self.pending:
            self.pending, self._deadline = True, time.monotonic() + PATIENCE_SECONDS
        elif time.monotonic() >= self._deadline:
            self.pending = False
            self._handler(number, frame)
