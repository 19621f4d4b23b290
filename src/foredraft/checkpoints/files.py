"""The files that a model is made of, in a folder or on the hub."""

import json
import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from foredraft.checkpoints.fields import Json
from foredraft.checkpoints.gguf.choice import main_files
from foredraft.errors import ForedraftError

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
SHORTLIST = "shortlist.json"
SECOND = "second"
"""The folder of a second drafter, inside that of the first."""
CALIBRATION_WEIGHTS = f"calibration/{WEIGHTS}"
"""A block drafter's calibration. It has a folder of its own, since other engines load every file beside the config."""
FLEX_SECTION = "flexdraft_config"
MUSE_DRAFTER = "muse_glimmer_assistant"
"""The `model_type` of Muse Glimmer's drafter, which is DFlash under another name."""
VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")

_MAX_JSON_BYTES = 10**8
_GGUF_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")


class HoldsGgufError(ForedraftError):
    """A folder or a repository has GGUF files in place of safetensors, so one of them must be chosen."""


class HubDownError(ForedraftError):
    """The hub gave no answer, so asking it for other files would only take as long again."""


def check_layout(name: str, files: Collection[str]) -> None:
    """Refuse, from file names alone, anything but a transformers model or an adapter, in safetensors."""
    if WEIGHTS in files or WEIGHTS_INDEX in files:
        if CONFIG not in files:
            raise ForedraftError(f"{name} has no {CONFIG}; copy it from the original model.")
    elif ADAPTER_CONFIG in files:
        if ADAPTER_WEIGHTS not in files:
            raise ForedraftError(
                f"{name} is an adapter without {ADAPTER_WEIGHTS}; save it in that format, since pickled weights can "
                "run code."
            )
    elif choices := gguf_models(files):
        raise HoldsGgufError(f"{name} holds GGUF files; give one as {name}/FILE, from {', '.join(choices)}.")
    elif any(file.endswith((".bin", ".pt", ".pth")) for file in files):
        raise ForedraftError(f"{name} has only pickled weights, which can run code; convert them to {WEIGHTS}.")
    else:
        raise ForedraftError(f"{name} has no {WEIGHTS} or {WEIGHTS_INDEX}; give a model saved by transformers.")


def is_adapter(files: Collection[str]) -> bool:
    """Whole weights beside an adapter win: they are what merging it in place leaves."""
    return ADAPTER_CONFIG in files and WEIGHTS not in files and WEIGHTS_INDEX not in files


def is_gguf(file: str) -> bool:
    return file.lower().endswith(".gguf")


def gguf_parts(file: str) -> list[str]:
    """The files of the model that this one belongs to, in order. There are several if it is split."""
    if not (part := _GGUF_PART.fullmatch(file)):
        return [file]
    return [f"{part[1]}-{number:05}-of-{part[2]}.gguf" for number in range(1, int(part[2]) + 1)] or [file]


def first_parts(files: Iterable[str]) -> list[str]:
    """The GGUF files among these, of which a split one counts once."""
    return sorted({gguf_parts(file)[0] for file in files if is_gguf(file)})


def gguf_models(files: Collection[str]) -> list[str]:
    """The first file of each GGUF model, unless there are safetensors to take instead."""
    has_safetensors = any(file in files for file in (WEIGHTS, WEIGHTS_INDEX, ADAPTER_CONFIG))
    return [] if has_safetensors else main_files(first_parts(files))


def weight_files(folder: Path, files: Collection[str]) -> list[str]:
    """Which of `files` hold the weights. Copies in other formats, which many repositories carry, are left out."""
    if WEIGHTS in files:
        return [WEIGHTS]
    if is_adapter(files):
        return [ADAPTER_WEIGHTS]
    index = folder / WEIGHTS_INDEX
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise ForedraftError(f"{index} has no weight_map; download it again.")
    for shard in weight_map.values():
        if not isinstance(shard, str) or Path(shard).name != shard or not shard.endswith(".safetensors"):
            raise ForedraftError(f"{index} names {shard!r}; every shard must be a .safetensors file beside the index.")
        if shard not in files:
            raise ForedraftError(f"{index} names {shard!r}, which is missing; download the whole model.")
    return sorted(set(weight_map.values()))


def is_flex_drafter(config: Json) -> bool:
    """From its config.json. The authors' released one keeps its settings under DFlash's name."""
    dflash = config.get("dflash_config")
    return FLEX_SECTION in config or (isinstance(dflash, dict) and "enable_anchor_bias_logits" in dflash)


def is_trained_drafter(config: Json) -> bool:
    """Made for one target. DFlash's relatives count too, so that they are refused as what they are."""
    names = f"{config.get('architectures')} {config.get('speculators_model_type')}".lower()
    is_block = "dflash" in names or "dspark" in names or config.get("model_type") == MUSE_DRAFTER
    return is_block or "dflash_config" in config or FLEX_SECTION in config


def is_eagle_drafter(config: Json) -> bool:
    """EAGLE-3's relatives count too. The authors' own checkpoints differ from a Llama only by `draft_vocab_size`."""
    names = f"{config.get('architectures')} {config.get('speculators_model_type')}".lower()
    return "eagle" in names or ("draft_vocab_size" in config and not is_trained_drafter(config))


def list_folder(folder: Path) -> set[str]:
    """The names of the files in `folder`, without dangling links."""
    try:
        return {path.name for path in folder.iterdir() if path.is_file()}
    except OSError as error:
        raise ForedraftError(f"Cannot read {folder}: {error.strerror}; check its permissions.") from error


def read_json(path: Path) -> dict[str, Any]:
    """The JSON object in `path`."""
    try:
        if path.stat().st_size > _MAX_JSON_BYTES:
            raise ForedraftError(f"{path} is over the limit of {_MAX_JSON_BYTES / 1e6:g} MB; download it again.")
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise ForedraftError(f"Cannot read {path}: {error.strerror}; check its permissions.") from error
    except (ValueError, RecursionError) as error:
        raise ForedraftError(f"{path} is not valid JSON ({error}); correct it or download it again.") from error
    if not isinstance(content, dict):
        raise ForedraftError(f"{path} does not hold a JSON object; correct it or download it again.")
    return content
