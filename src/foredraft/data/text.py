"""The one place where the bytes of a user's file become text."""

import io
import json
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, TextIO

from foredraft.errors import ForedraftError

MAX_BYTES = 10**9
"""The limit of a file of records, which is read a chunk at a time."""
MAX_TEXT_BYTES = 50 * 10**6
"""The limit of a text that is read whole."""
CHUNK_BYTES = 1 << 18

# These are the encodings in which Windows saves text, by its language.
_LEGACY_ENCODINGS = [*(f"cp{page}" for page in (*range(1250, 1259), 874, 932, 949)), "gbk", "big5"]
_BINARY_FORMATS = {
    b"PK\x03\x04": "a spreadsheet or a zip archive; export it as CSV",
    b"\xd0\xcf\x11\xe0": "an Office document; export it as CSV",
    b"PAR1": "a Parquet file; export it as JSON Lines",
    b"\x1f\x8b": "compressed; unpack it with gunzip",
    b"%PDF": "a PDF; save it as plain text",
    b"{\\rtf": "rich text; save it as plain text",
}


def read_text(path: Path) -> str:
    with open_text(path, MAX_TEXT_BYTES) as file:
        return file.read()


def decode_text(data: bytes, source: str) -> str:
    """Decode as `read_text` does. `source` says in messages where the bytes came from."""
    return _decoded(io.BytesIO(data), source, MAX_TEXT_BYTES).read()


@contextmanager
def open_text(path: Path, limit: int | None = None) -> Iterator[TextIO]:
    """Open a file or a named pipe in a form that can be read again after `seek(0)`. `limit` replaces `MAX_BYTES`."""
    limit = limit or MAX_BYTES
    with ExitStack() as stack:
        try:
            file: IO[bytes] = stack.enter_context(path.open("rb"))
            if not path.is_file():
                pipe, file = file, stack.enter_context(tempfile.TemporaryFile())
                while file.tell() <= limit and file.write(pipe.read(CHUNK_BYTES)):
                    pass
        except OSError as error:
            raise ForedraftError(f"cannot read {path} ({error.strerror}); give the path of a file") from None
        yield _decoded(file, str(path), limit)


def _decoded(file: IO[bytes], source: str, limit: int) -> TextIO:
    """Check that the whole file is UTF-8, UTF-16 or UTF-32. Every line end becomes a newline."""
    if file.seek(0, io.SEEK_END) > limit:
        raise ForedraftError(f"{source} is over the limit of {limit / 1e6:,g} MB; give a part of it")
    file.seek(0)
    start = file.read(8)
    for signature, advice in _BINARY_FORMATS.items():
        if start.startswith(signature):
            raise ForedraftError(f"{source} is {advice}")
    file.seek(0)
    text = io.TextIOWrapper(file, json.detect_encoding(start))
    try:
        while chunk := text.read(CHUNK_BYTES):
            if "\0" in chunk:
                raise ForedraftError(f"{source} has NUL bytes, so it is not a text file; save it as UTF-8")
    except UnicodeDecodeError as error:
        raise _not_unicode(source, error.object) from None
    text.seek(0)
    return text


def _not_unicode(source: str, sample: bytes) -> ForedraftError:
    """Nearly any bytes are valid in a legacy encoding, so a guess at one is only offered, and never used."""
    from charset_normalizer import from_bytes  # Imported here to keep it out of the start-up time.

    matches = from_bytes(sample[: sample.rfind(b"\n") + 1] or sample, cp_isolation=_LEGACY_ENCODINGS)
    names = [name.upper() for match in matches if not matches[0] < match for name in match.could_be_from_charset]
    hint = f" and may be {' or '.join(names[:4])}" if names else ""
    return ForedraftError(f"{source} is not UTF-8{hint}; save it as UTF-8, or convert it with iconv")
