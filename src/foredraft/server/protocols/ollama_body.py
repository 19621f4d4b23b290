"""Reads the requests of Ollama's /api/chat and /api/generate."""

from collections.abc import Iterator
from typing import Any

from foredraft.server.errors import ApiError
from foredraft.server.protocols.bodies import ChatBody, CompletionBody
from foredraft.server.protocols.fields import Items, Json, Open, unsupported
from foredraft.server.settings import parse_keep_alive

_FILL_CONTEXT = -2  # As `num_predict`, this means no limit too.


class _Function(Open):
    name: str
    arguments: Json | str = {}


class _Call(Open):
    id: str = ""
    function: _Function


class _Message(Open):
    role: str
    content: str = ""
    thinking: str = ""
    images: Items[Any] = []
    tool_calls: Items[_Call] = []
    tool_name: str = ""
    tool_call_id: str = ""


class _Body(Open):
    """Its other fields, and its `options`, are those of a completion, under any server's names."""

    model: str = ""
    stream: bool = True
    format: Json | str = ""
    options: Json = {}
    keep_alive: float | str | None = None
    think: bool | str | None = None
    truncate: bool = True

    def _fields(self) -> Json:
        extra = self.model_extra or {}
        parse_keep_alive(self.keep_alive)
        for name in filter(extra.get, ("logprobs", "top_logprobs", "prompt_logprobs", "template")):
            raise unsupported(name)
        if extra.get("context"):
            raise unsupported("context", "send the whole conversation to /api/chat")
        if isinstance(self.format, str) and self.format not in ("", "json"):
            raise ApiError(400, 'format must be "json", or a JSON schema.', param="format")
        schema = self.format if isinstance(self.format, dict) else None
        unlimited = {"num_predict": -1} if self.options.get("num_predict") in (0, _FILL_CONTEXT) else {}
        return {
            **extra,
            **self.options,
            **unlimited,
            **{"model": self.model, "stream": self.stream, "n": 1, "think": self.think, "logprobs": None, "echo": None},
            "response_format": {"type": "json_object", "schema": schema} if self.format else None,
            "truncation": "auto" if self.truncate else "disabled",
        }


class OllamaChatBody(_Body):
    messages: Items[_Message] = []
    tools: Items[Json] = []

    def as_request(self) -> ChatBody | None:
        """Returns None for a request that only asks for the model to be loaded."""
        fields, tools = self._fields(), [{"type": "function"} | tool for tool in self.tools]
        messages = list(_messages(self.messages))
        return ChatBody.model_validate(fields | {"messages": messages, "tools": tools}) if messages else None


class OllamaGenerateBody(_Body):
    prompt: str = ""
    suffix: str = ""
    system: str = ""
    raw: bool = False
    images: Items[Any] = []

    def as_request(self, *, has_template: bool) -> ChatBody | CompletionBody | None:
        fields = self._fields()
        if not self.prompt:
            return None
        if has_template and not (self.raw or self.suffix):
            messages = [_Message(role="system", content=self.system)] if self.system else []
            messages += [_Message(role="user", content=self.prompt, images=self.images)]
            return ChatBody.model_validate(fields | {"messages": list(_messages(messages))})
        for name in filter(self.__getattribute__, ("system", "images")):
            raise unsupported(name, "a raw prompt has no place for it")
        return CompletionBody.model_validate(
            {"num_predict": -1} | fields | {"prompt": self.prompt, "suffix": self.suffix}
        )


def _messages(messages: list[_Message]) -> Iterator[Json]:
    """Ollama's calls need no ids. A result then answers the first open call of its tool, or else the first of any."""
    open_calls: dict[str, str] = {}
    for place, each in enumerate(messages):
        parts = [{"type": "text", "text": each.content}, *({"type": "image"} for _ in each.images)]
        message: Json = {"role": each.role.lower(), "content": parts, "reasoning": each.thinking or None}
        if each.tool_calls:
            calls = {call.id or f"call_{place}_{number}": call.function for number, call in enumerate(each.tool_calls)}
            open_calls = {key: function.name for key, function in calls.items()}
            message["tool_calls"] = [
                {"id": key, "type": "function", "function": {"name": function.name, "arguments": function.arguments}}
                for key, function in calls.items()
            ]
        elif message["role"] == "tool":
            first = min(open_calls, key=lambda key: open_calls[key] != each.tool_name, default=None)
            message |= {"tool_call_id": each.tool_call_id or first, "name": each.tool_name or None}
            open_calls.pop(message["tool_call_id"], None)
        yield message
