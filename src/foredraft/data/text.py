"""The one place where the bytes of a user's file become text."""

import io
import logging
import math
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, TextIO

from foredraft.errors import ForedraftError

MAX_BYTES = 10**9
CHUNK_BYTES = 1 << 18

# In order of preference. Nearly any bytes are valid Windows-1252, and a short file has too few to rank it by.
_ENCODINGS = ["utf_32", "utf_16", "utf_8", "cp1252"]
_BINARY_FORMATS = {
    b"PK\x03\x04": "a spreadsheet or a zip archive; export it as CSV",
    b"\xd0\xcf\x11\xe0": "an Office document; export it as CSV",
    b"PAR1": "a Parquet file; export it as JSON Lines",
    b"\x1f\x8b": "compressed; unpack it with gunzip",
    b"%PDF": "a PDF; save it as plain text",
    b"{\\rtf": "rich text; save it as plain text",
}


def read_text(path: Path) -> str:
    with open_text(path) as file:
        return file.read()


def decode_text(data: bytes, source: str) -> str:
    """Decode as `open_text` does. `source` says in messages where the bytes came from."""
    with _decoded(io.BytesIO(data), source) as file:
        return file.read()


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Open a file or a named pipe of at most `MAX_BYTES`, in a form that can be read again after `seek(0)`.

    It may be UTF-8, Windows-1252, or UTF-16 or UTF-32 with a byte order mark. Every line end becomes a newline.
    """
    with ExitStack() as stack:
        try:
            file: IO[bytes] = stack.enter_context(path.open("rb"))
            if not path.is_file():
                pipe, file = file, stack.enter_context(tempfile.TemporaryFile())
                while file.tell() <= MAX_BYTES and file.write(pipe.read(CHUNK_BYTES)):
                    pass
        except OSError as error:
            raise ForedraftError(f"cannot read {path} ({error.strerror}); give the path of a file") from None
        if file.seek(0, io.SEEK_END) > MAX_BYTES:
            raise ForedraftError(f"{path} is over the limit of {MAX_BYTES / 1e9:g} GB; save a sample of it")
        yield stack.enter_context(_decoded(file, str(path)))


@contextmanager
def _decoded(file: IO[bytes], source: str) -> Iterator[TextIO]:
    """The encoding is that of the first chunk that is not UTF-8."""
    file.seek(0)
    chunk = file.read(CHUNK_BYTES)
    for signature, advice in _BINARY_FORMATS.items():
        if chunk.startswith(signature):
            raise ForedraftError(f"{source} is {advice}")
    encoding = "utf_8"
    while chunk and encoding == "utf_8":
        encoding = _encoding_of(chunk if b"\0" in chunk else chunk + file.readline(), source)
        chunk = file.read(CHUNK_BYTES)
    if encoding == "cp1252":
        logging.getLogger("foredraft").warning("%s is not UTF-8: reading it as Windows-1252", source)
    file.seek(0)
    try:
        yield io.TextIOWrapper(file, "utf_8_sig" if encoding == "utf_8" else encoding)
    except UnicodeError:
        raise _not_text(source) from None


def _encoding_of(data: bytes, source: str) -> str:
    from charset_normalizer import from_bytes  # Imported here to keep it out of the start-up time.

    matches = from_bytes(data, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False)
    match = min(matches, key=lambda match: _ENCODINGS.index(match.encoding), default=None)
    if match is None:
        raise _not_text(source)
    if "\0" in str(match):
        raise ForedraftError(f"{source} has NUL bytes, so it is not a text file or is bare UTF-16; save it as UTF-8")
    return match.encoding


def _not_text(source: str) -> ForedraftError:
    return ForedraftError(f"{source} is neither Unicode nor Windows-1252 text; save it as UTF-8")
