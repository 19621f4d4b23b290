"""The models on this machine's disk: in the hub's cache and Ollama's, and what our own cache keeps of them."""

import os
from contextlib import suppress
from dataclasses import dataclass, field

from foredraft.checkpoints import hub
from foredraft.checkpoints.catalog import Downloaded, downloaded_models
from foredraft.checkpoints.files import gguf_parts
from foredraft.checkpoints.packed import PackedCopy, packed_copies
from foredraft.checkpoints.removal import Download
from foredraft.drafters.loading.kinds import open_drafter
from foredraft.drafters.loading.protocol import Target
from foredraft.errors import ForedraftError
from foredraft.models.naming import hub_name, ollama_name, resolved
from foredraft.models.source import ModelFiles, ModelSource
from foredraft.runtime.pairing import name_default_drafter
from foredraft.runtime.prefix_files import StoredPrefixes, stored_prefixes

Copy = PackedCopy | StoredPrefixes


@dataclass(frozen=True, kw_only=True)
class StoredModel(Downloaded):
    """A model that was not downloaded has no `files`."""

    packed: list[Copy] = field(default_factory=list)


def stored_models() -> list[StoredModel]:
    """List the downloaded models, and then the others of which our own cache keeps something."""
    models = [StoredModel(**vars(model)) for model in downloaded_models()]
    owners = {path.resolve(): model for model in models for path in model.files}
    copies: list[Copy] = [*packed_copies(), *stored_prefixes()]
    for copy in copies:
        if copy.source not in owners:
            name = copy.source.parent if copy.source.suffix == ".safetensors" else copy.source
            models.append(owners.setdefault(copy.source, StoredModel(name=str(name), files=[])))
        owners[copy.source].packed.append(copy)
    return models


def find_stored(name: str) -> tuple[list[Copy], Download | None]:
    """Return what a name stands for on disk. A repository's own name stands for all that the repository holds."""
    with suppress(ForedraftError):  # A folder that has been deleted may have left a copy.
        name = str(resolved(name))
    if ollama_name(name) or not (on_hub := hub_name(name)):
        path = name if ollama_name(name) else os.path.realpath(os.path.expanduser(name))
        return [copy for model in stored_models() if model.name == path for copy in model.packed], None
    if not (repository := dict(hub.cached_repositories()).get(on_hub.repository)):
        return [], None
    own = [model for model in stored_models() if model.repository == repository]
    if not (on_hub.file or on_hub.tag):
        return [copy for model in own for copy in model.packed], Download(repository)
    by_name = hub.snapshot_files(repository)
    file = on_hub.file or hub.cached_gguf(on_hub.repository, on_hub.tag)
    if not (files := [path for part in (gguf_parts(file) if file else ()) for path in by_name.get(part, ())]):
        return [], None
    return [copy for model in own if model.files == files for copy in model.packed], Download(repository, files)


def describe_drafter(model: StoredModel) -> str:
    """Say what `auto` would draft with, or why the model would not run. Nothing is downloaded."""
    with hub.offline():
        try:
            files = ModelFiles(model.name)
        except ForedraftError:
            return "none: the model is incomplete, or not in safetensors or GGUF"
        try:
            return name_default_drafter(Target(ModelSource(files))) or "lookup"
        except ForedraftError:
            with suppress(ForedraftError):
                return f"none: this is {open_drafter(model.name).kind}"
            return "none: the model is not supported"
