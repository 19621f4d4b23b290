"""OpenAI's Responses API. Nothing is stored, so each request brings the whole conversation."""

import secrets
import time
from collections.abc import Iterable, Iterator
from itertools import count
from typing import Annotated, Any, Literal

from pydantic import Field

from foredraft.params import check_schema
from foredraft.server.errors import ApiError
from foredraft.server.protocols.bodies import ChatBody
from foredraft.server.protocols.fields import Items, Json, Open, joined_text, not_served, unsupported
from foredraft.server.protocols.writer import Block, BlockWriter, Reply

_TEXT = ("input_text", "output_text", "text", "reasoning_text", "summary_text")
_STORED = ("previous_response_id", "conversation", "prompt", "background")
_ID_PREFIXES = {"reasoning": "rs", "content": "msg", "call": "fc"}
_EVENTS = {"reasoning": "reasoning_text", "content": "output_text", "call": "function_call_arguments"}


class _Text(Open):
    format: Json | None = None


class ResponsesBody(Open):
    """Its other fields are those of a chat completion, under either API's names."""

    model: str = ""
    input: Annotated[str | Items[Json], Field(examples=["Hello"])]
    instructions: str | None = None
    tools: Items[Json] = []
    tool_choice: Literal["none", "auto", "required"] | Json = "auto"
    text: _Text = _Text()
    stream: bool = False

    def as_chat(self) -> ChatBody:
        extra = self.model_extra or {}
        for name in filter(extra.get, _STORED):
            raise unsupported(name, "this server stores nothing, so send the whole conversation as input")
        for name in filter(extra.get, ("top_logprobs", "logprobs", "prompt_logprobs")):
            raise unsupported(name, "use /v1/chat/completions")
        check_schema({"echoed": [self.tools, self.tool_choice, self.text.format]})  # The reply repeats these.
        messages: list[Json] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for item in [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input:
            _add_item(messages, item)
        fields = {"model": self.model, "stream": self.stream, "n": 1, "messages": messages}
        fields |= {"tools": list(map(_function, self.tools)), "tool_choice": _tool_choice(self.tool_choice)}
        return ChatBody.model_validate(extra | fields | {"response_format": self.text.format})


def _function(tool: object) -> Json:
    if not (isinstance(tool, dict) and tool.get("type") == "function"):
        raise not_served("A tool", tool, "tools")
    keys = ("name", "description", "parameters", "strict")
    return {"type": "function", "function": {key: tool[key] for key in keys if key in tool}}


def _tool_choice(choice: str | Json) -> str | Json:
    match choice:
        case {"type": "allowed_tools", "mode": mode, "tools": list(tools)}:
            allowed = {"mode": mode, "tools": list(map(_function, tools))}
            return {"type": "allowed_tools", "allowed_tools": allowed}
    return choice if isinstance(choice, str) else _function(choice)


def _add_item(messages: list[Json], item: Json) -> None:
    """Add an input item to a conversation. The assistant's consecutive items make up one message."""

    def assistant() -> Json:
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    match item:
        case {"type": "function_call", "call_id": call_id, "name": name, "arguments": arguments}:
            call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
            assistant().setdefault("tool_calls", []).append(call)
        case {"type": "function_call_output", "call_id": call_id, "output": output}:
            messages.append({"role": "tool", "tool_call_id": call_id, "content": joined_text(output, _TEXT, "input")})
        case {"type": "reasoning"}:
            assistant()["reasoning"] = joined_text(item.get("content") or item.get("summary") or "", _TEXT, "input")
        case {"role": "assistant", "content": content}:
            assistant()["content"] += joined_text(content, _TEXT, "input")
        case {"role": role, "content": content}:
            messages.append({"role": role, "content": joined_text(content, _TEXT, "input")})
        case _:
            raise not_served("An input item", item, "input")


class ResponsesWriter(BlockWriter):
    def __init__(self, body: ResponsesBody, reply: Reply) -> None:
        super().__init__(reply)
        assert reply.layout
        self._numbers = count()
        params = reply.samples[0].request.params
        self._envelope = {
            "id": f"resp_{secrets.token_hex(16)}",
            "object": "response",
            "created_at": int(time.time()),
            "model": reply.model,
            "instructions": body.instructions,
            "tools": body.tools,
            "tool_choice": body.tool_choice,
            "parallel_tool_calls": reply.layout.parallel_calls,
            "text": {"format": body.text.format or {"type": "text"}},
            "temperature": params.temperature,
            "top_p": params.top_p,
            "max_output_tokens": params.max_tokens,
            "store": False,
            "error": None,
        }

    def opening(self) -> bytes:
        return self._encode(
            {"type": f"response.{kind}", "response": self._document()} for kind in ("created", "in_progress")
        )

    def closing(self) -> bytes:
        return self._encode([{"type": f"response.{self._status()}", "response": self._document()}])

    def failure(self, error: ApiError) -> bytes:
        cause = {"code": "invalid_prompt" if error.status < 500 else "server_error", "message": str(error)}
        failed = self._document() | {"status": "failed", "error": cause}
        return self._encode([{"type": "response.failed", "response": failed, **error.fields}])

    def _status(self) -> str:
        if not (result := self._reply.results.get(0)):
            return "in_progress"
        return "completed" if result.finish_reason == "stop" else "incomplete"

    def _document(self) -> Json:
        status = self._status()
        return self._envelope | {
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "output": list(map(self._item, self._blocks)),
            "usage": None if status == "in_progress" else self._usage(),
        }

    def _usage(self) -> Json:
        reply, reasoning = self._reply, "".join(block.text for block in self._blocks if block.kind == "reasoning")
        reasoning_tokens = min(reply.output_tokens, len(reply.tokenizer.encode_fragment(reasoning)))
        return {
            "input_tokens": reply.prompt_tokens,
            "input_tokens_details": {"cached_tokens": reply.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": reply.output_tokens,
            "output_tokens_details": {"reasoning_tokens": reasoning_tokens},
            "total_tokens": reply.prompt_tokens + reply.output_tokens,
        }

    def _item(self, block: Block) -> Json:
        is_cut = block is self._blocks[-1] and self._status() != "completed"
        item = {"id": _item_id(block), "status": "incomplete" if is_cut else "completed"}
        if block.kind == "call":
            return item | {
                "type": "function_call",
                "call_id": f"call_{block.id}",
                "name": block.name,
                "arguments": block.text,
            }
        kind: Json = (
            {"type": "message", "role": "assistant"}
            if block.kind == "content"
            else {"type": "reasoning", "summary": []}
        )
        return item | kind | {"content": [_part(block)] if block.pieces else []}

    def _started(self, index: int, block: Block) -> Iterator[Json]:
        item = self._item(block) | {"status": "in_progress"}
        yield {"type": "response.output_item.added", "output_index": index, "item": item}
        if block.kind != "call":
            yield _about(index, block, "content_part.added", part=_part(block))

    def _grown(self, index: int, block: Block, text: str) -> Iterator[Json]:
        yield _about(index, block, f"{_EVENTS[block.kind]}.delta", delta=text)

    def _ended(self, index: int, block: Block) -> Iterator[Json]:
        if block.kind == "call":
            yield _about(index, block, f"{_EVENTS[block.kind]}.done", name=block.name, arguments=block.text)
        else:
            yield _about(index, block, f"{_EVENTS[block.kind]}.done", text=block.text)
            yield _about(index, block, "content_part.done", part=_part(block))
        yield {"type": "response.output_item.done", "output_index": index, "item": self._item(block)}

    def _encode(self, events: Iterable[Json]) -> bytes:
        return super()._encode(each | {"sequence_number": next(self._numbers)} for each in events)


def _item_id(block: Block) -> str:
    return f"{_ID_PREFIXES[block.kind]}_{block.id}"


def _part(block: Block) -> Json:
    return {"type": _EVENTS[block.kind], "text": block.text} | ({"annotations": []} if block.kind == "content" else {})


def _about(index: int, block: Block, kind: str, **fields: Any) -> Json:
    """Return an event about the inside of an item. A call has no content, and every other item has one part."""
    place: Json = {"item_id": _item_id(block), "output_index": index} | (
        {} if block.kind == "call" else {"content_index": 0}
    )
    return {"type": f"response.{kind}"} | place | fields | ({"logprobs": []} if kind.startswith("output_text") else {})
