"""Writes the replies of Anthropic's Messages API."""

import secrets
from collections.abc import Iterator
from itertools import count

from foredraft.server.errors import ApiError
from foredraft.server.protocols.fields import Json
from foredraft.server.protocols.writer import Block, BlockWriter, Reply

PINGS_PER_EVENT = 24

_DELTAS = {"reasoning": ("thinking_delta", "thinking"), "content": ("text_delta", "text")}
_DELTAS["call"] = "input_json_delta", "partial_json"


class MessagesWriter(BlockWriter):
    def __init__(self, reply: Reply) -> None:
        super().__init__(reply)
        self._pings = count(1)
        self._envelope = {
            "id": f"msg_{secrets.token_hex(16)}",
            "type": "message",
            "role": "assistant",
            "model": reply.model,
        }

    def opening(self) -> bytes:
        return self._encode([{"type": "message_start", "message": self._document()}])

    def keep_alive(self) -> bytes:
        """Claude Code gives up after ten minutes of nothing but pings, so now and then an event adds nothing."""
        if next(self._pings) % PINGS_PER_EVENT:
            return self._encode([{"type": "ping"}])
        if self._blocks:
            return self._encode(self._grown(len(self._blocks) - 1, self._blocks[-1], ""))
        return self._encode([self._message_delta()])

    def closing(self) -> bytes:
        return self._encode([self._message_delta(), {"type": "message_stop"}])

    def failure(self, error: ApiError) -> bytes:
        return self._encode([error.body])

    def _message_delta(self) -> Json:
        return {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}

    def _document(self) -> Json:
        return self._envelope | {"content": list(map(_content, self._blocks)), "usage": self._usage()} | self._ending()

    def _ending(self) -> Json:
        if not (result := self._reply.results.get(0)):
            return {"stop_reason": None, "stop_sequence": None}
        if result.finish_reason == "length":
            at_limit = self._reply.output_tokens == self._reply.samples[0].request.params.max_tokens
            return {"stop_reason": "max_tokens" if at_limit else "model_context_window_exceeded", "stop_sequence": None}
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
    return {"type": "tool_use", "id": f"toolu_{block.id}", "name": block.name, "input": block.arguments}
