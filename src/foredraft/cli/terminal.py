"""The terminal and the standard streams: encodings, colour, Ctrl-C, and keeping text from acting as commands."""

import contextlib
import io
import json
import logging
import os
import signal
import sys
from collections.abc import Iterator
from typing import TextIO

from foredraft.data.printable import printable, protect_terminal
from foredraft.errors import ForedraftError

INTERRUPTED = 130

_GREEN, _RESET = "\x1b[32m", "\x1b[0m"


def configure_output() -> None:
    """Write UTF-8 to files and pipes. A terminal keeps its own encoding, and escapes what that cannot show."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding=None if stream.isatty() else "utf-8", errors="backslashreplace")
    protect_terminal()


def configure_input() -> TextIO:
    """Return standard input, where a file or pipe is UTF-8 unless its byte order mark says otherwise.

    Bad bytes become lone surrogates, for `check_decoded` to refuse one prompt at a time.
    """
    if sys.stdin is None:
        return io.StringIO()
    if isinstance(sys.stdin, io.TextIOWrapper):
        if sys.stdin.isatty():
            sys.stdin.reconfigure(errors="surrogateescape")
        else:
            encoding = json.detect_encoding(_peek(sys.stdin))
            errors = "surrogateescape" if encoding.startswith("utf-8") else "replace"
            sys.stdin.reconfigure(encoding=encoding, errors=errors, newline=None)
    return sys.stdin


def _peek(stream: io.TextIOWrapper) -> bytes:
    return stream.buffer.peek(4) if isinstance(stream.buffer, io.BufferedReader) else b""


def check_decoded(name: str, text: str) -> str:
    """Decode as UTF-8 the bytes that Python could not decode by the locale, or refuse them."""
    try:
        return text.encode(errors="surrogateescape").decode()
    except UnicodeError:
        raise ForedraftError(f"{name} is not valid UTF-8; convert it, for example with iconv") from None


def write(text: str, *, from_draft: bool = False) -> None:
    """Write a model's text to standard output now. Files and pipes get it unchanged."""
    if text and sys.stdout.isatty():
        text = printable(text.replace("\r", ""))
        if from_draft and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb":
            text = f"{_GREEN}{text}{_RESET}"
    print(text, end="", flush=True)


def notify(message: str) -> None:
    """Write one line to standard error."""
    print(printable(" ".join(message.splitlines())), file=sys.stderr, flush=True)


def gigabytes(nbytes: int) -> str:
    return f"{nbytes / 1e9:.2f} GB"


@contextlib.contextmanager
def exit_on_ctrl_c() -> Iterator[None]:
    """Make Ctrl-C end the process at once, during work that has nothing to save or clean up."""
    previous = signal.signal(signal.SIGINT, lambda *_: os._exit(INTERRUPTED))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)


class NoticeHandler(logging.Handler):
    """Shows each log record as one line on standard error."""

    def emit(self, record: logging.LogRecord) -> None:
        notify(f"note: {record.getMessage()}")
