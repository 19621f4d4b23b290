"""Checked access to the fields of a config.json or of a GGUF file's metadata, with errors that name the field."""

import math
import reprlib
from collections.abc import Mapping
from typing import Any

from foredraft.errors import ForedraftError

Json = Mapping[str, Any]

MAX_COUNT = 1 << 24
"""The limit of any size in a config. The largest in a real model is a context of ten million tokens."""


def count(fields: Json, name: str, *, default: int | None = None, low: int = 1, high: float = MAX_COUNT) -> int:
    value = default if fields.get(name) is None else fields[name]
    if type(value) is not int or value < low:
        raise malformed(name, value, f"a whole number of at least {low}")
    if value > high:
        raise malformed(name, value, f"at most {high}")
    return value


def positive(fields: Json, name: str) -> float:
    value = fields.get(name)
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise malformed(name, value, "a positive number")
    return float(value)


def flag(fields: Json, name: str) -> bool:
    if fields.get(name) not in (True, False, None):
        raise malformed(name, fields[name], "true or false")
    return bool(fields.get(name))


def section(fields: Json, name: str) -> Json:
    value = fields.get(name) or {}
    if not isinstance(value, dict):
        raise malformed(name, value, "a JSON object")
    return value


def under(metadata: Json, group: str) -> dict[str, Any]:
    """The keys of a GGUF file that begin with a name, such as the architecture's, without that name and its dot."""
    prefix = f"{group}."
    return {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}


def malformed(name: str, value: object, expected: str) -> ForedraftError:
    found = "missing" if value is None else reprlib.repr(value)
    return ForedraftError(f"{name} in the model's config is {found}; it must be {expected}.")


def unsupported(feature: str, supported: str) -> ForedraftError:
    return ForedraftError(f"There is no support for {feature}; use a model with {supported}.")
