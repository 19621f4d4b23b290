"""Finds the drafters that were trained and published for a target, among the `published_drafters` of its family.

Such a drafter belongs to one checkpoint, and that checkpoint's base model, fine-tunes and later editions all have the
same config. So the target is recognised by its name, which may differ only in what a copy or a conversion adds.
"""

import re
from pathlib import Path

from foredraft.models.families import FAMILIES
from foredraft.models.family import PublishedDrafter
from foredraft.models.source import ModelSource

# GGUF files often begin with the original's owner, as in Qwen_Qwen3-4B. Meta published some Llamas as Meta-Llama.
_OWNER = r"((qwen|meta-llama|openbmb)_)?(meta-)?"
_QUANTIZED = r"awq|gptq|int[48]|fp8|(nv|mx)fp4|dynamic|block|quantized|w[48]a(8|16)"
_FORMAT = rf"([-_.:](gguf|ud|b?f16|f32|fp16|i?q\d(_[a-z0-9]{{1,3}})*|\d{{5}}-of-\d{{5}}|{_QUANTIZED}))*"


def find_published(target: ModelSource) -> list[PublishedDrafter]:
    """The target's published drafters, best first. The caller still has to check that their shapes suit it."""
    name = _checkpoint_name(target.name)
    return [
        drafter
        for drafter in FAMILIES[target.config.architecture].published_drafters
        if re.fullmatch(_OWNER + re.escape(drafter.target) + _FORMAT, name, re.IGNORECASE)
    ]


def _checkpoint_name(model: str) -> str:
    """The last part of a hub name or a path. A folder of the hub's cache is models--OWNER--NAME/snapshots/COMMIT."""
    path = Path(model).absolute()
    return path.parents[1].name.rpartition("--")[2] if path.parent.name == "snapshots" else path.name
