"""Models on the Hugging Face Hub, through its shared download cache."""

import errno
import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import httpx  # type: ignore[attr-defined]
from huggingface_hub.utils.tqdm import tqdm

from foredraft.checkpoints.files import (
    ADAPTER_CONFIG,
    CONFIG,
    GENERATION_CONFIG,
    SECOND,
    SHORTLIST,
    VOCABULARIES,
    WEIGHTS_INDEX,
    check_layout,
    gguf_parts,
    is_adapter,
    is_gguf,
    is_trained_drafter,
    list_folder,
    read_json,
    weight_files,
)
from foredraft.errors import ForedraftError

# Other programs fill the same cache, and may skip the older tokenizer files that tokenizer.json replaces.
_NEEDED = [CONFIG, GENERATION_CONFIG, WEIGHTS_INDEX, "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"]
_SMALL_FILES = [*_NEEDED, *VOCABULARIES, "merges.txt", "added_tokens.json", "special_tokens_map.json"]
_SMALL_FILES += [ADAPTER_CONFIG, SHORTLIST, f"{SECOND}/{SHORTLIST}", f"{SECOND}/{CONFIG}"]


def fetch_small_files(name: str) -> tuple[Path, set[str]]:
    """The cache folder of one revision, holding all but perhaps the weights, and the names of that revision's files.

    A model that is completely cached is used as it is, without any request.
    """
    with _hub_calls(name):
        if folder := _complete_snapshot(name):
            return folder, list_folder(folder)
        check_layout(name, _list_remote(name, "main"))
        folder = Path(hub.snapshot_download(name, allow_patterns=_SMALL_FILES, tqdm_class=_NoProgress))
        return folder, set(_file_sizes(name, folder))


def fetch_weights(name: str, folder: Path, files: list[str]) -> None:
    """Complete the snapshot in `folder`, which is named after its revision."""
    missing = [file for file in files if not (folder / file).is_file()]
    if not missing:
        return
    with _hub_calls(name):
        _list_remote(name, folder.name)
        sizes = _file_sizes(name, folder)
        needed, free = sum(sizes[file] for file in missing), shutil.disk_usage(folder).free
        if needed > free:
            raise _disk_full(name, f"it needs {needed / 1e9:.2f} GB and {free / 1e9:.2f} GB are free")
        logging.getLogger("foredraft").warning("Downloading %s (%.2f GB).", name, needed / 1e9)
        # One at a time and on this thread, so that Ctrl-C does not wait for workers.
        for file in missing:
            hub.hf_hub_download(name, file, revision=folder.name)


def fetch_gguf(name: str, file: str) -> Path:
    """One model of a repository, in all its parts. If it is cached there is no request."""
    parts = gguf_parts(file)
    with _hub_calls(name):
        cached = [hub.try_to_load_from_cache(name, part) for part in parts]
        if all(isinstance(path, str) for path in cached):
            return Path(str(cached[0]))
        files = _list_remote(name, "main")
        if missing := [part for part in parts if part not in files]:
            choices = ", ".join(sorted(filter(is_gguf, files))) or "none"
            raise ForedraftError(f"{name} has no file {missing[0]}; choose among its GGUF files ({choices}).")
        folder = Path(hub.snapshot_download(name, allow_patterns=[], tqdm_class=_NoProgress))
        folder.mkdir(parents=True, exist_ok=True)
    fetch_weights(name, folder, parts)
    return folder / parts[0]


def _complete_snapshot(name: str) -> Path | None:
    try:
        folder = Path(hub.snapshot_download(name, allow_patterns=_NEEDED, local_files_only=True))
        files = list_folder(folder)
        check_layout(name, files)
        weight_files(folder, files)
        needs_tokenizer = not (is_adapter(files) or is_trained_drafter(read_json(folder / CONFIG)))
    except (errors.LocalEntryNotFoundError, ForedraftError):
        return None
    return folder if files.intersection(VOCABULARIES) or not needs_tokenizer else None


def _list_remote(name: str, revision: str) -> set[str]:
    """One request with a timeout. It goes before downloads, which retry at length when the hub is out of reach."""
    info = hub.HfApi().model_info(name, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    return {file.rfilename for file in info.siblings or []}


def _file_sizes(name: str, folder: Path) -> dict[str, int]:
    return {file.path: file.size for file in hub.get_cached_repo_tree(name, revision=folder.name)}


class _NoProgress(tqdm):
    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__(*args, **kwargs | {"disable": True})  # type: ignore[no-untyped-call]


@contextmanager
def _hub_calls(name: str) -> Iterator[None]:
    """Switch off the client's telemetry and warnings, for which it has no arguments, and explain its failures."""
    logger = logging.getLogger("huggingface_hub")
    saved = logger.level, constants.HF_HUB_DISABLE_TELEMETRY
    if logger.level == logging.WARNING:  # the default; any other level is the user's choice
        logger.setLevel(logging.ERROR)
    constants.HF_HUB_DISABLE_TELEMETRY = True
    try:
        yield
    except (OSError, ValueError, RuntimeError, httpx.HTTPError, httpx.InvalidURL) as error:
        raise _explain(name, error) from error
    finally:
        logger.setLevel(saved[0])
        constants.HF_HUB_DISABLE_TELEMETRY = saved[1]


def _explain(name: str, error: BaseException) -> ForedraftError:
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    detail = str(error).strip().partition("\n")[0] or type(error).__name__
    absent = f"{name} is not a local folder or a fully downloaded model"
    match error:
        case errors.GatedRepoError():
            message = f"{name} is gated; accept its terms at {constants.ENDPOINT}/{name}, then run `hf auth login`."
        case errors.RepositoryNotFoundError():
            message = f"No folder or hub model is named {name}; check the name, or `hf auth login` if it is private."
        case errors.HfHubHTTPError():
            status = error.response.status_code
            remedy = "check your access with `hf auth whoami`" if status in (401, 403) else "try again later"
            message = f"{absent}, and {constants.ENDPOINT} answered HTTP {status}; check the name, or {remedy}."
        case errors.OfflineModeIsEnabled():
            message = f"{absent}, and offline mode is on; check the name, or unset HF_HUB_OFFLINE."
        case httpx.TransportError():
            message = f"{absent}, and {constants.ENDPOINT} cannot be reached ({detail}); check name and network."
        case OSError(errno=errno.ENOSPC | errno.EDQUOT):
            return _disk_full(name, "the disk is full")
        case OSError(errno=errno.EACCES | errno.EROFS | errno.ENOTDIR):
            message = f"Cannot store {name} in {constants.HF_HUB_CACHE} ({detail}); set HF_HOME to a writable folder."
        case _:
            message = f"Downloading {name} from {constants.ENDPOINT} failed ({detail}); check the network and retry."
    return ForedraftError(message)


def _disk_full(name: str, reason: str) -> ForedraftError:
    return ForedraftError(
        f"No room for {name} in {constants.HF_HUB_CACHE}: {reason}; free some space or set HF_HOME to another disk."
    )
