"""Middleware that checks a request's API key and the limits on its body before it is parsed."""

import asyncio
import secrets

import numpy as np
from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from foredraft.server import settings as limits
from foredraft.server.errors import ApiError
from foredraft.server.settings import MAX_NESTING, ServerSettings

_CLOSE = {"Connection": "close"}  # The rest of a refused body will not be read.


class Guard:
    """Refuses a request, or passes it on with its body read. The paths in `open_paths` need no key."""

    def __init__(self, app: ASGIApp, settings: ServerSettings, open_paths: frozenset[str]) -> None:
        self._app = app
        self._settings = settings
        self._open_paths = open_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request, unread = Request(scope, receive), []
        try:
            if scope["path"] not in self._open_paths:
                self._check_key(request.headers)
            if request.method == "POST":
                self._check_type(MutableHeaders(scope=scope))
                unread.append({"type": "http.request", "body": await self._read(request)})
        except ApiError as error:
            return await error.response()(scope, receive, send)
        except ClientDisconnect:
            return None

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        await self._app(scope, replay, send)

    def _check_key(self, headers: Headers) -> None:
        if (key := self._settings.api_key) is None:
            return
        scheme, _, given = headers.get("authorization", "").partition(" ")
        if not (secrets.compare_digest(given.strip().encode(), key.encode()) and scheme.lower() == "bearer"):
            message = "The API key is missing or wrong; send the header 'Authorization: Bearer KEY'."
            raise ApiError(401, message, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})

    @staticmethod
    def _check_type(headers: MutableHeaders) -> None:
        """Accept any content type, as `curl -d` needs, except from browsers: a form can be posted without CORS."""
        if headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            if "origin" in headers:
                raise ApiError(415, "A browser must send 'Content-Type: application/json'.")
            headers["content-type"] = "application/json"

    async def _read(self, request: Request) -> bytes:
        most, body = self._settings.max_body_bytes, bytearray()
        too_large = ApiError(413, f"The body has more than {most} bytes (--max-body-bytes); send less.", headers=_CLOSE)
        if (declared := request.headers.get("content-length", "")).isdecimal() and float(declared) > most:
            raise too_large
        try:
            async with asyncio.timeout(limits.STALL_SECONDS):
                async for part in request.stream():
                    body += part
                    if len(body) > most:
                        raise too_large
        except TimeoutError:
            raise ApiError(408, "The body took too long to arrive; send it again.", headers=_CLOSE) from None
        if b"\0" in body[:4]:  # Python's parser would accept this, but `nesting` would miscount it.
            raise ApiError(400, "The body is UTF-16 or UTF-32; send it as UTF-8.")
        if nesting(bytes(body)) > MAX_NESTING:
            raise ApiError(400, f"The JSON is nested more than {MAX_NESTING} deep; flatten it.")
        return bytes(body)


def nesting(text: bytes) -> int:
    """Return the greatest depth of brackets in JSON text, ignoring those in strings."""
    codes = np.frombuffer(text.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    bare = codes[~np.logical_xor.accumulate(codes == ord('"'))] | 0x20  # Setting this bit turns [] into {}.
    opens = bare[(bare == ord("{")) | (bare == ord("}"))] == ord("{")
    return int(np.where(opens, 1, -1).cumsum().max(initial=0))
