"""The drafters that `foredraft train` has found to help on this machine, which are then chosen without a flag.

Each has a small JSON file in the cache folder, with the file's `format` and the drafter's `folder`.
"""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from foredraft.checkpoints.files import CONFIG, read_json
from foredraft.checkpoints.packed import cache_folder
from foredraft.data.files import write_bytes
from foredraft.drafters.loading.identity import recorded_target
from foredraft.drafters.loading.protocol import Target
from foredraft.errors import ForedraftError

_FORMAT = 1


def register(folder: Path) -> bool:
    """Record the drafter in this folder. Returns False if the cache is switched off."""
    if path := _record_path(folder):
        write_bytes(path, json.dumps({"format": _FORMAT, "folder": str(folder.resolve())}).encode(), private=True)
    return path is not None


def unregister(folder: Path) -> None:
    if path := _record_path(folder):
        path.unlink(missing_ok=True)


def registered_for(target: Target) -> Iterator[Path]:
    """The folders of the drafters that were trained for this model's weights, the latest first."""
    registry = cache_folder("drafters")
    for path in sorted(registry.glob("*.json") if registry else (), key=os.path.getmtime, reverse=True):
        if folder := _folder_if_suitable(path, target):
            yield folder


def _folder_if_suitable(path: Path, target: Target) -> Path | None:
    """A damaged record, or one whose drafter has been deleted, suits no target."""
    with suppress(ForedraftError):
        record = read_json(path)
        folder = Path(str(record.get("folder")))
        made_for = recorded_target(read_json(folder / CONFIG)) if record.get("format") == _FORMAT else None
        # Comparing widths first spares most targets the time to hash their tokenizer and their weights.
        if made_for and made_for.hidden_size == target.source.config.hidden_size:
            made_for.check_shape(str(folder), target.source, target.tokenizer.digest)
            return folder if made_for.has_weights_of(target.source) else None
    return None


def _record_path(folder: Path) -> Path | None:
    registry = cache_folder("drafters")
    return registry and registry / f"{hashlib.sha256(os.fsencode(folder.resolve())).hexdigest()[:24]}.json"
