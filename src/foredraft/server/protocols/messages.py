"""Anthropic's Messages API."""

import json
import re
import secrets
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field

from foredraft.server.errors import ApiError
from foredraft.server.protocols.bodies import ChatBody
from foredraft.server.protocols.fields import Items, Json, Open, joined_text, not_served, unsupported
from foredraft.server.protocols.writer import Block, BlockWriter, Reply, event

_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_DELTAS = {"reasoning": ("thinking_delta", "thinking"), "content": ("text_delta", "text")}
_DELTAS["call"] = "input_json_delta", "partial_json"
# Claude Code puts its session's id into the user's, in one of two forms. Its sessions share a long system prompt.
_SESSION = re.compile(r'(user_[0-9a-f]{64}_account_[0-9a-f-]*)_session_.*|(\{"device_id":.*?)"session_id": ?"[^"]*"')


class _Metadata(Open):
    user_id: str | int = ""


class _Turn(Open):
    role: Literal["user", "assistant", "system"]
    content: str | Items[Json]


class _ToolChoice(Open):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False


class _OutputConfig(Open):
    format: Json | None = None


class MessagesBody(Open):
    """Its other fields are those of a chat completion, under either API's names."""

    model: str = ""
    messages: Annotated[Items[_Turn], Field(min_length=1, examples=[[{"role": "user", "content": "Hello"}]])]
    system: str | Items[Json] = ""
    tools: Items[Json] = []
    tool_choice: _ToolChoice = _ToolChoice(type="auto")
    output_config: _OutputConfig = _OutputConfig()
    output_format: Json | None = None
    metadata: _Metadata = _Metadata()
    stream: bool = False

    def as_chat(self, *, thinks: bool) -> ChatBody:
        """In this API a model reasons only when asked to. With `thinks`, the server's own setting decides instead."""
        extra, choice = self.model_extra or {}, self.tool_choice
        if extra.get("thread"):
            error = unsupported("thread", "this server stores nothing, so send the whole conversation as messages")
            error.fields["error"]["details"] = {"error_code": "thread_unsupported_request"}  # The SDK then does so.
            raise error
        for name in filter(extra.get, ("compaction", "container", "mcp_servers", "logprobs", "prompt_logprobs")):
            raise unsupported(name)
        messages: list[Json] = []
        for turn in [*([_Turn(role="system", content=self.system)] if self.system else []), *self.messages]:
            for block in [{"type": "text", "text": turn.content}] if isinstance(turn.content, str) else turn.content:
                _add_block(messages, turn.role, block)
        prefills = bool(messages) and messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
        fields = {
            "model": self.model,
            "stream": self.stream,
            "n": 1,
            "messages": messages,
            "continue_final_message": prefills or None,
            "tools": list(map(_function, self.tools)),
            "tool_choice": _TOOL_CHOICES.get(choice.type) or {"type": "function", "function": {"name": choice.name}},
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
            "response_format": self.output_config.format or self.output_format,
        }
        if user := str(self.metadata.user_id):
            fields["user"] = found.expand(r"\1\2") + user[found.end() :] if (found := _SESSION.match(user)) else user
        return ChatBody.model_validate(({} if thinks else {"thinking": False}) | extra | fields)


def _function(tool: Json) -> Json:
    if tool.get("type") not in (None, "custom"):
        raise not_served("A tool", tool, "tools")
    names = {"name": "name", "description": "description", "input_schema": "parameters", "strict": "strict"}
    return {"type": "function", "function": {ours: tool[theirs] for theirs, ours in names.items() if theirs in tool}}


def _add_block(messages: list[Json], role: str, block: Json) -> None:
    """Add a content block to a conversation. Consecutive blocks of one role make up one message."""

    def message() -> Json:
        if not messages or messages[-1]["role"] != role:
            messages.append({"role": role, "content": []})
        return messages[-1]

    match role, block:
        case _, {"type": "text", "text": str(text)}:
            message()["content"].append({"type": "text", "text": text})
        case "assistant", {"type": "thinking", "thinking": str(text)}:
            message()["reasoning"] = text
        case "assistant", {"type": "redacted_thinking"}:
            pass
        case "assistant", {"type": "tool_use", "id": call_id, "name": name, "input": arguments}:
            call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
            message().setdefault("tool_calls", []).append(call)
        case "user", {"type": "tool_result", "tool_use_id": call_id}:
            text = joined_text(block.get("content") or "", ("text",), "messages")
            messages.append({"role": "tool", "tool_call_id": call_id, "content": text})
        case _:
            raise not_served(f"A block of the {role}", block, "messages")


class MessagesWriter(BlockWriter):
    keep_alive = b"event: ping\n" + event({"type": "ping"})

    def __init__(self, reply: Reply) -> None:
        super().__init__(reply)
        self._envelope = {
            "id": f"msg_{secrets.token_hex(16)}",
            "type": "message",
            "role": "assistant",
            "model": reply.model,
        }

    def opening(self) -> bytes:
        return self._encode([{"type": "message_start", "message": self._document()}])

    def closing(self) -> bytes:
        ending = {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        return self._encode([ending, {"type": "message_stop"}])

    def failure(self, error: ApiError) -> bytes:
        return self._encode([error.body])

    def _document(self) -> Json:
        return self._envelope | {"content": list(map(_content, self._blocks)), "usage": self._usage()} | self._ending()

    def _ending(self) -> Json:
        if not (result := self._reply.results.get(0)):
            return {"stop_reason": None, "stop_sequence": None}
        if result.finish_reason == "length":
            return {"stop_reason": "max_tokens", "stop_sequence": None}
        if any(block.kind == "call" for block in self._blocks):
            return {"stop_reason": "tool_use", "stop_sequence": None}
        return {
            "stop_reason": "stop_sequence" if result.stop_reason else "end_turn",
            "stop_sequence": result.stop_reason,
        }

    def _usage(self) -> Json:
        """Here `input_tokens` leaves out those that the cache supplied."""
        reply = self._reply
        return {
            "input_tokens": reply.prompt_tokens - reply.cached_tokens,
            "cache_read_input_tokens": reply.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": reply.output_tokens,
        }

    def _started(self, index: int, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": index, "content_block": _content(block)}

    def _grown(self, index: int, block: Block, text: str) -> Iterator[Json]:
        kind, key = _DELTAS[block.kind]
        yield {"type": "content_block_delta", "index": index, "delta": {"type": kind, key: text}}

    def _ended(self, index: int, block: Block) -> Iterator[Json]:
        if block.kind == "reasoning":
            yield {
                "type": "content_block_delta",
                "index": index,
                "delta": {"type": "signature_delta", "signature": block.id},
            }
        yield {"type": "content_block_stop", "index": index}


def _content(block: Block) -> Json:
    if block.kind == "content":
        return {"type": "text", "text": block.text}
    if block.kind == "reasoning":  # Nothing checks a signature, but clients send back only reasoning that has one.
        return {"type": "thinking", "thinking": block.text, "signature": block.id if block.pieces else ""}
    return {"type": "tool_use", "id": f"toolu_{block.id}", "name": block.name, "input": _input(block.text)}


def _input(arguments: str) -> Any:
    """A call that has not begun or was cut off has an empty input, as has one with a number too large for a float."""
    try:
        return json.loads(json.dumps(json.loads(arguments), allow_nan=False))
    except (ValueError, RecursionError):
        return {}
