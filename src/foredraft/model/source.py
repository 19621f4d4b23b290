"""Where a model comes from: a folder or a name on the hub."""

import copy
import os
import re
from pathlib import Path

from foredraft.errors import ForedraftError
from foredraft.model import hub
from foredraft.model.checkpoint import Checkpoint
from foredraft.model.config import parse_config
from foredraft.model.files import (
    CONFIG,
    GENERATION_CONFIG,
    WEIGHTS,
    check_layout,
    is_trained_drafter,
    list_folder,
    read_json,
    weight_files,
)
from foredraft.params import Quantization

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


class ModelFiles:
    """Only the small files have been fetched; `weight_paths` gets the rest."""

    def __init__(self, name_or_folder: str | os.PathLike[str]) -> None:
        if not isinstance(name_or_folder, str | os.PathLike) or not os.fspath(name_or_folder):
            raise ForedraftError(f"A model must be a hub name or a folder, not {name_or_folder!r}.")
        self.name = os.fspath(name_or_folder)
        on_hub = _is_hub_name(name_or_folder)
        self.folder, self.names = hub.fetch_small_files(self.name) if on_hub else _open_folder(self.name)
        self.json = read_json(self.folder / CONFIG)
        self._repository = (self.name, self.folder) if on_hub else None

    def part(self, subfolder: str) -> "ModelFiles":
        """A model that is kept inside this one's folder."""
        if self._repository is None:
            return ModelFiles(self.folder / subfolder)
        part = copy.copy(self)
        part.name, part.folder = f"{self.name}/{subfolder}", self.folder / subfolder
        part.names, part.json = {CONFIG, WEIGHTS}, read_json(part.folder / CONFIG)
        return part

    def weight_paths(self) -> list[Path]:
        paths = [self.folder / file for file in weight_files(self.folder, self.names)]
        if self._repository:
            name, root = self._repository
            hub.fetch_weights(name, root, [path.relative_to(root).as_posix() for path in paths])
        return paths


class ModelSource:
    """A decoder that is known to be supported, before its weights are downloaded."""

    kind = "a whole model"
    quantization: Quantization | None = None
    """How most of its layers are stored, if not as floats."""

    def __init__(self, model: str | os.PathLike[str] | ModelFiles) -> None:
        self._files = files = model if isinstance(model, ModelFiles) else ModelFiles(model)
        self.name, self.folder = files.name, files.folder
        generation = read_json(self.folder / GENERATION_CONFIG) if GENERATION_CONFIG in files.names else {}
        if is_trained_drafter(files.json):
            raise ForedraftError(
                f"{self.name} is a trained drafter, not a whole model; give it as the draft of the model it is for."
            )
        try:
            self.config = parse_config(files.json, generation)
        except ForedraftError as error:
            raise ForedraftError(f"{self.name}: {error}") from error
        weight_files(self.folder, files.names)

    @property
    def parameter_count(self) -> int:
        return self.config.parameter_count

    def weights(self) -> Checkpoint:
        """Open the weights, after downloading those that are not in the cache."""
        return Checkpoint(self.name, self._files.weight_paths())


def _is_hub_name(model: str | os.PathLike[str]) -> bool:
    return isinstance(model, str) and bool(_HUB_NAME.fullmatch(model)) and not os.path.exists(model)


def _open_folder(name: str) -> tuple[Path, set[str]]:
    folder = Path(os.path.expanduser(name)).absolute()
    if name.endswith(".gguf"):
        raise ForedraftError(f"{name} is a GGUF file, which is not supported; use the original safetensors model.")
    if os.path.isfile(folder):
        raise ForedraftError(f"{name} is a file; give the folder that holds {CONFIG} and the weights.")
    if not os.path.isdir(folder):
        raise ForedraftError(f"There is no folder {name!r}; give a model's folder, or its hub name as OWNER/NAME.")
    files = list_folder(folder)
    check_layout(name, files)
    return folder, files
