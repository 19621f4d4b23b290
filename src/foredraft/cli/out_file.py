"""The file of `generate --out`: JSON Lines in the order of the prompts, from which a killed run resumes."""

import fcntl
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import BinaryIO

from foredraft.cli.batch import Answer, digest
from foredraft.data.files import write_error
from foredraft.data.prompts import Row
from foredraft.errors import ForedraftError

FORMAT = 1

_OPENING = b'{"format": '


class OutFile:
    """Each line has a `key`, which is a hash of its prompt and of the settings that decide its text."""

    def __init__(self, path: Path, file: BinaryIO, settings: object) -> None:
        self._path, self._file, self._settings = path, file, digest(settings)

    def resume(self, rows: Iterable[Row], samples: int) -> int:
        """Return how many of the prompts are answered. What a kill left of the next one's lines is removed."""
        self._file.seek(0)
        lines, done, kept = enumerate(self._file, 1), 0, 0
        for row in rows:
            own, key = list(islice(lines, wanted := samples * len(row.prompt.turns))), self._key(row)
            for number, line in own:
                self._check(number, line, done, key)
            if len(own) < wanted or not own[-1][1].endswith(b"\n"):
                break
            done, kept = done + 1, kept + sum(len(line) for _, line in own)
        if extra := next(lines, None):
            raise ForedraftError(f"{self._path}, line {extra[0]} answers none of these prompts; choose another --out")
        self._file.truncate(kept)
        return done

    def add(self, answer: Answer) -> None:
        head = {"format": FORMAT, "key": self._key(answer.row)}
        try:
            self._file.write("".join(json.dumps(head | record) + "\n" for record in answer.records()).encode())
            self._file.flush()
        except OSError as error:
            raise write_error(self._path, error) from error

    def _key(self, row: Row) -> str:
        return digest([self._settings, row.prompt])

    def _check(self, number: int, line: bytes, prompt: int, key: str) -> None:
        if not line.endswith(b"\n") and _OPENING.startswith(line[: len(_OPENING)]):
            return
        try:
            record = json.loads(line)
            version, found = record["format"], (record["prompt"], record["key"])
        except (ValueError, TypeError, KeyError, RecursionError):
            problem = "is damaged, or was not written by this command"
        else:
            if (version, found) == (FORMAT, (prompt, key)):
                return
            problem = "has another prompt or other settings" if version == FORMAT else "is from a later release"
        raise ForedraftError(f"{self._path}, line {number} {problem}; choose another --out")


@contextmanager
def open_out(path: Path, settings: object) -> Iterator[OutFile]:
    if path.suffix.lower() in (".csv", ".tsv", ".xlsx"):
        raise ForedraftError(f"--out writes JSON Lines; name it {path.with_suffix('.jsonl')}")
    try:
        file = path.open("a+b")
    except OSError as error:
        raise write_error(path, error) from error
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ForedraftError(f"another run is writing {path}; wait for it, or choose another --out") from None
        yield OutFile(path, file, settings)
