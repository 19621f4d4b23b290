"""Dataclasses as JSON, for the results folder and for the pipe to a worker."""

import json
from dataclasses import asdict, is_dataclass
from types import UnionType
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

T = TypeVar("T")


def to_json(value: object, indent: int | None = None) -> str:
    return json.dumps(value, default=asdict, indent=indent, allow_nan=False)


def from_json(kind: type[T], value: Any) -> T:
    """Rebuilds a `kind` from parsed JSON. Raises `TypeError` or `ValueError` if the fields are not its own."""
    origin, arguments = get_origin(kind), get_args(kind)
    built: Any = value
    if origin is UnionType and value is not None:
        built = from_json(arguments[0], value)
    elif origin in (list, tuple):
        built = origin(from_json(arguments[0], item) for item in value)
    elif origin is dict:
        built = {key: from_json(arguments[1], item) for key, item in dict(value).items()}
    elif hasattr(kind, "_fields"):  # a NamedTuple, which JSON holds as a list
        built = kind(*(from_json(hint, item) for hint, item in zip(get_type_hints(kind).values(), value, strict=True)))
    elif is_dataclass(kind):
        hints = get_type_hints(kind)
        built = kind(**{name: from_json(hints.get(name, object), item) for name, item in dict(value).items()})
    return built  # type: ignore[no-any-return]
