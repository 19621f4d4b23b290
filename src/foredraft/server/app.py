"""The application that serves one loaded model."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from fastapi import APIRouter, FastAPI, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from foredraft.runtime.core import Runtime
from foredraft.server.base import base_app
from foredraft.server.errors import OllamaErrorBody, json_response
from foredraft.server.exchange import Exchange
from foredraft.server.json_body import JsonRoute
from foredraft.server.protocols.bodies import ChatBody, CompletionBody
from foredraft.server.protocols.completions import CompletionWriter
from foredraft.server.protocols.messages import MessagesWriter
from foredraft.server.protocols.messages_body import MessagesBody
from foredraft.server.protocols.ollama import ollama_writer
from foredraft.server.protocols.ollama_body import OllamaChatBody, OllamaGenerateBody
from foredraft.server.protocols.ollama_lines import without_reply
from foredraft.server.protocols.responses import overflow_stream, responses_writer
from foredraft.server.protocols.responses_body import ResponsesBody
from foredraft.server.protocols.tokens import DetokenizeBody, TokenizeBody
from foredraft.server.service import Service
from foredraft.server.settings import ServerSettings

_REPLY: dict[int | str, dict[str, Any]] = {"200": {"content": {"text/event-stream": {}}}}
_OLLAMA_REPLY: dict[int | str, dict[str, Any]] = {
    "200": {"content": {"application/x-ndjson": {}}},
    **{status: {"model": OllamaErrorBody} for status in ("4XX", "503")},
}


def make_app(runtime: Runtime, settings: ServerSettings, replica: str = "0", *, is_awaited: bool = False) -> FastAPI:
    """Build the application around a loaded model. `replica` labels its metrics and its health report.

    `is_awaited` says that a request is waiting already. What only grammars need is then left to the first of those.
    """
    if not is_awaited:
        runtime.grammars.warm_up()
    service = Service(runtime, settings, replica)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        service.close()

    app = base_app(settings, service, lifespan)
    app.state.service, app.state.runner = service, service.runner
    app.include_router(_post_routes(service))

    @app.get("/health")
    async def health() -> Response:
        failure = service.runner.trouble()
        return failure.response() if failure else json_response({"status": "ok", "replica": replica})

    @app.get("/metrics", response_class=Response, responses={"200": {"content": {"text/plain": {}}}})
    async def metrics() -> Response:
        return Response(service.metrics.render(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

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

    def answer_ollama(model: str, request: ChatBody | CompletionBody | None, *, is_chat: bool) -> Response:
        if request:
            return Exchange(service, request, partial(ollama_writer, model, is_chat=is_chat))
        service.check_name(model)
        return json_response(without_reply(model, "load", is_chat=is_chat))

    @routes.post("/api/chat", responses=_OLLAMA_REPLY)
    def ollama_chat(body: OllamaChatBody) -> Response:
        return answer_ollama(body.model, body.as_request(), is_chat=True)

    @routes.post("/api/generate", responses=_OLLAMA_REPLY)
    def ollama_generate(body: OllamaGenerateBody) -> Response:
        return answer_ollama(body.model, body.as_request(has_template=service.has_chat_template), is_chat=False)

    @routes.post("/tokenize")
    def tokenize(body: TokenizeBody) -> Response:
        service.check_name(body.model)
        return json_response(encoder.tokenize(body))

    @routes.post("/detokenize")
    def detokenize(body: DetokenizeBody) -> Response:
        service.check_name(body.model)
        return json_response(encoder.detokenize(body.tokens))

    return routes
