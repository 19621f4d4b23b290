"""The identity of a run: all that can change the text of a reply, other than the prompt and its sampling settings.

`generate --out`, `eval` and `bench` store it, and go on with stored work only under the same identity. A model is known
by the content of its files, so a copy of it is the same model, and replaced weights are not.
"""

import hashlib
import json
import os
import re
from contextlib import suppress
from dataclasses import asdict
from functools import cache
from pathlib import Path

from foredraft.checkpoints.packed import cache_folder
from foredraft.data.files import file_stamp, write_bytes
from foredraft.drafters.loading.protocol import Target
from foredraft.errors import ForedraftError
from foredraft.models.source import ModelFiles, ModelSource
from foredraft.params import SMCParams, check_quantize
from foredraft.runtime.config import ModelName, RuntimeConfig
from foredraft.runtime.devices import has_nvidia_driver
from foredraft.runtime.pairing import choose_drafter
from foredraft.runtime.plan import default_cache_dtype, plan_target

Identity = dict[str, object]

_FEWEST_NOTED_BYTES = 1 << 24  # A smaller file is hashed in a moment. Weights take about a second a gigabyte.


def identify(config: RuntimeConfig, smc: SMCParams | None, device: str) -> Identity:
    """`smc` is what the requests ask for. The exact methods all give one text, so they share an identity."""
    files, method, kind = ModelFiles(config.model), config.chosen_method(), device.partition(":")[0]
    source, smc = ModelSource(files), method.smc(smc)
    context = source.config.context_limit(config.max_context)
    identity: Identity = {
        "weights": model_digest(files),
        "quantize": config.quantize,
        "kv_cache_dtype": config.kv_cache_dtype or default_cache_dtype(source, config.quantize, kind),
        "max_context": min(context, config.cache_tokens or context),
        "device": kind,
        "row_invariant": config.row_invariant or kind == "cpu",
        "smc": smc and asdict(smc),
        "acceptance": config.acceptance,
    }
    if smc or config.acceptance != "match":  # The drafts then decide the text.
        drafter = config.draft or getattr(choose_drafter(Target(source), None, method), "name", None)
        identity |= {"drafter": drafter and model_digest(drafter), "draft_tokens": config.draft_tokens}
        identity["draft_device"] = (config.draft_device or kind).partition(":")[0]
    return identity


def chosen_device(config: RuntimeConfig) -> str:
    """The device that the target would be loaded on. `auto` takes a GPU only if the model fits there."""
    if config.device != "auto":
        return config.device
    if not has_nvidia_driver():
        return "cpu"
    quantize = check_quantize(config.quantize)
    return plan_target(ModelSource(config.model), config.devices(), config.limits(), quantize=quantize)[1].target.device


def model_digest(model: ModelName | ModelFiles) -> str:
    """A hash of the weights, configs, tokenizer and chat template of a model or a drafter."""
    files = model if isinstance(model, ModelFiles) else ModelFiles(model)
    return digest([file_digest(path) for path in files.paths()])


def file_digest(path: Path) -> str:
    return _read_digest(os.path.realpath(path), file_stamp(path))


@cache
def _read_digest(path: str, stamp: tuple[int, ...]) -> str:
    """A file is read again only if its `stamp` has changed. A large file's digest is noted in the cache."""
    folder = cache_folder("digests") if os.path.getsize(path) >= _FEWEST_NOTED_BYTES else None
    note, opening = folder and folder / digest(path), f"{stamp} ".encode()
    with suppress(OSError):
        if note and (noted := re.fullmatch(re.escape(opening) + rb"([0-9a-f]{16})", note.read_bytes())):
            return noted[1].decode()
    with open(path, "rb") as file:
        result = hashlib.file_digest(file, "sha256").hexdigest()[:16]
    if note:
        with suppress(ForedraftError):
            write_bytes(note, opening + result.encode())
    return result


def digest(value: object) -> str:
    """A hash of JSON values and dataclasses. Files store these hashes, so the way it is made must not change."""
    return hashlib.sha256(json.dumps(value, default=asdict, sort_keys=True).encode()).hexdigest()[:16]
