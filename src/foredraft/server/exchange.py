"""Handles one HTTP request from admission to its last byte. However it ends, its samples leave the engine."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Iterable
from functools import partial

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from foredraft.results import Piece, Result
from foredraft.server import settings as limits
from foredraft.server.callers import caller_scope
from foredraft.server.errors import CONTEXT_EXCEEDED, ApiError, as_api_error, to_json
from foredraft.server.log import NOTES, result_notes
from foredraft.server.middleware import BODY_BYTES, LOAD_TIME, while_connected
from foredraft.server.protocols.bodies import ChatBody, CompletionBody
from foredraft.server.protocols.writer import Reply, Writer
from foredraft.server.runner import Job
from foredraft.server.service import Service

_FEW_LOGPROBS = 8  # Those of so many tokens take about a millisecond to write.
_STREAM_HEADERS = [
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Exchange(Response):
    """An ASGI response that generates the reply while it watches for the client to disconnect."""

    def __init__(
        self,
        service: Service,
        body: ChatBody | CompletionBody,
        make_writer: Callable[[Reply], Writer],
        overflow_stream: Callable[[ApiError], bytes] | None = None,
    ) -> None:
        """`overflow_stream` is for a protocol that reports a prompt that is too long in a stream, not by a status."""
        super().__init__()
        self._service = service
        self._body = service.with_defaults(body)
        self._make_writer = make_writer
        self._overflow_stream = overflow_stream
        self._arrived = time.perf_counter()
        self._stream_writer: Writer | None = None  # This is set once a stream has begun.

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._raw_send, self._outcome, self._body_bytes = send, "dropped", scope[BODY_BYTES]
        self._notes: list[str] = scope[NOTES]
        try:
            await while_connected(self._answer(scope, receive), receive)
        finally:
            self._service.metrics.count_request(self._outcome)
            self._notes += ["the client left, or stopped reading"] * (self._outcome == "dropped")

    async def _answer(self, connection: Scope, receive: Receive) -> None:
        service, body = self._service, self._body
        try:
            service.check_name(body.model)
            params = await service.workers.run(self._body_bytes, body.params)
            with service.admit(body, params):
                reply = await service.prepare(body, params, caller_scope(connection, body), self._body_bytes)
                reply.arrived = self._arrived
                if not connection.get("client"):  # Only a worker's socket has no address.
                    reply.load_seconds = int(Headers(scope=connection).get(LOAD_TIME, 0)) / 1e6
                service.runner.submit(job := Job([sample.request for sample in reply.samples]))
                try:
                    await (self._stream if body.stream else self._reply)(self._make_writer(reply), reply, job)
                finally:
                    service.runner.cancel(job)
        except OSError:  # The client has gone, or has stopped reading.
            pass
        except Exception as cause:
            error = as_api_error(cause)
            if error.status == 500:
                logging.getLogger("uvicorn.error").exception("A request failed")
            self._outcome = "refused" if error.status < 500 else "failed"
            if self._stream_writer:
                self._notes.append(error.note)
                await self._write(self._stream_writer.failure(error), last=True)
            elif body.stream and self._overflow_stream and error.code == CONTEXT_EXCEEDED:
                self._notes.append(error.note)
                await self._start(200, [(b"content-type", Writer.media_type), *_STREAM_HEADERS])
                await self._write(self._overflow_stream(error), last=True)
            else:
                await error.response()(connection, receive, self._send)

    async def _reply(self, writer: Writer, reply: Reply, job: Job) -> None:
        async for _ in self._pieces(reply, job):
            pass
        content = await _render(lambda: to_json(writer.whole()), reply.results.values())
        self._outcome = "completed"
        await self._start(200, [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(content))])
        await self._write(content, last=True)

    async def _stream(self, writer: Writer, reply: Reply, job: Job) -> None:
        await self._start(200, [(b"content-type", writer.media_type), *_STREAM_HEADERS])
        self._stream_writer = writer
        await self._write(writer.opening())
        written = time.monotonic()
        async for pieces in self._pieces(reply, job):
            content = await _render(partial(_events, writer, pieces), (piece for _, piece in pieces))
            if content or time.monotonic() - written >= limits.KEEP_ALIVE_SECONDS:
                await self._write(content or writer.keep_alive())
                written = time.monotonic()
        self._outcome = "completed"
        await self._write(writer.closing(), last=True)

    async def _pieces(self, reply: Reply, job: Job) -> AsyncIterator[list[tuple[int, Piece]]]:
        """Yield the pieces as they come, and an empty list whenever there have been none for a while."""
        metrics, begun = self._service.metrics, dict[int, float]()
        while len(reply.results) < len(job.requests):
            pieces = []
            for index, piece in await job.next(limits.KEEP_ALIVE_SECONDS):
                if isinstance(piece, BaseException):
                    raise piece
                pieces.append((index, piece))
                reply.output_tokens += len(piece.token_ids)
                metrics.count_tokens(len(piece.token_ids))
                elapsed = time.perf_counter() - self._arrived
                begun.setdefault(index, elapsed)
                if piece.result:
                    reply.results[index] = piece.result
                    metrics.count_sample(piece.result, first_token=begun[index], last_token=elapsed)
            yield pieces
        self._notes += result_notes(list(reply.results.values()), reply.load_seconds + min(begun.values()))

    async def _start(self, status: int, headers: list[tuple[bytes, bytes]]) -> None:
        await self._send({"type": "http.response.start", "status": status, "headers": [*headers]})

    async def _write(self, content: bytes, *, last: bool = False) -> None:
        await self._send({"type": "http.response.body", "body": content, "more_body": not last})

    async def _send(self, message: Message) -> None:
        async with asyncio.timeout(limits.STALL_SECONDS):
            await self._raw_send(message)


async def _render(render: Callable[[], bytes], parts: Iterable[Piece | Result]) -> bytes:
    """Log-probabilities can make megabytes, so those of many tokens are written on another thread."""
    tokens = sum(len(part.logprobs or ()) + len(part.prompt_logprobs or ()) for part in parts)
    return await asyncio.to_thread(render) if tokens > _FEW_LOGPROBS else render()


def _events(writer: Writer, pieces: list[tuple[int, Piece]]) -> bytes:
    return b"".join(writer.events(index, piece) for index, piece in pieces)
