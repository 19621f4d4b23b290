"""Where a model comes from: a folder or a name on the hub."""

import os
import re
from pathlib import Path

from foredraft.errors import ForedraftError
from foredraft.model import hub
from foredraft.model.checkpoint import Checkpoint
from foredraft.model.config import parse_config
from foredraft.model.files import CONFIG, GENERATION_CONFIG, check_layout, list_folder, read_json, weight_files

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


class ModelSource:
    """A model that is known to be supported. Only its small files have been fetched; `weights` gets the rest."""

    def __init__(self, name_or_folder: str | os.PathLike[str]) -> None:
        if not isinstance(name_or_folder, str | os.PathLike) or not os.fspath(name_or_folder):
            raise ForedraftError(f"A model must be a hub name or a folder, not {name_or_folder!r}.")
        self.name = os.fspath(name_or_folder)
        self._on_hub = _is_hub_name(name_or_folder)
        self.folder, files = hub.fetch_small_files(self.name) if self._on_hub else _open_folder(self.name)
        config = read_json(self.folder / CONFIG)
        generation = read_json(self.folder / GENERATION_CONFIG) if GENERATION_CONFIG in files else {}
        try:
            self.config = parse_config(config, generation)
        except ForedraftError as error:
            raise ForedraftError(f"{self.name}: {error}") from error
        self._weight_files = weight_files(self.folder, files)

    def weights(self) -> Checkpoint:
        """Open the weights, after downloading those that are not in the cache."""
        if self._on_hub:
            hub.fetch_weights(self.name, self.folder, self._weight_files)
        return Checkpoint(self.name, [self.folder / file for file in self._weight_files])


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
