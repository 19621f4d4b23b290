"""What a model's name stands for: a path, a model of Ollama's, a name on the hub, or a short form of one of those."""

import os
import re
from typing import NamedTuple

from foredraft.checkpoints.catalog import downloaded_models, full_name, suggestion
from foredraft.checkpoints.files import is_gguf
from foredraft.checkpoints.ollama import OllamaModel, find_ollama
from foredraft.errors import ForedraftError

_HUB_NAME = re.compile(r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(/(?P<file>.+)|:(?P<tag>[\w.-]+))?", re.ASCII)
_HUB_URL = re.compile(
    r"(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/(?P<repository>[^/]+/[^/?#]+)"
    r"(?:/tree/main|(?:/(?:blob|resolve)/main)?(?P<file>/[^?#]+\.gguf))?/?(?:[?#].*)?"
)


class HubName(NamedTuple):
    repository: str
    file: str | None
    """One of its GGUF files."""
    tag: str | None
    """The quantisation of one of its GGUF files."""


def resolved(model: str | os.PathLike[str]) -> str | os.PathLike[str]:
    """The full name of a model. A path that exists always wins, and a short name must be that of a downloaded model."""
    if not isinstance(model, str) or os.path.exists(os.path.expanduser(model)):
        return model
    if own := find_ollama(model):
        return own.name
    if url := _HUB_URL.fullmatch(model):
        return url["repository"] + (url["file"] or "")
    if "/" in model:
        return model
    names = [each.name for each in downloaded_models()]
    if name := full_name(model, names):
        return name
    if is_gguf(model):
        return model
    pull = f", or get it with `ollama pull {model}`" if ":" in model else ""
    raise ForedraftError(
        f"There is no folder {model!r}, and `foredraft models` lists no such model; give a model's folder, or its hub "
        f"name as OWNER/NAME{pull}.{suggestion(model, names)}"
    )


def ollama_name(model: str | os.PathLike[str]) -> OllamaModel | None:
    return find_ollama(model) if isinstance(model, str) and not os.path.exists(model) else None


def hub_name(model: str | os.PathLike[str]) -> HubName | None:
    """OWNER/NAME, OWNER/NAME:TAG or OWNER/NAME/FILE.gguf, unless that is a path here."""
    if not isinstance(model, str) or os.path.exists(model) or not (found := _HUB_NAME.fullmatch(model)):
        return None
    if is_gguf(model) != bool(found["file"]) or (found["file"] and os.path.exists(found["repository"])):
        return None
    return HubName(*found.group("repository", "file", "tag"))
