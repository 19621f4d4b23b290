"""Dataclasses as JSON, and a resumable file of them."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Generic, TypeVar

from pydantic import TypeAdapter

from foredraft.data.lines import LineFile

T = TypeVar("T")


def to_json(value: object, indent: int | None = None) -> str:
    """Serialise dataclasses as ASCII JSON. Stored keys are hashes of this text, so its spacing must not change."""
    return json.dumps(value, default=asdict, indent=indent, allow_nan=False)


class Journal(Generic[T]):
    """A `LineFile` of dataclasses, all of which are read into `records`. It must have one writer at a time."""

    def __init__(self, path: Path, kind: type[T], version: int | None = None) -> None:
        adapter, first_field = TypeAdapter(kind), next(iter(kind.__annotations__))
        self._file = LineFile(path, f'{{"{first_field}": ', version)
        self.records: list[T] = []
        for line in self._file.read():
            try:
                self.records.append(adapter.validate_python(line.fields))
            except (ValueError, TypeError):
                raise self._file.foreign(line.number) from None
            self._file.keep(line)

    def add(self, record: T) -> None:
        self._file.append([to_json(record)])
        self.records.append(record)
