"""Writes the replies of Ollama's /api/chat and /api/generate. A stream is a line of JSON for each piece."""

import time
from collections.abc import Iterable, Iterator

from foredraft.results import Piece
from foredraft.server.errors import ApiError, to_json
from foredraft.server.protocols.fields import Json
from foredraft.server.protocols.ollama_lines import line
from foredraft.server.protocols.writer import Block, BlockWriter, Reply, Writer


def ollama_writer(model: str, reply: Reply, *, is_chat: bool) -> Writer:
    return (_PartsWriter if reply.layout else _TextWriter)(model or reply.model, reply, is_chat)


class _TextWriter(Writer):
    """For a raw prompt, whose reply has no parts."""

    media_type = b"application/x-ndjson"

    def __init__(self, model: str, reply: Reply, is_chat: bool) -> None:
        self._model, self._reply, self._is_chat = model, reply, is_chat

    def events(self, index: int, piece: Piece) -> bytes:
        return self._encode([self._line(content=piece.text)] if piece.text else [])

    def keep_alive(self) -> bytes:
        return self._encode([self._line()])

    def closing(self) -> bytes:
        return self._encode([self._line() | self._ending()])

    def failure(self, error: ApiError) -> bytes:
        return self._encode([{"error": str(error)}])

    def whole(self) -> Json:
        return self._line(content=self._reply.results[0].text) | self._ending()

    def _line(self, content: str = "", **others: object) -> Json:
        return line(self._model, content, is_chat=self._is_chat, **others)

    def _ending(self) -> Json:
        reply, result = self._reply, self._reply.results[0]
        seconds = {
            "total": reply.load_seconds + time.perf_counter() - reply.arrived,
            "load": reply.load_seconds,
            "prompt_eval": result.stats.prefill_seconds,
            "eval": result.stats.decode_seconds,
        }
        counts = {"prompt_eval_count": reply.prompt_tokens, "eval_count": reply.output_tokens}
        durations = {f"{name}_duration": int(1e9 * each) for name, each in seconds.items()}
        return {"done": True, "done_reason": result.finish_reason} | counts | durations

    def _encode(self, events: Iterable[Json]) -> bytes:
        return b"".join(to_json(each) + b"\n" for each in events)


class _PartsWriter(BlockWriter, _TextWriter):
    """A call is sent once it is complete."""

    _encode = _TextWriter._encode

    def __init__(self, model: str, reply: Reply, is_chat: bool) -> None:
        BlockWriter.__init__(self, reply)
        _TextWriter.__init__(self, model, reply, is_chat)

    def _document(self) -> Json:
        content, thinking = (
            "".join(each.text for each in self._blocks if each.kind == kind) for kind in ("content", "reasoning")
        )
        calls = [call for block in self._blocks for call in self._calls(block)]
        return self._line(content, thinking=thinking, tool_calls=calls) | self._ending()

    def _started(self, index: int, block: Block) -> Iterable[Json]:
        return ()

    def _grown(self, index: int, block: Block, text: str) -> Iterator[Json]:
        if block.kind != "call":
            yield self._line(text) if block.kind == "content" else self._line(thinking=text)

    def _ended(self, index: int, block: Block) -> Iterable[Json]:
        return [self._line(tool_calls=[call]) for call in self._calls(block)]

    def _calls(self, block: Block) -> list[Json]:
        """A call that was cut off is left out, since a client would run it without its arguments."""
        if block.kind != "call" or not (block.arguments or "".join(block.text.split()) == "{}"):
            return []
        index = [each for each in self._blocks if each.kind == "call"].index(block)
        return [
            {"id": f"call_{block.id}", "function": {"index": index, "name": block.name, "arguments": block.arguments}}
        ]
