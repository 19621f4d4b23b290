"""Middleware that checks a request's API key, its host and the size of its body before it is parsed."""

import asyncio
import secrets
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from foredraft.server import settings as limits
from foredraft.server.errors import ApiError
from foredraft.server.settings import MAX_OPEN_BODIES, ServerSettings, is_loopback

BODY_BYTES = "foredraft.body_bytes"
"""The key of the body's size in the scope of a request."""
LOAD_TIME = "x-foredraft-load-microseconds"
"""In this header, a server of several models tells a worker how long the request has waited for it."""

_SMALL_BODY_BYTES = 1 << 16
_CLOSE = {"Connection": "close"}  # The rest of a refused body will not be read.


class AccessMiddleware:
    """Refuses a request, or passes it on with its body read. The paths in `open_paths` need no key."""

    def __init__(self, app: ASGIApp, settings: ServerSettings, open_paths: frozenset[str]) -> None:
        self._app = app
        self._settings = settings
        self._open_paths = open_paths
        self._open_bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request, unread = Request(scope, receive), list[Message]()

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        with self._counted(bytearray()) as body:
            try:
                self._check_host(request.headers)
                if scope["path"] not in self._open_paths:
                    self._check_key(request.headers)
                if request.method == "POST":
                    self._check_type(request.headers)
                    await self._read(request, body)
                    unread.append({"type": "http.request", "body": bytes(body)})
            except ApiError as error:
                return await error.response()(scope, receive, send)
            except ClientDisconnect:
                return None
            await self._app({**scope, BODY_BYTES: len(body)}, replay, send)

    @contextmanager
    def _counted(self, body: bytearray) -> Iterator[bytearray]:
        """`_read` counts a body's bytes as they arrive, and they count until the request ends."""
        try:
            yield body
        finally:
            self._open_bytes -= len(body)

    def _check_host(self, headers: Headers) -> None:
        """Any site can point its own name at this machine, and its pages could then use a server that has no key."""
        settings, origin = self._settings, headers.get("origin")
        is_browser = origin is not None or headers.get("user-agent", "").startswith("Mozilla/")
        if not is_browser or settings.api_key is not None or not is_loopback(settings.host):
            return
        host, allowed = _host_name("//" + headers.get("host", "")), settings.allowed_origins
        if not (is_loopback(host) or {"*", origin} & set(allowed) or host in map(_host_name, allowed)):
            message = (
                f"A browser may not reach this server as {host!r:.200}; add that with --allow-origin, or set --api-key."
            )
            raise ApiError(403, message, code="host_not_allowed", headers=_CLOSE)

    def _check_key(self, headers: Headers) -> None:
        if (key := self._settings.api_key) is None:
            return
        if not any(secrets.compare_digest(each.encode(), key.encode()) for each in offered_keys(headers)):
            message = "The API key is missing or wrong; send 'Authorization: Bearer KEY' or 'X-Api-Key: KEY'."
            raise ApiError(401, message, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})

    @staticmethod
    def _check_type(headers: Headers) -> None:
        """Accept any content type, as `curl -d` needs, except from browsers: a form can be posted without CORS."""
        is_json = headers.get("content-type", "").partition(";")[0].strip().lower() == "application/json"
        if "origin" in headers and not is_json:
            raise ApiError(415, "A browser must send 'Content-Type: application/json'.")

    async def _read(self, request: Request, body: bytearray) -> None:
        most = self._settings.max_body_bytes
        too_large = ApiError(413, f"The body has more than {most} bytes (--max-body-bytes); send less.", headers=_CLOSE)
        if (declared := request.headers.get("content-length", "")).isdecimal() and float(declared) > most:
            raise too_large
        try:
            async with asyncio.timeout(limits.STALL_SECONDS):
                async for part in request.stream():
                    body += part
                    self._open_bytes += len(part)
                    if len(body) > most:
                        raise too_large
                    if self._open_bytes > MAX_OPEN_BODIES * most and len(body) > _SMALL_BODY_BYTES:
                        message = "Too many large requests are open; try again shortly."
                        raise ApiError(429, message, code="queue_full", headers=_CLOSE | {"Retry-After": "1"})
        except TimeoutError:
            raise ApiError(408, "The body took too long to arrive; send it again.", headers=_CLOSE) from None


def offered_keys(headers: Headers) -> tuple[str, str]:
    """A request's bearer token and its `X-Api-Key`, each of which may be empty."""
    scheme, _, given = headers.get("authorization", "").partition(" ")
    return given.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")


def origin_of(connection: Scope) -> tuple[str | None, str]:
    """The sender's address. Behind a proxy that is the proxy's own, and the second is that of its client."""
    address, _ = connection.get("client") or (None, None)
    return address, ",".join(Headers(scope=connection).getlist("x-forwarded-for")).rpartition(",")[2].strip()


async def while_connected(work: Coroutine[Any, Any, None], receive: Receive) -> None:
    """Run `work` for a request whose body has been read, and cancel it if the client disconnects."""

    async def disconnection() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    tasks = [asyncio.create_task(work), asyncio.create_task(disconnection())]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


def _host_name(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return url
