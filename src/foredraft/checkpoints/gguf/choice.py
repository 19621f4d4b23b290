"""Chooses one of a repository's GGUF models by its quantisation, as `OWNER/NAME:Q4_K_M` asks."""

import re
from collections.abc import Sequence
from pathlib import PurePosixPath

from foredraft.errors import ForedraftError

_PREFERRED = ("Q4_K_M", "Q4_0", "Q8_0")  # The first is llama.cpp's and Ollama's default.
_COMPANION = re.compile(r"mmproj|imatrix|^mtp-", re.IGNORECASE)  # Such a file belongs to a model, and is not one.
_TAG = re.compile(
    r"(?:^|[-._])((?:UD-)?(?:[IT]?Q\d\w*?|B?FP?16|FP?32|MXFP4\w*?))(?:-\d{5}-of-\d{5})?\.gguf$", re.IGNORECASE
)


def tag_of(file: str) -> str | None:
    """Return the quantisation with which a file's name ends."""
    found = _TAG.search(PurePosixPath(file).name)
    return found[1].upper() if found else None


def find_gguf(files: Sequence[str], tag: str | None) -> str | None:
    """Return the file with this tag, or without a tag the usual choice. Return None if there is no such file."""
    models = [file for file in files if not _COMPANION.search(PurePosixPath(file).name)]
    for wanted in [tag.upper()] if tag else _PREFERRED:
        if matches := [file for file in models if tag_of(file) in (wanted, f"UD-{wanted}")]:
            return min(matches, key=len)
    return models[0] if len(models) == 1 and not tag else None


def choose_gguf(name: str, files: Sequence[str], tag: str | None) -> str:
    if file := find_gguf(files, tag):
        return file
    choices = ", ".join(dict.fromkeys(f"{name}:{tag_of(each)}" if tag_of(each) else f"{name}/{each}" for each in files))
    remedy = f"give one of {choices}" if files else "leave the tag out, since it has no GGUF files"
    raise ForedraftError(f"{name} has no {tag or 'usual'} file; {remedy}.")
