"""What every FastAPI application of the server has: the lists of models, the page, middleware and error handlers."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from importlib.metadata import version
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from starlette.exceptions import HTTPException

from foredraft.errors import ForedraftError
from foredraft.server.errors import ApiError, ErrorBody, as_api_error
from foredraft.server.listing import Listing, listing_routes
from foredraft.server.log import LogMiddleware
from foredraft.server.middleware import AccessMiddleware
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


def base_app(
    settings: ServerSettings, listing: Listing, lifespan: Callable[[FastAPI], AbstractAsyncContextManager[None]]
) -> FastAPI:
    # FastAPI's own documentation pages would load scripts from elsewhere.
    about = {"title": "foredraft", "version": version("foredraft"), "docs_url": None, "redoc_url": None}
    app = FastAPI(lifespan=lifespan, responses=_ERRORS, **about)  # type: ignore[arg-type]
    app.state.settings = settings
    app.include_router(listing_routes(listing))

    @app.get("/v1/responses", include_in_schema=False)
    async def websocket() -> Response:
        """Codex tries a WebSocket first, and turns to HTTP at once only if it gets this status."""
        raise ApiError(426, "WebSockets are not served; send a POST request.")

    for path, (name, media_type) in _PAGE.items():  # Ollama's own command looks for a server with HEAD.
        app.add_api_route(path, _file(name, media_type), methods=["GET", "HEAD"], include_in_schema=False)
    for kind in (ForedraftError, HTTPException):
        app.add_exception_handler(kind, _refusal)
    app.add_middleware(AccessMiddleware, settings=settings, open_paths=frozenset({"/health", *_PAGE}))
    if settings.allowed_origins:  # CORS goes outside that, because a browser's preflight request has no key.
        app.add_middleware(
            CORSMiddleware, allow_origins=settings.allowed_origins, allow_methods=["GET", "POST"], allow_headers=["*"]
        )
    app.add_middleware(LogMiddleware, model=settings.names[0] if settings.names else "")
    return app


def _file(name: str, media_type: str) -> Callable[[], Response]:
    content = (Path(__file__).with_name("page") / name).read_bytes()
    return lambda: Response(content, headers=_PAGE_HEADERS, media_type=media_type)


async def _refusal(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        message = f"{error.detail}: {request.method} {request.scope['path']:.200}; /openapi.json describes the routes."
        error = ApiError(error.status_code, message, headers=error.headers)
    return as_api_error(error).response()
