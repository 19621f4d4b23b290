"""Writes and checks a run's files. Each is replaced atomically, so a killed run never leaves one half written.

The folder `work` of a run holds:

    run.json, data/corpus.json  The `format` of their folder, and its settings.
    data/prompts.jsonl          The model's own prompts: a line for each batch, with `format`, `prompts` and `seconds`.
    data/shard-*.safetensors    `samples` (number, start of the reply, length), `tokens`, and optionally the hidden
                                `states` in bf16.
    METHOD.safetensors          The weights, the optimiser and the history of an unfinished stage.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from foredraft.checkpoints.fields import section
from foredraft.checkpoints.files import read_json
from foredraft.data.files import replacing, write_bytes, write_error
from foredraft.errors import ForedraftError

FORMAT = 1
"""The format version of a stage's history and of the model's own prompts."""
FOLDER_FORMAT = 2
"""The format version of a run's folder and of its training data.

In format 1, every shard has hidden states, and a drafter never has the papers' layout.
"""


def write_tensors(path: Path, tensors: Mapping[str, torch.Tensor], metadata: dict[str, str]) -> None:
    with replacing(path) as partial:
        try:
            save_file({name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}, partial, metadata)
        except SafetensorError as error:
            raise write_error(path, error) from error


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    write_bytes(path, json.dumps(content, indent=1).encode() + b"\n")


def check_format(path: Path, newest: int = FORMAT) -> dict[str, Any]:
    """Returns the JSON object in `path`, after checking that this release can read its format version."""
    if (found := (content := read_json(path)).get("format")) not in range(1, newest + 1):
        raise ForedraftError(f"{path} is in format {found!r}, and this release reads {newest}; upgrade foredraft.")
    return content


def recorded_settings(path: Path) -> Mapping[str, Any] | None:
    """Returns the settings that `agree` has recorded in `path`, or None if the folder is new."""
    return section(check_format(path, FOLDER_FORMAT), "settings") if path.exists() else None


def agree(path: Path, settings: Mapping[str, Any], remedy: str, **first: Any) -> dict[str, Any]:
    """Records a new folder's settings in `path`, or checks that they equal those recorded. Returns the record.

    The values in `first` are stored with a new record, and are not compared later.
    """
    if not path.exists():
        write_json(path, {"format": FOLDER_FORMAT, "settings": settings, **first})
    record = check_format(path, FOLDER_FORMAT)
    for key, value in settings.items():
        if (earlier := section(record, "settings").get(key)) != value:
            raise ForedraftError(f"{path.parent} was begun with {key} = {earlier!r}, not {value!r}; {remedy}.")
    return record
