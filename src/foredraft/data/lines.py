"""The append-only file of JSON Lines from which a killed run resumes."""

import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from foredraft.data.files import write_error
from foredraft.errors import ForedraftError

_MAX_LINE_BYTES = 1 << 28


class Line(NamedTuple):
    number: int
    fields: dict[str, Any]
    end: int
    """The offset in the file at which the next line starts."""


class LineFile:
    """Reading never changes the file. Every line that its owner writes starts with `opening`."""

    def __init__(self, path: Path, opening: str, version: int | None) -> None:
        if os.path.exists(path) and not path.is_file():
            raise ForedraftError(f"{path} is not a regular file, so no run could resume from it; choose another name")
        self.path, self._opening, self._version = path, opening.encode(), version
        self._kept = 0

    def read(self) -> Iterator[Line]:
        """Yield the lines, without a last one that a kill cut short. With a `version`, each must have that `format`."""
        if not self.path.exists():
            return
        with self.path.open("rb") as file:
            for number, text in enumerate(iter(lambda: file.readline(_MAX_LINE_BYTES), b""), 1):
                try:
                    fields = json.loads(text)
                except (ValueError, RecursionError):
                    is_last = not (text.endswith(b"\n") or file.peek(1))
                    if is_last and self._opening.startswith(text[: len(self._opening)]):
                        return
                    raise self.foreign(number) from None
                if not isinstance(fields, dict) or (self._version and type(fields.get("format")) is not int):
                    raise self.foreign(number)
                if self._version and fields["format"] != self._version:
                    raise ForedraftError(f"{self.path} is in format {fields['format']}; upgrade foredraft to read it")
                yield Line(number, fields, file.tell())

    def keep(self, line: Line) -> None:
        """Keep the file up to the end of this line. `append` replaces whatever follows the last line that is kept."""
        self._kept = line.end

    def append(self, lines: Iterable[str]) -> None:
        """Add the lines, and return only when they are on the disk."""
        try:
            with self.path.open("a+b") as file:
                file.truncate(self._kept)
                if self._kept and os.pread(file.fileno(), 1, self._kept - 1) != b"\n":
                    file.write(b"\n")
                file.write("".join(f"{line}\n" for line in lines).encode())
                file.flush()
                os.fsync(file.fileno())
                self._kept = os.fstat(file.fileno()).st_size
        except OSError as error:
            raise write_error(self.path, error) from error

    def foreign(self, number: int) -> ForedraftError:
        return ForedraftError(
            f"{self.path}, line {number} is damaged, or was not written by this command; delete that line, or write "
            "somewhere else"
        )
