"""The base of every request body. It bounds each list and object before pydantic looks at the items."""

from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, model_validator

from foredraft.params import MAX_STOP_STRINGS
from foredraft.server.errors import ApiError

Json = dict[str, Any]

_Item = TypeVar("_Item")
Items = Annotated[list[_Item], Field(fail_fast=True)]
"""A list whose validation ends at its first bad item."""

MAX_FIELDS = 256
MAX_ITEMS = 8192
MAX_NAME_LENGTH = 256
"""The most characters in the name of a tool, with its namespace."""
# These fields have limits of their own. Token ids and biases are quick to check, and the body's size bounds them.
_LIMITS = {
    "tools": 1024,
    "tool_calls": 128,
    "stop": MAX_STOP_STRINGS,
    "prompt": None,
    "tokens": None,
    "logit_bias": 2**16,
}
# The types of hosted tools start with these words, and many go on with a date.
_HOSTED = (
    *("web_search", "web_fetch", "file_search", "tool_search", "code_interpreter", "code_execution", "mcp"),
    *("image_generation", "programmatic_tool_calling", "advisor", "clock", "video_read", "wait"),
)


class Open(BaseModel):
    """A model that accepts unknown fields, and treats a null as a missing field."""

    model_config = ConfigDict(extra="allow")

    @model_validator(mode="before")
    @classmethod
    def _prepare(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        if len(value) > MAX_FIELDS:
            raise ApiError(400, f"An object of the request has more than {MAX_FIELDS} fields; send fewer.")
        fields = cls._renamed({key: each for key, each in value.items() if each is not None})
        for key, each in fields.items():
            if isinstance(each, list | dict) and (most := _LIMITS.get(key, MAX_ITEMS)) and len(each) > most:
                message = f"{key:.100} may have {most} items, and has {len(each)}; send fewer."
                raise ApiError(400, message, param=key[:100])
        return fields

    @classmethod
    def _renamed(cls, fields: Json) -> Json:
        """Return the fields under this model's own names."""
        return fields


class Closed(Open):
    model_config = ConfigDict(extra="forbid")


def unsupported(name: str, remedy: str = "leave it out") -> ApiError:
    message = f"{name} would change the output, and is not supported; {remedy}."
    return ApiError(400, message, param=name, code="unsupported_parameter")


def not_served(what: str, item: object, param: str) -> ApiError:
    """Return the error for a part of a request whose `type` is unknown, or which lacks one of that type's fields."""
    kind = item.get("type") if isinstance(item, dict) else type(item).__name__
    message = f"{what} of the type {kind!r:.100} is malformed or not supported; send only text and function tools."
    return ApiError(400, message, param=param, code="unsupported_value")


def is_hosted(tool: object) -> bool:
    """Whether this is a tool that the provider's own servers would run, such as web search. It is passed over."""
    return isinstance(tool, dict) and str(tool.get("type")).startswith(_HOSTED)
