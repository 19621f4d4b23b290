"""Writes the replies of OpenAI's /v1/completions and /v1/chat/completions."""

import secrets
import time

from foredraft.results import Piece
from foredraft.server.errors import ApiError
from foredraft.server.protocols.bodies import ChatBody, CompletionBody
from foredraft.server.protocols.choices import ChatChoice, TextChoice
from foredraft.server.protocols.fields import Json
from foredraft.server.protocols.writer import Reply, Writer, event


class CompletionWriter(Writer):
    def __init__(self, body: ChatBody | CompletionBody, reply: Reply) -> None:
        self._reply, self._options = reply, body.stream_options
        self._is_chat = chat = isinstance(body, ChatBody)
        self._choices = [
            (ChatChoice if chat else TextChoice)(index, body, reply) for index in range(len(reply.samples))
        ]
        self._envelope = {
            "id": ("chatcmpl-" if chat else "cmpl-") + secrets.token_hex(16),
            "object": ("chat.completion.chunk" if body.stream else "chat.completion") if chat else "text_completion",
            "created": int(time.time()),
            "model": reply.model,
        }

    def events(self, index: int, piece: Piece) -> bytes:
        usage = {}
        if self._options.include_usage:
            usage = {"usage": self._usage() if self._options.continuous_usage_stats else None}
        return event(self._document([self._choices[index].fragment(piece)]) | usage)

    def closing(self) -> bytes:
        total = event(self._document([]) | {"usage": self._usage()})
        return (total if self._options.include_usage else b"") + b"data: [DONE]\n\n"

    def failure(self, error: ApiError) -> bytes:
        return event(error.body)

    def whole(self) -> Json:
        choices = [choice.whole(self._reply.results[index]) for index, choice in enumerate(self._choices)]
        return self._document(choices) | {"usage": self._usage()}

    def _document(self, choices: list[Json]) -> Json:
        """vLLM gives a chat's `prompt_logprobs` beside the choices, since they all have one prompt."""
        scores = [each.pop("prompt_logprobs") for each in choices if self._is_chat and "prompt_logprobs" in each]
        return self._envelope | {"choices": choices} | ({"prompt_logprobs": scores[0]} if scores else {})

    def _usage(self) -> Json:
        reply = self._reply
        return {
            "prompt_tokens": reply.prompt_tokens,
            "completion_tokens": reply.output_tokens,
            "total_tokens": reply.prompt_tokens + reply.output_tokens,
            "prompt_tokens_details": {"cached_tokens": reply.cached_tokens},
        }
