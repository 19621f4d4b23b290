"""Errors and JSON responses. An error has the fields that OpenAI's clients read, and those that Anthropic's do."""

import json
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from foredraft.errors import ForedraftError
from foredraft.server.log import NOTES, refusal_note

CONTEXT_EXCEEDED = "context_length_exceeded"

_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 429: "rate_limit_error"}


class ErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorBody(BaseModel):
    type: str
    error: ErrorDetail


class OllamaErrorBody(BaseModel):
    error: str


class ApiError(ForedraftError):
    """An error with an HTTP status. `param` names the field of the request that caused it."""

    def __init__(
        self,
        status: int,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.code = status, code
        self.headers = headers
        kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
        self.fields: dict[str, Any] = {"error": {"message": message, "type": kind, "param": param, "code": code}}
        self.body = {"type": "error", **self.fields}

    def response(self) -> Response:
        return _Refusal(self)

    @property
    def note(self) -> str:
        return refusal_note(self.status, str(self), self.code)


class _Refusal(Response):
    """Ollama's clients read an error as one string."""

    def __init__(self, error: ApiError) -> None:
        super().__init__(status_code=error.status)
        self._error = error

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        error = self._error
        scope[NOTES].append(error.note)
        body = {"error": str(error)} if scope["path"].startswith("/api/") else error.body
        await json_response(body, error.status, error.headers)(scope, receive, send)


def too_long(tokens: int, context: int, *, counted_all: bool = True) -> ApiError:
    """Agents compact when they see Anthropic's words for this error, or OpenAI's, so it has both."""
    message = (
        f"prompt is too long: {tokens} tokens > {context - 1} maximum{'' if counted_all else ' (counting ended there)'}"
        f". This model's maximum context length is {context} tokens, with the reply; shorten the prompt."
    )
    return ApiError(400, message, code=CONTEXT_EXCEEDED)


def as_api_error(error: BaseException) -> ApiError:
    """Turn a `ForedraftError` into status 400, and any other error into 500, whose details stay in the log."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, ForedraftError):
        return ApiError(400, str(error))
    return ApiError(500, "The server failed on this request; its log says why.")


def to_json(value: Any) -> bytes:
    """Encode as ASCII, since a request can hold a lone surrogate, and some clients take U+2028 for a line end."""
    return json.dumps(value, separators=(",", ":"), allow_nan=False).encode()


def json_response(value: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(to_json(value), status, headers, media_type="application/json")
