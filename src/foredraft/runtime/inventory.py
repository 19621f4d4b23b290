"""The models on this machine's disk: in the hub's shared cache, and as packed copies in our own."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from foredraft.checkpoints import hub
from foredraft.checkpoints.files import ADAPTER_CONFIG, CONFIG, first_parts, gguf_models, gguf_parts, is_gguf
from foredraft.checkpoints.gguf.choice import tag_of
from foredraft.checkpoints.packed import PackedCopy, packed_copies
from foredraft.checkpoints.removal import Download
from foredraft.drafters.loading.kinds import open_drafter
from foredraft.drafters.loading.protocol import Target
from foredraft.errors import ForedraftError
from foredraft.models.source import ModelFiles, ModelSource, hub_name
from foredraft.runtime.pairing import name_default_drafter


@dataclass(frozen=True, kw_only=True)
class StoredModel:
    name: str
    """What to give as the model."""
    files: list[Path]
    """Its files in the hub's cache, which are mostly links. A model from elsewhere has none."""
    repository: Path | None = None
    """The folder in the hub's cache that holds those files."""
    packed: list[PackedCopy] = field(default_factory=list)

    @property
    def nbytes(self) -> int:
        return sum(path.stat().st_size for path in {path.resolve() for path in self.files})


def stored_models() -> list[StoredModel]:
    """List the models of the hub's cache, and then the others that have a packed copy."""
    models = [model for name, folder in hub.cached_repositories() for model in _models_of(name, folder)]
    owners = {path.resolve(): model for model in models for path in model.files}
    for copy in packed_copies():
        if copy.source not in owners:
            name = copy.source.parent if copy.source.suffix == ".safetensors" else copy.source
            models.append(owners.setdefault(copy.source, StoredModel(name=str(name), files=[])))
        owners[copy.source].packed.append(copy)
    return models


def find_stored(name: str) -> tuple[list[PackedCopy], Download | None]:
    """Return what a name stands for on disk. A repository's own name stands for all that the repository holds."""
    if not (on_hub := hub_name(name)):
        path = os.path.realpath(os.path.expanduser(name))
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


def _models_of(name: str, repository: Path) -> Iterator[StoredModel]:
    by_name = hub.snapshot_files(repository)
    for file in first_parts(by_name):
        is_tagged = tag_of(file) and hub.cached_gguf(name, tag_of(file)) == file
        yield StoredModel(
            name=f"{name}:{tag_of(file)}" if is_tagged else f"{name}/{file}",
            files=[path for part in gguf_parts(file) for path in by_name.get(part, ())],
            repository=repository,
        )
    if not gguf_models(by_name) and by_name.keys() & {CONFIG, ADAPTER_CONFIG}:
        files = [path for file, paths in by_name.items() if not is_gguf(file) for path in paths]
        yield StoredModel(name=name, files=files, repository=repository)
