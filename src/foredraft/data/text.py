"""The one place where the bytes of a user's file become text."""

import logging
import math
from pathlib import Path

from foredraft.errors import ForedraftError

MAX_BYTES = 10**9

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
    """Read a file or a named pipe of at most `MAX_BYTES`, and decode it with `decode_text`."""
    try:
        with path.open("rb") as file:
            too_large = path.stat().st_size > MAX_BYTES
            data = b"" if too_large else file.read(MAX_BYTES + 1)  # A pipe has no size until it is read.
    except OSError as error:
        raise ForedraftError(f"cannot read {path} ({error.strerror}); give the path of a file") from None
    if too_large or len(data) > MAX_BYTES:
        raise ForedraftError(f"{path} is over the limit of {MAX_BYTES / 1e9:g} GB; save a sample of it")
    return decode_text(data, str(path))


def decode_text(data: bytes, source: str) -> str:
    """Decode UTF-8, Windows-1252, or UTF-16 or UTF-32 with a byte order mark. Every line end becomes a newline.

    `source` says in messages where the bytes came from.
    """
    from charset_normalizer import from_bytes  # Imported here to keep it out of the start-up time.

    for signature, advice in _BINARY_FORMATS.items():
        if data.startswith(signature):
            raise ForedraftError(f"{source} is {advice}")
    matches = from_bytes(data, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False)
    match = min(matches, key=lambda match: _ENCODINGS.index(match.encoding), default=None)
    if match is None:
        raise ForedraftError(f"{source} is neither Unicode nor Windows-1252 text; save it as UTF-8")
    if "\0" in str(match):
        raise ForedraftError(f"{source} has NUL bytes, so it is not a text file or is bare UTF-16; save it as UTF-8")
    if match.encoding == "cp1252":
        logging.getLogger("foredraft").warning("%s is not UTF-8: reading it as Windows-1252", source)
    return str(match).replace("\r\n", "\n").replace("\r", "\n")
