"""The FastAPI application: its routes, its middleware and its error handlers."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.exceptions import HTTPException

from foredraft.runtime.core import Runtime
from foredraft.server.errors import ApiError, ErrorBody, json_response
from foredraft.server.exchange import Exchange
from foredraft.server.json_body import JsonRoute
from foredraft.server.middleware import AccessMiddleware
from foredraft.server.protocols.bodies import ChatBody, CompletionBody
from foredraft.server.protocols.completions import CompletionWriter
from foredraft.server.protocols.messages import MessagesWriter
from foredraft.server.protocols.messages_body import MessagesBody
from foredraft.server.protocols.responses import overflow_stream, responses_writer
from foredraft.server.protocols.responses_body import ResponsesBody
from foredraft.server.protocols.tokens import DetokenizeBody, TokenizeBody
from foredraft.server.service import Service
from foredraft.server.settings import ServerSettings

_PAGE = {
    "/": ("index.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    **{f"/{path.name}": (path.name, "text/javascript") for path in Path(__file__).with_name("page").glob("*.js")},
}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
}
_ERRORS: dict[int | str, dict[str, Any]] = {"4XX": {"model": ErrorBody}, "503": {"model": ErrorBody}}
_REPLY: dict[int | str, dict[str, Any]] = {"200": {"content": {"text/event-stream": {}}}}


def make_app(runtime: Runtime, settings: ServerSettings, replica: str = "0") -> FastAPI:
    """Build the application around a loaded model. `replica` labels its metrics and its health report."""
    service = Service(runtime, settings, replica)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        service.close()

    # FastAPI's own documentation pages would load scripts from elsewhere.
    about = {"title": "foredraft", "version": version("foredraft"), "docs_url": None, "redoc_url": None}
    app = FastAPI(lifespan=lifespan, responses=_ERRORS, **about)  # type: ignore[arg-type]
    app.state.service = service
    app.include_router(_post_routes(service))

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": service.models(), "has_more": False})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        service.check_name(name)
        return json_response(service.models()[0] | {"id": name or service.name})

    @app.get("/v1/responses", include_in_schema=False)
    async def websocket() -> Response:
        """Codex tries a WebSocket first, and turns to HTTP at once only if it gets this status."""
        raise ApiError(426, "WebSockets are not served; send a POST request.")

    @app.get("/health")
    async def health() -> Response:
        failure = service.runner.trouble()
        return failure.response() if failure else json_response({"status": "ok", "replica": replica})

    @app.get("/metrics", response_class=Response, responses={"200": {"content": {"text/plain": {}}}})
    async def metrics() -> Response:
        return Response(service.metrics.render(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    for path, (name, media_type) in _PAGE.items():
        app.get(path, include_in_schema=False)(_file(name, media_type))
    for kind in (ApiError, HTTPException):
        app.add_exception_handler(kind, _refusal)
    app.add_middleware(AccessMiddleware, settings=settings, open_paths=frozenset({"/health", *_PAGE}))
    if settings.allowed_origins:  # CORS goes outside that, because a browser's preflight request has no key.
        app.add_middleware(
            CORSMiddleware, allow_origins=settings.allowed_origins, allow_methods=["GET", "POST"], allow_headers=["*"]
        )
    return app


def _post_routes(service: Service) -> APIRouter:
    routes, encoder = APIRouter(route_class=JsonRoute), service.encoder
    thinks = "enable_thinking" in service.settings.chat_template_kwargs

    @routes.post("/v1/chat/completions", responses=_REPLY)
    def chat_completions(body: ChatBody) -> Response:
        return Exchange(service, body, partial(CompletionWriter, body))

    @routes.post("/v1/completions", responses=_REPLY)
    def completions(body: CompletionBody) -> Response:
        return Exchange(service, body, partial(CompletionWriter, body))

    @routes.post("/v1/responses", responses=_REPLY)
    def responses(body: ResponsesBody) -> Response:
        return Exchange(service, body.as_chat(), partial(responses_writer, body), partial(overflow_stream, body))

    @routes.post("/v1/messages", responses=_REPLY)
    def messages(body: MessagesBody) -> Response:
        return Exchange(service, body.as_chat(thinks=thinks), MessagesWriter)

    @routes.post("/v1/messages/count_tokens")
    def count_tokens(body: MessagesBody) -> Response:
        service.check_name(body.model)
        return json_response({"input_tokens": len(encoder.count(body.as_chat(thinks=thinks)))})

    @routes.post("/tokenize")
    def tokenize(body: TokenizeBody) -> Response:
        service.check_name(body.model)
        return json_response(encoder.tokenize(body))

    @routes.post("/detokenize")
    def detokenize(body: DetokenizeBody) -> Response:
        service.check_name(body.model)
        return json_response(encoder.detokenize(body.tokens))

    return routes


def _file(name: str, media_type: str) -> Callable[[], Response]:
    content = (Path(__file__).with_name("page") / name).read_bytes()
    return lambda: Response(content, headers=_PAGE_HEADERS, media_type=media_type)


async def _refusal(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        message = f"{error.detail}: {request.method} {request.scope['path']:.200}; /openapi.json describes the routes."
        error = ApiError(error.status_code, message, headers=error.headers)
    assert isinstance(error, ApiError)
    return error.response()
