"""Handles one HTTP request from admission to its last byte. However it ends, its samples leave the engine."""

import asyncio
import logging
import secrets
import time
from collections.abc import AsyncIterator

from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from foredraft.results import Piece, Result
from foredraft.server import settings as limits
from foredraft.server.choices import Json
from foredraft.server.errors import as_api_error, to_json
from foredraft.server.protocol import ChatBody, CompletionBody
from foredraft.server.runner import Job
from foredraft.server.service import Prepared, Service

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Exchange(Response):
    """An ASGI response that generates the reply while it watches for the client to disconnect."""

    def __init__(self, service: Service, body: ChatBody | CompletionBody) -> None:
        super().__init__()
        self._service = service
        self._body = body
        self._arrived = time.perf_counter()
        self._streaming = False
        self._results: dict[int, Result] = {}
        self._tokens = 0
        chat = isinstance(body, ChatBody)
        self._envelope = {
            "id": ("chatcmpl-" if chat else "cmpl-") + secrets.token_hex(16),
            "object": ("chat.completion.chunk" if body.stream else "chat.completion") if chat else "text_completion",
            "created": int(time.time()),
            "model": service.name,
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._raw_send, self._outcome = send, "dropped"
        tasks = [asyncio.create_task(self._answer()), asyncio.create_task(_disconnection(receive))]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            self._service.metrics.count_request(self._outcome)

    async def _answer(self) -> None:
        try:
            with self._service.admit(self._body) as params:
                prepared = await self._service.prepare(self._body, params)
                self._service.runner.submit(job := Job(prepared.requests))
                try:
                    await (self._stream if self._body.stream else self._reply)(prepared, job)
                finally:
                    self._service.runner.cancel(job)
        except OSError:  # The client has gone, or has stopped reading.
            pass
        except Exception as cause:
            error = as_api_error(cause)
            if error.status == 500:
                logging.getLogger("uvicorn.error").exception("A request failed")
            self._outcome = "refused" if error.status < 500 else "failed"
            if self._streaming:
                await self._write(_event(error.body), last=True)
            else:
                await self._start(error.status, error.response().raw_headers)
                await self._write(to_json(error.body), last=True)

    async def _reply(self, prepared: Prepared, job: Job) -> None:
        async for _ in self._pieces(job):
            pass

        def render() -> bytes:
            choices = [choice.whole(self._results[index]) for index, choice in enumerate(prepared.choices)]
            return to_json(self._envelope | {"choices": choices, "usage": self._usage(prepared)})

        has_logprobs = prepared.requests[0].params.logprobs is not None  # These can make a reply of megabytes.
        content = await asyncio.to_thread(render) if has_logprobs else render()
        self._outcome = "completed"
        await self._start(200, [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(content))])
        await self._write(content, last=True)

    async def _stream(self, prepared: Prepared, job: Job) -> None:
        options = self._body.stream_options
        await self._start(200, _STREAM_HEADERS)
        self._streaming = True
        async for pieces in self._pieces(job):
            usage = {}
            if options.include_usage:
                usage = {"usage": self._usage(prepared) if options.continuous_usage_stats else None}
            fragments = (prepared.choices[index].fragment(piece) for index, piece in pieces)
            await self._write(b"".join(_event(self._envelope | {"choices": [each]} | usage) for each in fragments))
        total = _event(self._envelope | {"choices": [], "usage": self._usage(prepared)})
        self._outcome = "completed"
        await self._write((total if options.include_usage else b"") + b"data: [DONE]\n\n", last=True)

    async def _pieces(self, job: Job) -> AsyncIterator[list[tuple[int, Piece]]]:
        metrics, begun = self._service.metrics, dict[int, float]()
        while len(self._results) < len(job.requests):
            pieces = []
            for index, piece in await job.next():
                if isinstance(piece, BaseException):
                    raise piece
                pieces.append((index, piece))
                self._tokens += len(piece.token_ids)
                metrics.count_tokens(len(piece.token_ids))
                elapsed = time.perf_counter() - self._arrived
                begun.setdefault(index, elapsed)
                if piece.result:
                    self._results[index] = piece.result
                    metrics.count_sample(piece.result, first_token=begun[index], last_token=elapsed)
            yield pieces

    def _usage(self, prepared: Prepared) -> Json:
        cached = sum(result.stats.cached_tokens for result in self._results.values() if result.index == 0)
        return {
            "prompt_tokens": prepared.prompt_tokens,
            "completion_tokens": self._tokens,
            "total_tokens": prepared.prompt_tokens + self._tokens,
            "prompt_tokens_details": {"cached_tokens": cached},
        }

    async def _start(self, status: int, headers: list[tuple[bytes, bytes]]) -> None:
        await self._send({"type": "http.response.start", "status": status, "headers": [*headers]})

    async def _write(self, content: bytes, *, last: bool = False) -> None:
        await self._send({"type": "http.response.body", "body": content, "more_body": not last})

    async def _send(self, message: Message) -> None:
        async with asyncio.timeout(limits.STALL_SECONDS):
            await self._raw_send(message)


async def _disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def _event(value: object) -> bytes:
    return b"data: " + to_json(value) + b"\n\n"
