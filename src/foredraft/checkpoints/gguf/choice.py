"""Tells from the names of GGUF files which one `OWNER/NAME:Q4_K_M` asks for, and which are drafters for it."""

import re
from collections.abc import Iterable, Sequence
from pathlib import PurePosixPath

from foredraft.errors import ForedraftError

_PREFERRED = ("Q4_K_M", "Q4_0", "Q8_0", "MXFP4")  # The first is llama.cpp's and Ollama's default.
_PREFERRED_FOR_DRAFTER = ("Q8_0", *_PREFERRED)
_NO_MODEL = re.compile(r"mmproj|imatrix", re.IGNORECASE)
# MTP in the middle of a name marks a whole model that has kept its head.
_DRAFTER = re.compile(r"(?<![^-._])(dspark|dflash2?|eagle3|^mtp|mtp(?=\.gguf$))(?=[-._])", re.IGNORECASE)
_TAG = re.compile(
    r"(?:^|[-._])((?:UD-)?(?:[IT]?Q\d\w*?|B?FP?16|FP?32|MXFP4\w*?))(?:-\d{5}-of-\d{5})?\.gguf$", re.IGNORECASE
)


def tag_of(file: str) -> str | None:
    """Return the quantisation with which a file's name ends."""
    found = _TAG.search(PurePosixPath(file).name)
    return found[1].upper() if found else None


def drafter_word(file: str) -> str | None:
    """Return the word in a file's name that marks a drafter: dspark, dflash, dflash2, eagle3 or mtp."""
    found = _DRAFTER.search(PurePosixPath(file).name)
    return found[0].lower() if found else None


def main_files(files: Iterable[str]) -> list[str]:
    """Leave out the files that only accompany a model. Drafters are the main files where there is nothing else."""
    models = [file for file in files if not _NO_MODEL.search(PurePosixPath(file).name)]
    return [file for file in models if not drafter_word(file)] or models


def find_gguf(files: Sequence[str], tag: str | None) -> str | None:
    """Return the file with this tag, or without a tag the usual choice. Return None if there is no such file."""
    models = main_files(files)
    if len(models) == 1 and not tag:
        return models[0]
    return _first_with(models, [tag.upper()] if tag else _PREFERRED)


def choose_gguf(name: str, files: Sequence[str], tag: str | None) -> str:
    if file := find_gguf(files, tag):
        return file
    names = (f"{name}:{tag_of(each)}" if tag_of(each) else f"{name}/{each}" for each in main_files(files))
    choices = ", ".join(dict.fromkeys(names))
    remedy = f"give one of {choices}" if choices else "leave the tag out, since it has no GGUF models"
    raise ForedraftError(f"{name} has no {tag or 'usual'} file; {remedy}.")


def drafters_beside(model: str, files: Sequence[str]) -> dict[str, str]:
    """Return one file for each `drafter_word`. Among several models, a drafter must be named after its own."""
    is_alone = len(set(map(_subject, main_files(files)))) == 1
    by_word: dict[str, list[str]] = {}
    for file in files:
        if (word := drafter_word(file)) and file != model and (is_alone or _subject(file) == _subject(model)):
            by_word.setdefault(word, []).append(file)
    return {word: _first_with(each, _PREFERRED_FOR_DRAFTER) or each[0] for word, each in by_word.items()}


def _first_with(files: Sequence[str], tags: Sequence[str]) -> str | None:
    for wanted in tags:
        if matches := [file for file in files if tag_of(file) in (wanted, f"UD-{wanted}")]:
            return min(matches, key=len)
    return None


def _subject(file: str) -> str:
    """Return the letters and digits that name the model, without the file's quantisation and kind of drafter."""
    name = _TAG.sub("", _DRAFTER.sub("", PurePosixPath(file).name))
    return re.sub(r"gguf$|[^a-z0-9]", "", name.lower())
