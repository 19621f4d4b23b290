"""Dataclasses as JSON, and an append-only file of them that survives a kill."""

import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import Generic, TypeVar

from pydantic import TypeAdapter

from foredraft.data.files import write_error
from foredraft.errors import ForedraftError

T = TypeVar("T")


def to_json(value: object, indent: int | None = None) -> str:
    """Serialise dataclasses as ASCII JSON. Stored keys are hashes of this text, so its spacing must not change."""
    return json.dumps(value, default=asdict, indent=indent, allow_nan=False)


class Journal(Generic[T]):
    """A JSON Lines file of dataclasses. Opening it reads `records`, and removes a last line that a kill cut short.

    If a `version` is given, the field `format` of every record must equal it.
    """

    def __init__(self, path: Path, kind: type[T], version: int | None = None) -> None:
        self._path = path
        self.records: list[T] = []
        data, adapter = path.read_bytes() if path.exists() else b"", TypeAdapter(kind)
        *lines, unfinished = data.split(b"\n")
        for number, line in enumerate(lines, 1):
            try:
                fields = json.loads(line)
                if version and fields["format"] != version:
                    raise ForedraftError(f"{path} is in format {fields['format']!r}; upgrade foredraft to read it")
                self.records.append(adapter.validate_python(fields))
            except (ValueError, TypeError, KeyError):
                raise ForedraftError(f"{path}, line {number} is damaged; delete it to measure it again") from None
        if unfinished:
            os.truncate(path, len(data) - len(unfinished))

    def add(self, record: T) -> None:
        """Append a record, and return only when it is on the disk."""
        try:
            with self._path.open("ab") as file:
                file.write(to_json(record).encode() + b"\n")
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            raise write_error(self._path, error) from error
        self.records.append(record)
