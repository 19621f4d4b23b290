"""The terminal and the standard streams: encodings, colour, Ctrl-C, and keeping text from acting as commands."""

import codecs
import contextlib
import io
import locale
import logging
import os
import re
import signal
import sys
from collections.abc import Iterator
from typing import TextIO

from foredraft.errors import ForedraftError

INTERRUPTED = 130

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_GREEN, _RESET = "\x1b[32m", "\x1b[0m"


def printable(text: str) -> str:
    """Spell out control characters, other than newline and tab, so that a terminal shows them and does not obey."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def configure_output() -> None:
    """Write UTF-8 to files and pipes. A terminal keeps its own encoding, and escapes what that cannot show."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding=None if stream.isatty() else "utf-8", errors="backslashreplace")


def configure_input() -> TextIO:
    """Return standard input, where a file or pipe is UTF-8 unless its byte order mark says UTF-16.

    Bad bytes become lone surrogates, for `check_decoded` to refuse one prompt at a time.
    """
    if sys.stdin is None:
        return io.StringIO()
    if isinstance(sys.stdin, io.TextIOWrapper):
        if sys.stdin.isatty():
            sys.stdin.reconfigure(errors="surrogateescape")
        elif _peek(sys.stdin).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            sys.stdin.reconfigure(encoding="utf-16", errors="replace", newline=None)
        else:
            sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape", newline=None)
    return sys.stdin


def _peek(stream: io.TextIOWrapper) -> bytes:
    return stream.buffer.peek(2) if isinstance(stream.buffer, io.BufferedReader) else b""


def check_decoded(name: str, text: str) -> str:
    """Decode the bytes that Python could not, as UTF-8 or else by the locale, or refuse them."""
    try:
        text.encode()
    except UnicodeEncodeError:
        for encoding in ("utf-8", locale.getencoding()):
            with contextlib.suppress(UnicodeError):
                return text.encode(errors="surrogateescape").decode(encoding)
        raise ForedraftError(f"{name} is not valid UTF-8; convert it, for example with iconv") from None
    return text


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
