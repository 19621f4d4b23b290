"""Atomic writes and folder locks, so that a run can be killed at any moment and resumed."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from foredraft.errors import ForedraftError


def write_error(path: Path, error: Exception) -> ForedraftError:
    """Return the error to show to a user when writing `path` has failed."""
    return ForedraftError(
        f"Cannot write {path} ({getattr(error, 'strerror', None) or error}); make room or check the folder's "
        "permissions, and run the same command to resume."
    )


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to. If the block ends without an error, that file atomically replaces `path`."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise write_error(path, error) from error
    finally:
        with suppress(OSError):
            partial.unlink()


def write_bytes(path: Path, content: bytes) -> None:
    """Replace the file atomically: a reader sees all of the old content or all of the new."""
    with replacing(path) as partial:
        partial.write_bytes(content)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Create the folder if needed, and keep other runs out of it until the block or the process ends."""
    with ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ForedraftError(f"Another run is using {folder}; wait for it, or choose another folder.") from None
        except OSError as error:
            raise ForedraftError(f"Cannot make the folder {folder} ({error.strerror}); choose another.") from error
        yield
