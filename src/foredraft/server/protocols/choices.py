"""Formats one sample as an entry of OpenAI's `choices`, either chunk by chunk or whole."""

import math
import secrets
from abc import ABC, abstractmethod
from dataclasses import asdict

from foredraft.results import Piece, Result, TokenLogprobs
from foredraft.server.protocols.bodies import ChatBody, CompletionBody
from foredraft.server.protocols.fields import Json
from foredraft.server.protocols.writer import PartReader, Reply
from foredraft.text.reply_parser import Part

_LEAST_LOGPROB = -9999.0  # OpenAI writes this in place of minus infinity.


class Choice(ABC):
    """The fields that completions and chat completions share."""

    def __init__(self, index: int, body: ChatBody | CompletionBody, reply: Reply) -> None:
        self._index, self._body = index, body
        self._tokenizer, self._sample = reply.tokenizer, reply.samples[index]

    def fragment(self, piece: Piece) -> Json:
        """Format one streamed piece. This must be called for every piece, in order."""
        return self._read(piece) | self._tokens(piece) | {"from_draft": piece.from_draft} | self._ending(piece.result)

    def whole(self, result: Result) -> Json:
        """Format a finished sample that was not streamed."""
        return self._read_whole(result) | self._tokens(result) | self._ending(result)

    @abstractmethod
    def _read(self, piece: Piece) -> Json: ...

    @abstractmethod
    def _read_whole(self, result: Result) -> Json: ...

    @abstractmethod
    def _logprobs(self, output: Piece | Result) -> Json | None: ...

    def _finish_reason(self, result: Result) -> str:
        return result.finish_reason

    def _name(self, token: int) -> str:
        """Return a token's text. Incomplete UTF-8 is written as OpenAI writes it, so such tokens stay distinct."""
        spelling = self._tokenizer.spelling(token)
        try:
            return spelling.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)

    def _tokens(self, output: Piece | Result) -> Json:
        fields: Json = {"index": self._index, "logprobs": self._logprobs(output)}
        if output.prompt_logprobs and self._body.prompt_logprobs is not None:
            fields["prompt_logprobs"] = [entry and self._by_id(entry) for entry in output.prompt_logprobs]
        return fields | ({"token_ids": output.token_ids} if self._body.return_token_ids else {})

    def _by_id(self, entry: TokenLogprobs) -> Json:
        """Describe a token of the prompt as vLLM does. One that is not among the likeliest has no rank."""
        ranks = {token: rank for rank, token in enumerate(entry.top, 1)}
        return {
            str(token): {"logprob": _finite(logprob), "rank": ranks.get(token), "decoded_token": self._name(token)}
            for token, logprob in ({entry.token_id: entry.logprob} | entry.top).items()
        }

    def _ending(self, result: Result | None) -> Json:
        if result is None:
            return {"finish_reason": None}
        figures = {"method": self._sample.method, "exact": result.exact, **asdict(result.stats)}
        if result.smc:
            figures["smc"] = asdict(result.smc)
        return {"finish_reason": self._finish_reason(result), "speculation": figures}


class TextChoice(Choice):
    """A choice of /v1/completions."""

    def __init__(self, index: int, body: ChatBody | CompletionBody, reply: Reply) -> None:
        super().__init__(index, body, reply)
        self._echo = self._sample.echo
        self._offset = 0

    def _read(self, piece: Piece) -> Json:
        echo, self._echo = self._echo, ""
        return {"text": echo + piece.text}

    def _read_whole(self, result: Result) -> Json:
        return {"text": self._echo + result.text}

    def _logprobs(self, output: Piece | Result) -> Json | None:
        echoed = (output.prompt_logprobs or []) if self._body.echo and self._body.logprobs is not None else []
        if not (entries := [*echoed, *(output.logprobs or ())]):
            return None
        tokens, offsets = [entry.token_id if entry else self._sample.request.tokens[0] for entry in entries], []
        for token in tokens:
            offsets.append(self._offset)
            self._offset += sum(byte & 0xC0 != 0x80 for byte in self._tokenizer.token_bytes(token))
        return {
            "tokens": list(map(self._name, tokens)),
            "token_logprobs": [entry and _finite(entry.logprob) for entry in entries],
            "top_logprobs": [entry and self._by_name(entry) for entry in entries],
            "text_offset": offsets,
        }

    def _by_name(self, entry: TokenLogprobs) -> Json:
        return {
            self._name(token): _finite(value) for token, value in (entry.top | {entry.token_id: entry.logprob}).items()
        }


class ChatChoice(Choice):
    """A choice of /v1/chat/completions, whose text is split into reasoning, content and tool calls."""

    def __init__(self, index: int, body: ChatBody | CompletionBody, reply: Reply) -> None:
        super().__init__(index, body, reply)
        assert reply.layout
        self._reader = PartReader(reply.layout)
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
        for part in self._reader.read(text, last=last):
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

    def _logprobs(self, output: Piece | Result) -> Json | None:
        def describe(token: int, logprob: float) -> Json:
            return {
                "token": self._name(token),
                "logprob": _finite(logprob),
                "bytes": [*self._tokenizer.spelling(token)],
            }

        if not output.logprobs:
            return None
        return {
            "content": [
                describe(entry.token_id, entry.logprob)
                | {"top_logprobs": [describe(*top) for top in entry.top.items()]}
                for entry in output.logprobs
            ]
        }


def _finite(logprob: float) -> float:
    return logprob if math.isfinite(logprob) else _LEAST_LOGPROB
