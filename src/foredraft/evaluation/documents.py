"""Reads a task's data set from a local file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from foredraft.data.prompts import list_in_cell
from foredraft.data.records import field_name, read_records
from foredraft.data.text import open_text
from foredraft.errors import ForedraftError
from foredraft.params import check_text


def read_documents(path: Path, fields: Mapping[str, type]) -> list[dict[str, Any]]:
    """Return each record's `fields`, converted to the given types. Other fields are dropped."""
    documents = []
    with open_text(path) as file:
        records = list(read_records(file, path, fields))
    for place, record in records:
        named = {field_name(key): value for key, value in record.items()} if isinstance(record, dict) else {}
        try:
            documents.append({name: _value(name, named.get(name), kind, fields) for name, kind in fields.items()})
        except ForedraftError as error:
            raise ForedraftError(f"{path}, {place}: {error}") from None
    if not documents:
        raise ForedraftError(f"{path} holds no questions; give the task's data set as JSON Lines")
    return documents


def _whole(value: object) -> object:
    """Turn 3.0 into 3. pandas writes the integers of a column with gaps so, and a grader may index with them."""
    if isinstance(value, list):
        return list(map(_whole, value))
    if isinstance(value, dict):
        return {key: _whole(each) for key, each in value.items()}
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _value(name: str, value: object, kind: type, fields: Mapping[str, type]) -> object:
    if kind is list and isinstance(value, str) and value.lstrip().startswith("["):
        value = list_in_cell(value)
    value = _whole(value)
    if kind is str and isinstance(value, int | float):
        value = str(value)
    if not isinstance(value, kind) or not value:
        wanted = "text" if kind is str else "a list"
        raise ForedraftError(
            f"{name} is missing or is not {wanted}; each record of this task needs {', '.join(fields)}"
        )
    return check_text(name, value) if kind is str else value
