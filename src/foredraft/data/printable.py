"""Keeps text that came from a model, a file or a server from acting as commands to a terminal."""

import logging
import re
import sys
import threading
import traceback

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Spell out control characters, other than newline and tab, so that a terminal shows them and does not obey."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def protect_terminal() -> None:
    """Make printable what this process writes unasked: tracebacks, and log records that no handler takes."""
    sys.excepthook = lambda kind, error, trace: _show(error)
    threading.excepthook = lambda failure: _show(failure.exc_value)
    if logging.lastResort:
        logging.lastResort.setFormatter(_Formatter())


def _show(error: BaseException | None) -> None:
    if not isinstance(error, SystemExit):
        print(printable("".join(traceback.format_exception(error))), end="", file=sys.stderr)


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))
