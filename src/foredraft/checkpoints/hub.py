"""Finds models from the Hugging Face Hub in its shared cache, and downloads what is missing.

A cached model is used without any request. It is found by reading the cache's folders directly, because importing the
hub's HTTP client would take a large part of start-up.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import constants

from foredraft.checkpoints.fields import Json, section
from foredraft.checkpoints.files import (
    ADAPTER_CONFIG,
    CONFIG,
    GENERATION_CONFIG,
    SECOND,
    SHORTLIST,
    VOCABULARIES,
    WEIGHTS_INDEX,
    check_layout,
    first_parts,
    gguf_models,
    gguf_parts,
    is_adapter,
    is_eagle_drafter,
    is_trained_drafter,
    list_folder,
    read_json,
    weight_files,
)
from foredraft.checkpoints.gguf.choice import choose_gguf, find_gguf, main_files
from foredraft.errors import ForedraftError

# Other programs fill the same cache, and may skip the older tokenizer files that tokenizer.json replaces.
_NEEDED = [CONFIG, GENERATION_CONFIG, WEIGHTS_INDEX, "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"]
SMALL_FILES = [*_NEEDED, *VOCABULARIES, "merges.txt", "added_tokens.json", "special_tokens_map.json"]
SMALL_FILES += ["additional_chat_templates/*.jinja", ADAPTER_CONFIG]
SMALL_FILES += [SHORTLIST, f"{SECOND}/{SHORTLIST}", f"{SECOND}/{CONFIG}"]


def fetch_small_files(name: str) -> tuple[Path, set[str]]:
    """Return the cache folder of one revision, holding all but perhaps the weights, and the revision's file names."""
    if (folder := _main_snapshot(name)) and _is_complete(name, folder):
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
    parts = gguf_parts(file)
    folder = next((each for each in _snapshots(name) if all((each / part).is_file() for part in parts)), None)
    if folder is None:
        from foredraft.checkpoints.download import start_gguf_snapshot

        folder = start_gguf_snapshot(name, parts)
        fetch_weights(name, folder, parts)
    return folder / parts[0]


def cached_gguf(name: str, tag: str | None) -> str | None:
    """Return the downloaded GGUF model of a repository that `tag` asks for, or without a tag the usual one."""
    files = snapshot_files(_repository(name))
    if not (tag or gguf_models(files)):
        return None
    return find_gguf([file for file in main_files(known_ggufs(name)) if file in files], tag)


def known_ggufs(name: str) -> list[str]:
    """Return the GGUF files that are downloaded, and those that the main branch had at the last download."""
    main = _main_snapshot(name)
    return first_parts([*snapshot_files(_repository(name)), *(_listed_files(main) if main else ())])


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


def snapshot_files(repository: Path) -> dict[str, list[Path]]:
    """The downloaded files of a repository by their names in it. A name has a path for each revision that has it."""
    by_name: dict[str, list[Path]] = {}
    for path in sorted(filter(Path.is_file, repository.glob("snapshots/*/**/*"))):
        by_name.setdefault(Path(*path.relative_to(repository).parts[2:]).as_posix(), []).append(path)
    return by_name


def _repository(name: str) -> Path:
    return cache_root() / f"models--{name.replace('/', '--')}"


def _main_snapshot(name: str) -> Path | None:
    """Return the folder of the commit that the main branch was at when it was last downloaded."""
    try:
        return _repository(name) / "snapshots" / (_repository(name) / "refs" / "main").read_text()
    except (OSError, ValueError):
        return None


def _snapshots(name: str) -> list[Path]:
    """Return the main branch's folder, and then the others from the newest. Any download can move the branch on."""
    main = _main_snapshot(name)
    return sorted(_repository(name).glob("snapshots/*"), key=lambda each: (each != main, -each.lstat().st_mtime))


def _listed_files(snapshot: Path) -> Json:
    """Recent clients store the list of a commit's files, whether or not those were downloaded."""
    try:
        return section(read_json(snapshot.parents[1] / "trees" / f"{snapshot.name}.json"), "files")
    except ForedraftError:
        return {}


def _is_complete(name: str, folder: Path) -> bool:
    """Return True if the snapshot has the weights and every other file that loading the model would read."""
    try:
        files = list_folder(folder)
        check_layout(name, files)
        weight_files(folder, files)
        config = {} if is_adapter(files) else read_json(folder / CONFIG)
    except ForedraftError:
        return False
    if any(file not in files for file in _listed_files(folder) if file in _NEEDED):
        return False
    needs_tokenizer = not (is_adapter(files) or is_trained_drafter(config) or is_eagle_drafter(config))
    return not needs_tokenizer or not files.isdisjoint(VOCABULARIES)
