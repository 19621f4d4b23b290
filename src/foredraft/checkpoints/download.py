"""Downloads from the Hugging Face Hub into its shared cache, and explains each way in which that can fail."""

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
    HubDownError,
    check_layout,
    first_parts,
    is_adapter,
    is_gguf,
)
from foredraft.errors import ForedraftError


def download_snapshot(name: str, patterns: list[str]) -> tuple[Path, set[str]]:
    """Download the matching files of the main branch. Return their folder and the names of all the revision's files."""
    with _hub_calls(name):
        check_layout(name, files := _list_remote(name, "main"))
        # As in transformers, the config decides the commit. A mirror may list a newer one than it has the files of.
        config = ADAPTER_CONFIG if is_adapter(files) else CONFIG
        folder = Path(hub.hf_hub_download(name, config, tqdm_class=_NoProgress)).parent
        hub.snapshot_download(name, revision=folder.name, allow_patterns=patterns, tqdm_class=_NoProgress)
        return folder, set(_file_sizes(name, folder))


def download_files(name: str, folder: Path, missing: list[str]) -> None:
    """Add large files to the snapshot in `folder`, which is named after its revision, if the disk has room for them."""
    with _hub_calls(name):
        _list_remote(name, folder.name)
        sizes = _file_sizes(name, folder)
        needed, free = sum(sizes[file] for file in missing), shutil.disk_usage(folder).free
        if needed > free:
            raise _disk_full(name, f"it needs {needed / 1e9:.2f} GB and {free / 1e9:.2f} GB are free")
        logging.getLogger("foredraft").warning("Downloading %s (%.2f GB).", name, needed / 1e9)
        # Files are downloaded one at a time on this thread, so that Ctrl-C does not wait for workers.
        for file in missing:
            hub.hf_hub_download(name, file, revision=folder.name)


def start_gguf_snapshot(name: str, parts: list[str]) -> Path:
    """Check that the main branch has the parts of a GGUF model, and return the cache folder that they belong in."""
    with _hub_calls(name):
        files = _list_remote(name, "main")
        if missing := [part for part in parts if part not in files]:
            choices = ", ".join(sorted(filter(is_gguf, files))) or "none"
            raise ForedraftError(f"{name} has no file {missing[0]}; choose among its GGUF files ({choices}).")
        folder = Path(hub.snapshot_download(name, allow_patterns=[], tqdm_class=_NoProgress))
        folder.mkdir(parents=True, exist_ok=True)
    return folder


def list_gguf_models(name: str) -> list[str]:
    with _hub_calls(name):
        return first_parts(_list_remote(name, "main"))


def _list_remote(name: str, revision: str) -> set[str]:
    """List a revision's files with a timeout. This precedes downloads, which retry at length if the hub is down."""
    info = hub.HfApi().model_info(name, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    # The client's progress bar would send the control characters of a name to the terminal.
    return {file.rfilename for file in info.siblings or [] if file.rfilename.isprintable()}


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
    if logger.level == logging.WARNING:  # This is the default. Any other level is the user's choice.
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
            if status >= 500:
                return HubDownError(message)
        case errors.OfflineModeIsEnabled():
            return HubDownError(f"{absent}, and offline mode is on; check the name, or unset HF_HUB_OFFLINE.")
        case httpx.TransportError():
            return HubDownError(
                f"{absent}, and {constants.ENDPOINT} cannot be reached ({detail}); check name and network."
            )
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
