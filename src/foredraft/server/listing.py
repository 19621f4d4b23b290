"""The routes that list and describe models, in the forms of OpenAI, Anthropic and Ollama."""

import math
from collections.abc import Mapping
from importlib.metadata import version
from typing import NamedTuple, Protocol

from fastapi import APIRouter, Request, Response

from foredraft.server.errors import ApiError, json_response
from foredraft.server.json_body import peek
from foredraft.server.protocols.fields import Json
from foredraft.server.protocols.ollama_lines import timestamp

_OLLAMA_VERSION = "0.12.0"  # Clients compare this with the release of Ollama that brought a feature of its protocol.
_NOT_SERVED = {
    **dict.fromkeys(("embed", "embeddings"), "Embeddings are not served; use another server for them."),
    **dict.fromkeys(
        ("pull", "push", "create", "copy", "delete"),
        "A request cannot download or change models; use `foredraft pull` and `rm`, or Ollama's own commands.",
    ),
}


class Listed(NamedTuple):
    name: str
    card: Json
    """As from `model_card`."""
    facts: Json | None = None
    """The context and the method of a model that is loaded. The other fields are for such a model too."""
    planned_bytes: Mapping[str, int] = {}
    expires: float = math.inf


class Listing(Protocol):
    async def models(self) -> list[Listed]: ...

    async def find(self, asked: str) -> str:
        """The listed name for the one that a request has given. Raises an `ApiError` if there is none."""


def listing_routes(listing: Listing) -> APIRouter:
    routes = APIRouter()

    async def named(name: str) -> Listed:
        found = await listing.find(name)
        for model in await listing.models():
            if model.name == found:
                return model
        raise ApiError(404, "That model cannot run; `foredraft models` says why.", code="model_not_found")

    @routes.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": list(map(_entry, await listing.models())), "has_more": False})

    @routes.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        return json_response(_entry(await named(name)) | ({"id": name} if name else {}))

    @routes.get("/api/version")
    async def ollama_version() -> Response:
        return json_response({"version": _OLLAMA_VERSION, "foredraft": version("foredraft")})

    @routes.get("/api/tags")
    async def tags() -> Response:
        return json_response({"models": list(map(_tag, await listing.models()))})

    @routes.get("/api/ps")
    async def running() -> Response:
        return json_response({"models": [_running(each, each.facts) for each in await listing.models() if each.facts]})

    @routes.post("/api/show", include_in_schema=False)
    async def show(request: Request) -> Response:
        match peek(await request.body(), request.app.state.settings):
            case {"model": str(name)} | {"name": str(name)}:
                return json_response(_shown(await named(name)))
        raise ApiError(400, "The body must name a model.", param="model")

    async def not_served(request: Request) -> Response:
        raise ApiError(501, _NOT_SERVED[request.url.path.rpartition("/")[2]])

    for name in _NOT_SERVED:
        routes.add_api_route(f"/api/{name}", not_served, methods=["POST", "DELETE"], include_in_schema=False)
    return routes


def _entry(model: Listed) -> Json:
    created = int(model.card["modified"])
    names = {"id": model.name, "display_name": model.name, "object": "model", "type": "model", "owned_by": "foredraft"}
    facts = model.facts or {"max_model_len": model.card["context"], "method": None, "smc": False}
    return names | {"created": created, "created_at": timestamp(created)} | facts


def _tag(model: Listed) -> Json:
    card = model.card
    described = {
        key: value for key, value in _shown(model).items() if key in ("modified_at", "details", "capabilities")
    }
    return {"name": model.name, "model": model.name, "size": card["bytes"], "digest": card["digest"]} | described


def _running(model: Listed, facts: Json) -> Json:
    return _tag(model) | {
        "size": sum(model.planned_bytes.values()),
        "size_vram": sum(size for device, size in model.planned_bytes.items() if device != "cpu"),
        "expires_at": timestamp(model.expires),
        "context_length": facts["max_model_len"],
    }


def _shown(model: Listed) -> Json:
    card, family, count = model.card, model.card["family"], model.card["parameters"]
    return {
        "modified_at": timestamp(card["modified"]),
        "template": card["template"],
        "parameters": "\n".join(
            f"{key.replace('repetition', 'repeat')} {value}" for key, value in card["sampling"].items()
        ),
        "details": {
            "parent_model": "",
            "format": card["format"],
            "family": family,
            "families": [family],
            "parameter_size": f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.2f}M",
            "quantization_level": card["quantization"],
        },
        "model_info": {
            "general.architecture": family,
            "general.parameter_count": count,
            f"{family}.context_length": _entry(model)["max_model_len"],
            f"{family}.embedding_length": card["hidden_size"],
        },
        "capabilities": ["completion", *(name for name in ("tools", "thinking") if card[name])],
    }
