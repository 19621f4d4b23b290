"""Checks a conversation and puts it in the form that chat templates expect."""

import dataclasses
import json
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

from foredraft.errors import ForedraftError
from foredraft.params import check_text

Message = dict[str, Any]

ROLES = ("system", "developer", "user", "assistant", "tool")

MARK = str(10**13 + secrets.randbelow(10**13))
"""`ControlTokens` puts this into text that must stay text. No filter of a template changes digits."""

# With one of these template variables, the messages alone do not say what the model is asked.
_VARIABLES_WITH_CONTENT = ("tools", "documents")


class RenderedPrompt(list[int]):
    """The tokens of a conversation."""

    preamble = 0
    """How many of them hold only the system messages and the tools, if that is known."""


class ChatPrompt(RenderedPrompt):
    """A drafter with another tokenizer renders `messages` in its own way."""

    def __init__(self, tokens: Sequence[int], messages: list[Message]) -> None:
        super().__init__(tokens)
        self.messages = messages


class ContinuedPrompt(RenderedPrompt):
    """The tokens of a conversation that ends inside its last message."""

    def __init__(self, tokens: Sequence[int], written: str | None) -> None:
        super().__init__(tokens)
        self.written = written
        """That message's content so far, or None if another of its fields is continued."""


def chat_prompt(tokens: list[int], messages: object, variables: Mapping[str, Any]) -> RenderedPrompt:
    """Attach the conversation to its tokens, unless it is only part of what they say."""
    if continued := variables.get("continue_final_message"):
        written = check_messages(messages)[-1]["content"]
        return ContinuedPrompt(tokens, written if continued in (True, "content") else None)
    if any(variables.get(name) for name in _VARIABLES_WITH_CONTENT):
        return RenderedPrompt(tokens)
    return ChatPrompt(tokens, check_messages(messages))


def check_messages(messages: object) -> list[Message]:
    """Copy a conversation, with each message's content as one string. Other keys pass through to the template."""
    if isinstance(messages, str) or not isinstance(messages, Sequence):
        raise ForedraftError("a conversation must be a list of messages such as {'role': 'user', 'content': 'Hello'}")
    checked = [_check_message(f"message {number}", message) for number, message in enumerate(messages, 1)]
    if not any(message["content"] or message.get("tool_calls") for message in checked):
        raise ForedraftError("the conversation is empty; give it a message with some text")
    return checked


def plain_data(value: Any) -> Any:
    """Copy a value using only built-in types, so that a template cannot call the methods of the caller's objects."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if type(value).__module__ == "numpy":
        return plain_data(value.tolist())
    if isinstance(value, str | int | float):  # A member of an enumeration, for example.
        return json.loads(json.dumps(value))
    if isinstance(value, Mapping):
        return {plain_data(key): plain_data(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain_data(item) for item in value]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return plain_data(dataclasses.asdict(value))
    if hasattr(value, "model_dump"):  # OpenAI's client returns tool calls as pydantic models.
        return plain_data(value.model_dump())
    return f"<{type(value).__name__}>"


def _check_message(name: str, message: object) -> Message:
    if not isinstance(message, Mapping):
        raise ForedraftError(f"give {name} as a dict with a role and content, not as {type(message).__name__}")
    role, content = message.get("role"), message.get("content")
    if role not in ROLES:
        raise ForedraftError(f"the role of {name} must be one of {', '.join(ROLES)}, not {role!r:.40}")
    if content is None and role in ("assistant", "tool"):
        content = ""
    elif isinstance(content, list | tuple):
        content = "\n".join(_part_text(name, part) for part in content)
    return {**message, "content": check_text(f"the content of {name}", content)}


def _part_text(name: str, part: object) -> str:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
    raise ForedraftError(f"only text is supported; write each part of {name} as {{'type': 'text', 'text': ...}}")
