"""The application of a server with several models. It passes each request to the process of the model that it names."""

import asyncio
import json
import time
from collections.abc import Sequence
from contextlib import suppress

import httpcore
from fastapi import FastAPI, Request, Response
from starlette.types import Message, Receive, Scope, Send

from foredraft.server import settings as limits
from foredraft.server.base import base_app
from foredraft.server.errors import ApiError, json_response
from foredraft.server.json_body import Workers, peek
from foredraft.server.log import NOTES
from foredraft.server.middleware import LOAD_TIME, origin_of, while_connected
from foredraft.server.pool import Pool
from foredraft.server.protocols.ollama_lines import without_reply
from foredraft.server.settings import ServerSettings, parse_keep_alive
from foredraft.server.shelf import Shelf
from foredraft.server.worker import BROKEN, Worker

_ROUTES = (
    *("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages", "/v1/messages/count_tokens"),
    *("/tokenize", "/detokenize", "/api/chat", "/api/generate"),
)
_CREDENTIALS = ("authorization", "x-api-key")  # These tell callers apart. A worker needs no other header.
_OWN_HEADERS = (b"date", b"server", b"transfer-encoding", b"connection")
_CHECK_SECONDS = 30


def make_front(pool: Pool, shelf: Shelf, settings: ServerSettings) -> FastAPI:
    app, parsers = base_app(settings, shelf, lambda _: pool.running()), Workers()
    app.state.runner = pool

    async def forward(request: Request) -> Response:
        content = await request.body()
        body = await parsers.run(len(content), peek, content, settings)
        if not (isinstance(body, dict) and isinstance(asked := body.get("model") or "", str)):
            raise ApiError(400, "The body must be a JSON object, with the name of a model.", param="model")
        keep_alive, name = parse_keep_alive(body.get("keep_alive")), await shelf.find(asked)
        if (
            keep_alive == 0
            and request.url.path.startswith("/api/")
            and not (body.get("messages") or body.get("prompt"))
        ):
            pool.retire(name)
            return json_response(without_reply(asked, "unload", is_chat=request.url.path == "/api/chat"))
        return _Forwarded(pool, name, keep_alive, request, content)

    for path in _ROUTES:
        app.post(path, description="A server with one model describes the fields.")(forward)

    @app.get("/health")
    async def health() -> Response:
        return json_response({"status": "ok"})

    @app.get("/metrics", response_class=Response)
    async def metrics() -> Response:
        responses = await asyncio.gather(*(worker.get("/metrics") for worker in list(pool.loaded.values())))
        return Response(_merged([*filter(None, responses)]), media_type="text/plain; version=0.0.4")

    return app


class _Forwarded(Response):
    """A worker's response, passed on as it comes. If the client leaves, so does the connection to the worker."""

    def __init__(self, pool: Pool, name: str, keep_alive: float | None, request: Request, content: bytes) -> None:
        super().__init__()
        self._pool, self._name, self._keep_alive, self._content = pool, name, keep_alive, content
        self._sent = {key: value.encode("latin-1") for key in _CREDENTIALS if (value := request.headers.get(key))}
        self._sent["x-forwarded-for"] = json.dumps(origin_of(request.scope)).replace(",", " ").encode()
        self._has_begun = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def timed_send(message: Message) -> None:
            async with asyncio.timeout(limits.STALL_SECONDS):
                await send(message)

        async def answer() -> None:
            try:
                await self._forward(scope["path"], timed_send)
            except ApiError as error:
                scope[NOTES].append(self._name)
                if self._has_begun:  # The stream is cut off, which every client takes for an error.
                    scope[NOTES].append(error.note)
                else:
                    await error.response()(scope, receive, timed_send)

        await while_connected(answer(), receive)

    async def _forward(self, path: str, send: Send) -> None:
        arrived = time.perf_counter()
        async with self._pool.use(self._name, self._keep_alive) as worker:
            headers = self._sent | {LOAD_TIME: b"%d" % (1e6 * (time.perf_counter() - arrived))}
            checking = asyncio.create_task(self._keep_checking(worker))
            try:
                async with worker.request("POST", path, headers, self._content) as response:
                    if response.status == 503:
                        await self._check(worker)
                    await self._relay(response, send)
            except BROKEN:
                await self._check(worker)
                raise ApiError(503, "The model's process has ended; send the request again to load it anew.") from None
            finally:
                checking.cancel()

    async def _relay(self, response: httpcore.Response, send: Send) -> None:
        headers = [(key, value) for key, value in response.headers if key.lower() not in _OWN_HEADERS]
        with suppress(OSError):  # The client has gone, or has stopped reading.
            self._has_begun = True
            await send({"type": "http.response.start", "status": response.status, "headers": headers})
            async for part in response.aiter_stream():
                await send({"type": "http.response.body", "body": part, "more_body": True})
            await send({"type": "http.response.body"})

    async def _keep_checking(self, worker: Worker) -> None:
        while True:
            await asyncio.sleep(_CHECK_SECONDS)
            await self._check(worker)

    async def _check(self, worker: Worker) -> None:
        """End a worker whose engine has died or is stuck, so that the next request loads the model again."""
        if not await worker.get("/health"):
            self._pool.discard(worker)


def _merged(texts: Sequence[str]) -> str:
    """Prometheus wants all series of one metric together. Those of the workers' processes have no labels, and go."""
    metrics: dict[str, dict[str, None]] = {}
    for text in texts:
        for block in f"\n{text}".split("\n# HELP ")[1:]:
            if (name := block.partition(" ")[0]).startswith("foredraft_"):
                metrics.setdefault(name, {}).update(dict.fromkeys(f"# HELP {block}".splitlines()))
    return "".join(f"{line}\n" for lines in metrics.values() for line in lines)
