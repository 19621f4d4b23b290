"""Finds the drafters that were trained for a target: beside its GGUF file, or in its family's `published_drafters`.

Such a drafter belongs to one checkpoint, and that checkpoint's base model, fine-tunes and later editions all have the
same config. So the target is recognised by its name, which may differ only in what a copy or a conversion adds.
"""

import re
from pathlib import Path

from foredraft.models.families import FAMILIES
from foredraft.models.family import PublishedDrafter
from foredraft.models.source import ModelSource

# The kinds that a word in a file's name can stand for, best first. llama.cpp calls Gemma's assistants MTP too.
_KINDS_BESIDE = (
    *((word, "dflash") for word in ("dflash2", "dspark", "dflash")),
    *(("eagle3", "eagle3"), ("mtp", "mtp"), ("mtp", "assistant")),
)
# Copies often begin with the original's owner, as in Qwen_Qwen3-4B. Meta published some Llamas as Meta-Llama.
_OWNER = r"((google|meta llama|openai|openbmb|qwen) )?(meta )?"
_QUANTIZED = r"awq|gptq|int[48]|fp8|(nv|mx)fp4( moe)?|dynamic|block|quantized|w[48]a(8|16)"
_GGUF = r"gguf|ud|i1|imat|[it]?q\d( ([01klms]|nl|x[ls]|xxs)){0,2}|\d{5} of \d{5}"
_FORMAT = rf"( (b?f16|f32|fp16|{_GGUF}|{_QUANTIZED}))*"


def find_published(target: ModelSource) -> list[PublishedDrafter]:
    """The target's trained drafters, best first. The caller still has to check that their shapes suit it."""
    beside = target.files.drafters_beside()
    names = [_words(_checkpoint_name(name)) for name in (*target.recorded_names, target.name)]
    return [PublishedDrafter(target.name, kind, beside[word]) for word, kind in _KINDS_BESIDE if word in beside] + [
        drafter
        for drafter in FAMILIES[target.config.architecture].published_drafters
        if any(re.fullmatch(_OWNER + _words(drafter.target) + _FORMAT, name) for name in names)
    ]


def _words(name: str) -> str:
    """llama.cpp's converter records gpt-oss-20b as "Gpt Oss 20b"."""
    return " ".join(re.findall(r"[a-z0-9]+", name.lower()))


def _checkpoint_name(model: str) -> str:
    """The last part of a name, a path or an address. A folder in the cache is models--OWNER--NAME/snapshots/COMMIT."""
    path = Path(model).absolute()
    return path.parents[1].name.rpartition("--")[2] if path.parent.name == "snapshots" else path.name
