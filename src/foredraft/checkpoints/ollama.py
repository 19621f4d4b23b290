"""Finds the models that Ollama has downloaded. Its store is only ever read.

A model is a manifest at `manifests/HOST/NAMESPACE/MODEL/TAG`, which lists files in `blobs` by their kinds and hashes.
"""

import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from foredraft.checkpoints.files import read_json
from foredraft.data.text import read_text
from foredraft.errors import ForedraftError

_STORES = "~/.ollama/models", "/usr/share/ollama/.ollama/models"  # The second is that of its Linux service.
_OWN_REGISTRY = re.compile(r"^registry\.ollama\.ai/(library/)?")
_DIGEST = re.compile(r"sha256[:-]([0-9a-fA-F]{64})")
_SAMPLING = {"temperature", "top_p", "top_k", "min_p", "repeat_penalty"}


class OllamaModel(NamedTuple):
    name: str
    manifest: Path

    def weights(self) -> Path:
        """Its GGUF file."""
        blobs = self._blobs()
        if "adapter" in blobs:
            raise ForedraftError(f"{self.name} has an adapter in GGUF, which is not read; run the model without it.")
        if not ("model" in blobs and os.path.isfile(blobs["model"])):
            raise ForedraftError(f"Ollama has no GGUF file of {self.name} here; get one with `ollama pull`.")
        return blobs["model"]

    def sampling(self) -> dict[str, Any]:
        """The parameters of its Modelfile that are sampling defaults, under their names in generation_config.json."""
        given = read_json(path) if (path := self._blobs().get("params")) else {}
        return {key.replace("repeat_", "repetition_"): given[key] for key in given.keys() & _SAMPLING}

    def opening(self) -> list[dict[str, Any]]:
        """The system message and the other messages of its Modelfile."""
        blobs = self._blobs()
        system = [{"role": "system", "content": read_text(blobs["system"])}] if "system" in blobs else []
        try:
            others = json.loads(read_text(blobs["messages"])) if "messages" in blobs else []
            return system + [{"role": each["role"], "content": each["content"]} for each in others]
        except (ValueError, LookupError, TypeError, RecursionError):
            raise self._damaged() from None

    def _blobs(self) -> dict[str, Path]:
        blobs, layers = {}, read_json(self.manifest).get("layers") or []
        for layer in layers if isinstance(layers, list) else [None]:
            match layer:
                case {"mediaType": str(kind), "digest": str(digest)} if found := _DIGEST.fullmatch(digest):
                    blobs[kind.rpartition(".")[2]] = self.manifest.parents[4] / "blobs" / f"sha256-{found[1]}"
                case _:
                    raise self._damaged()
        return blobs

    def _damaged(self) -> ForedraftError:
        return ForedraftError(f"Ollama's files of {self.name} are damaged; get them again with `ollama pull`.")


def ollama_models() -> list[OllamaModel]:
    """Each has the name that `ollama list` shows."""
    models: dict[str, OllamaModel] = {}
    for store in [own] if (own := os.environ.get("OLLAMA_MODELS")) else _STORES:
        manifests = Path(store, "manifests").expanduser()
        with suppress(OSError):
            for path in sorted(filter(Path.is_file, manifests.glob("*/*/*/[!.]*"))):
                name = _OWN_REGISTRY.sub("", f"{path.parent.relative_to(manifests)}:{path.name}")
                models.setdefault(name, OllamaModel(name, path))
    return list(models.values())


def find_ollama(name: str) -> OllamaModel | None:
    wanted = _OWN_REGISTRY.sub("", name.lower())
    return next((each for each in ollama_models() if each.name.lower() in (wanted, f"{wanted}:latest")), None)
