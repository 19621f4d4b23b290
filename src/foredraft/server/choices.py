"""Formats one sample as an entry of OpenAI's `choices`, either chunk by chunk or whole."""

import math
import secrets
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from foredraft.results import Piece, Result, TokenLogprobs
from foredraft.text.reply_formats import ReplyLayout
from foredraft.text.reply_parser import Part, ReplyParser
from foredraft.text.tokenizer import Tokenizer

Json = dict[str, Any]

_LEAST_LOGPROB = -9999.0  # OpenAI writes this in place of minus infinity.


class Choice(ABC):
    """The fields that completions and chat completions share."""

    def __init__(self, index: int, tokenizer: Tokenizer, *, method: str, with_ids: bool) -> None:
        self._index = index
        self._tokenizer = tokenizer
        self._method = method
        self._with_ids = with_ids

    def fragment(self, piece: Piece) -> Json:
        """Format one streamed piece. This must be called for every piece, in order."""
        fields = self._read(piece) | self._tokens(piece.token_ids, piece.logprobs)
        return fields | {"from_draft": piece.from_draft} | self._ending(piece.result)

    def whole(self, result: Result) -> Json:
        """Format a finished sample that was not streamed."""
        return self._read_whole(result) | self._tokens(result.token_ids, result.logprobs) | self._ending(result)

    @abstractmethod
    def _read(self, piece: Piece) -> Json: ...

    @abstractmethod
    def _read_whole(self, result: Result) -> Json: ...

    @abstractmethod
    def _logprobs(self, entries: Sequence[TokenLogprobs]) -> Json: ...

    def _finish_reason(self, result: Result) -> str:
        return result.finish_reason

    def _name(self, token: int) -> str:
        """Return a token's text. Incomplete UTF-8 is written as OpenAI writes it, so such tokens stay distinct."""
        spelling = self._tokenizer.spelling(token)
        try:
            return spelling.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)

    def _tokens(self, ids: list[int], logprobs: list[TokenLogprobs] | None) -> Json:
        fields = {"index": self._index, "logprobs": self._logprobs(logprobs) if logprobs else None}
        return fields | ({"token_ids": ids} if self._with_ids else {})

    def _ending(self, result: Result | None) -> Json:
        if result is None:
            return {"finish_reason": None}
        figures = {"method": self._method, "exact": result.exact, **asdict(result.stats)}
        if result.smc:
            figures["smc"] = asdict(result.smc)
        return {"finish_reason": self._finish_reason(result), "speculation": figures}


class TextChoice(Choice):
    """A choice of /v1/completions. `echo` is the text to put before the reply."""

    def __init__(self, index: int, tokenizer: Tokenizer, *, echo: str, **rest: Any) -> None:
        super().__init__(index, tokenizer, **rest)
        self._echo = echo
        self._offset = 0

    def _read(self, piece: Piece) -> Json:
        echo, self._echo = self._echo, ""
        return {"text": echo + piece.text}

    def _read_whole(self, result: Result) -> Json:
        return {"text": self._echo + result.text}

    def _logprobs(self, entries: Sequence[TokenLogprobs]) -> Json:
        offsets = []
        for entry in entries:
            offsets.append(self._offset)
            self._offset += sum(byte & 0xC0 != 0x80 for byte in self._tokenizer.token_bytes(entry.token_id))
        tops = (entry.top | {entry.token_id: entry.logprob} for entry in entries)
        return {
            "tokens": [self._name(entry.token_id) for entry in entries],
            "token_logprobs": [_finite(entry.logprob) for entry in entries],
            "top_logprobs": [{self._name(token): _finite(value) for token, value in top.items()} for top in tops],
            "text_offset": offsets,
        }


class ChatChoice(Choice):
    """A choice of /v1/chat/completions, whose text is split into reasoning, content and tool calls."""

    def __init__(self, index: int, tokenizer: Tokenizer, *, layout: ReplyLayout, **rest: Any) -> None:
        super().__init__(index, tokenizer, **rest)
        self._parser = ReplyParser(layout)
        self._calls = 0
        self._opening: Json = {"role": "assistant", "content": ""}

    def _read(self, piece: Piece) -> Json:
        opening, self._opening = self._opening, {}
        return {"delta": opening | self._parse(piece.text, last=piece.result is not None)}

    def _read_whole(self, result: Result) -> Json:
        message = self._parse(result.text, last=True)
        for call in message.get("tool_calls", ()):
            del call["index"]
        return {"message": {"role": "assistant", "content": None if self._calls else ""} | message}

    def _parse(self, text: str, *, last: bool) -> Json:
        fields: Json = {}
        calls: dict[int, Json] = {}
        for part in (*self._parser.feed(text), *(self._parser.finish() if last else ())):
            match part:
                case Part("call", name):
                    function = {"name": name, "arguments": ""}
                    calls[self._calls] = {
                        "id": f"call_{secrets.token_hex(12)}",
                        "type": "function",
                        "function": function,
                    }
                    self._calls += 1
                case Part("arguments", more):
                    calls.setdefault(self._calls - 1, {"function": {"arguments": ""}})["function"]["arguments"] += more
                case Part(kind, more):
                    fields[kind] = fields.get(kind, "") + more
        if "reasoning" in fields:  # That is vLLM's name. llama.cpp and DeepSeek use the other.
            fields["reasoning_content"] = fields["reasoning"]
        return fields | ({"tool_calls": [{"index": index} | call for index, call in calls.items()]} if calls else {})

    def _finish_reason(self, result: Result) -> str:
        return "tool_calls" if self._calls and result.finish_reason == "stop" else result.finish_reason

    def _logprobs(self, entries: Sequence[TokenLogprobs]) -> Json:
        def describe(token: int, logprob: float) -> Json:
            return {
                "token": self._name(token),
                "logprob": _finite(logprob),
                "bytes": [*self._tokenizer.spelling(token)],
            }

        return {
            "content": [
                describe(entry.token_id, entry.logprob)
                | {"top_logprobs": [describe(*top) for top in entry.top.items()]}
                for entry in entries
            ]
        }


def _finite(logprob: float) -> float:
    return logprob if math.isfinite(logprob) else _LEAST_LOGPROB
