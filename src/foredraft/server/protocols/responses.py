"""Writes the replies of OpenAI's Responses API."""

import secrets
import time
from collections.abc import Iterable, Iterator
from itertools import count
from typing import Any

from foredraft.results import Piece
from foredraft.server.errors import CONTEXT_EXCEEDED, ApiError
from foredraft.server.protocols.fields import Json
from foredraft.server.protocols.responses_body import SUMMARY_LEAD, ResponsesBody
from foredraft.server.protocols.responses_tools import CUSTOM_INPUT, Origin
from foredraft.server.protocols.writer import Block, BlockWriter, Reply, named_event

_ID_PREFIXES = {"reasoning": "rs", "content": "msg", "call": "fc"}
_EVENTS = {"reasoning": "reasoning_text", "content": "output_text", "call": "function_call_arguments"}


class ResponsesWriter(BlockWriter):
    def __init__(self, body: ResponsesBody, reply: Reply) -> None:
        super().__init__(reply)
        assert reply.layout
        self._numbers = count()
        self._origins = body.conversation.tools.origins
        params = reply.samples[0].request.params
        self._envelope = _identity() | {
            "model": reply.model,
            "instructions": body.instructions,
            "tools": body.tools,
            "tool_choice": body.tool_choice,
            "parallel_tool_calls": reply.layout.parallel_calls,
            "text": {"format": body.text.format or {"type": "text"}},
            "temperature": params.temperature,
            "top_p": params.top_p,
            "max_output_tokens": params.max_tokens,
            "truncation": body.truncation,
            "store": False,
            "error": None,
        }

    def opening(self) -> bytes:
        return self._encode(
            {"type": f"response.{kind}", "response": self._document()} for kind in ("created", "in_progress")
        )

    def keep_alive(self) -> bytes:
        """Codex gives up on a stream that has had no event for five minutes, and a comment is not one."""
        return self._encode([{"type": "response.in_progress", "response": self._document() | {"output": []}}])

    def closing(self) -> bytes:
        return self._encode([{"type": f"response.{self._status()}", "response": self._document()}])

    def failure(self, error: ApiError) -> bytes:
        return self._encode([_failed(self._document(), error)])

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
            return item | {"call_id": f"call_{block.id}"} | self._call(block)
        kind: Json = (
            {"type": "message", "role": "assistant"}
            if block.kind == "content"
            else {"type": "reasoning", "summary": []}
        )
        return item | kind | {"content": [_part(block)] if block.pieces else []}

    def _origin(self, block: Block) -> Origin:
        """Where no tool is offered, no grammar keeps a model from calling one."""
        return self._origins.get(block.name, Origin("function", block.name))

    def _call(self, block: Block) -> Json:
        """Give a call in the form of the tool that the function stands for."""
        kind, name, namespace = self._origin(block)
        names = {"name": name} | ({"namespace": namespace} if namespace else {})
        if kind == "tool_search":
            return {"type": "tool_search_call", "execution": "client", "arguments": block.arguments}
        if kind == "custom":
            return {"type": "custom_tool_call", "input": block.arguments.get(CUSTOM_INPUT, "")} | names
        return {"type": "function_call", "arguments": block.text} | names

    def _started(self, index: int, block: Block) -> Iterator[Json]:
        item = self._item(block) | {"status": "in_progress"}
        yield {"type": "response.output_item.added", "output_index": index, "item": item}
        if block.kind != "call":
            yield _about(index, block, "content_part.added", part=_part(block))

    def _grown(self, index: int, block: Block, text: str) -> Iterator[Json]:
        if block.kind != "call" or self._origin(block).kind == "function":
            yield _about(index, block, f"{_EVENTS[block.kind]}.delta", delta=text)

    def _ended(self, index: int, block: Block) -> Iterator[Json]:
        match item := self._item(block):
            case {"type": "function_call", "name": name}:
                yield _about(index, block, "function_call_arguments.done", name=name, arguments=block.text)
            case {"type": "custom_tool_call", "input": text}:
                yield _about(index, block, "custom_tool_call_input.delta", delta=text)
                yield _about(index, block, "custom_tool_call_input.done", input=text)
            case {"type": "message" | "reasoning"}:
                yield _about(index, block, f"{_EVENTS[block.kind]}.done", text=block.text)
                yield _about(index, block, "content_part.done", part=_part(block))
        yield {"type": "response.output_item.done", "output_index": index, "item": item}

    def _encode(self, events: Iterable[Json]) -> bytes:
        return super()._encode(each | {"sequence_number": next(self._numbers)} for each in events)


class CompactionWriter(ResponsesWriter):
    """The reply to a `compaction_trigger` is one item, which the client sends back in place of the conversation."""

    def events(self, index: int, piece: Piece) -> bytes:
        list(self._read(piece.text, last=piece.result is not None))
        if piece.result is None:
            return b""
        about = {"output_index": 0, "item": self._document()["output"][0]}
        return self._encode({"type": f"response.output_item.{kind}"} | about for kind in ("added", "done"))

    def _document(self) -> Json:
        summary = SUMMARY_LEAD + "".join(block.text for block in self._blocks if block.kind == "content")
        item = {"id": f"cmp_{self._envelope['id']}", "type": "compaction", "encrypted_content": summary}
        return super()._document() | {"output": [item] if self._reply.results else []}


def responses_writer(body: ResponsesBody, reply: Reply) -> ResponsesWriter:
    return (CompactionWriter if body.conversation.compacts else ResponsesWriter)(body, reply)


def overflow_stream(body: ResponsesBody, error: ApiError) -> bytes:
    """Report a prompt that is too long inside a stream. Codex compacts after that, but not after a status of 400."""
    response = _identity() | body.model_dump(include={"model", "tools", "tool_choice"})
    response |= {"parallel_tool_calls": False, "status": "in_progress", "output": []}
    events = [{"type": "response.created", "response": response}, _failed(response, error)]
    return b"".join(named_event(each | {"sequence_number": number}) for number, each in enumerate(events))


def _identity() -> Json:
    return {"id": f"resp_{secrets.token_hex(16)}", "object": "response", "created_at": int(time.time())}


def _failed(response: Json, error: ApiError) -> Json:
    code = "server_error" if error.status >= 500 else error.code if error.code == CONTEXT_EXCEEDED else "invalid_prompt"
    failed = response | {"status": "failed", "error": {"code": code, "message": str(error)}}
    return {"type": "response.failed", "response": failed, **error.fields}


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
