"""Finds models from the Hugging Face Hub in its shared cache, and downloads what is missing.

A cached model is used without any request. It is found by reading the cache's folders directly, because importing the
hub's HTTP client would take a large part of start-up.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import constants

from foredraft.checkpoints.files import (
    ADAPTER_CONFIG,
    CONFIG,
    GENERATION_CONFIG,
    SECOND,
    SHORTLIST,
    VOCABULARIES,
    WEIGHTS_INDEX,
    check_layout,
    gguf_models,
    gguf_parts,
    is_adapter,
    is_trained_drafter,
    list_folder,
    read_json,
    weight_files,
)
from foredraft.checkpoints.gguf.choice import choose_gguf, find_gguf
from foredraft.errors import ForedraftError

# Other programs fill the same cache, and may skip the older tokenizer files that tokenizer.json replaces.
_NEEDED = [CONFIG, GENERATION_CONFIG, WEIGHTS_INDEX, "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"]
SMALL_FILES = [*_NEEDED, *VOCABULARIES, "merges.txt", "added_tokens.json", "special_tokens_map.json"]
SMALL_FILES += ["additional_chat_templates/*.jinja", ADAPTER_CONFIG]
SMALL_FILES += [SHORTLIST, f"{SECOND}/{SHORTLIST}", f"{SECOND}/{CONFIG}"]


def fetch_small_files(name: str) -> tuple[Path, set[str]]:
    """Return the cache folder of one revision, holding all but perhaps the weights, and the revision's file names."""
    if (folder := _cached_snapshot(name)) and _is_complete(name, folder):
        return folder, list_folder(folder)
    from foredraft.checkpoints.download import download_snapshot

    return download_snapshot(name, SMALL_FILES)


def fetch_weights(name: str, folder: Path, files: list[str]) -> None:
    """Download those of `files` that the snapshot in `folder` lacks."""
    if missing := [file for file in files if not (folder / file).is_file()]:
        from foredraft.checkpoints.download import download_files

        download_files(name, folder, missing)


def fetch_gguf(name: str, file: str) -> Path:
    """Return the path of one GGUF model of a repository. If the model is split, all its parts are fetched."""
    parts, folder = gguf_parts(file), _cached_snapshot(name)
    if not (folder and all((folder / part).is_file() for part in parts)):
        from foredraft.checkpoints.download import start_gguf_snapshot

        folder = start_gguf_snapshot(name, parts)
        fetch_weights(name, folder, parts)
    return folder / parts[0]


def cached_gguf(name: str, tag: str | None) -> str | None:
    """Return the downloaded GGUF model of a repository that `tag` asks for, or without a tag the usual one."""
    folder = _cached_snapshot(name)
    files = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()] if folder else []
    return find_gguf(gguf_models(files), tag)


def published_gguf(name: str, tag: str | None) -> str:
    """Return the same among the files that the hub lists."""
    from foredraft.checkpoints.download import list_gguf_models

    return choose_gguf(name, list_gguf_models(name), tag)


def cached_repositories() -> list[tuple[str, Path]]:
    """Return the name and the folder of each model repository in the cache."""
    folders = sorted(cache_root().glob("models--*--*"))
    return [(folder.name.removeprefix("models--").replace("--", "/"), folder) for folder in folders]


@contextmanager
def offline() -> Iterator[None]:
    """Inside this context, whatever is not in the cache is an error at once."""
    saved, constants.HF_HUB_OFFLINE = constants.HF_HUB_OFFLINE, True
    try:
        yield
    finally:
        constants.HF_HUB_OFFLINE = saved


def cache_root() -> Path:
    return Path(constants.HF_HUB_CACHE).expanduser().resolve()


def _cached_snapshot(name: str) -> Path | None:
    """Return the folder of the commit that the main branch was at when it was last downloaded."""
    repository = cache_root() / f"models--{name.replace('/', '--')}"
    try:
        return repository / "snapshots" / (repository / "refs" / "main").read_text()
    except (OSError, ValueError):
        return None


def _is_complete(name: str, folder: Path) -> bool:
    """Return True if the snapshot has the weights and every other file that loading the model would read."""
    # Recent clients store the list of a commit's files. Without it, a missing optional file cannot be noticed.
    listing = folder.parents[1] / "trees" / f"{folder.name}.json"
    try:
        files = list_folder(folder)
        check_layout(name, files)
        weight_files(folder, files)
        published = read_json(listing).get("files", ()) if listing.is_file() else ()
        needs_tokenizer = not (is_adapter(files) or is_trained_drafter(read_json(folder / CONFIG)))
    except ForedraftError:
        return False
    if any(file in published and file not in files for file in _NEEDED):
        return False
    return not needs_tokenizer or not files.isdisjoint(VOCABULARIES)
