"""Atomic writes and locks, so that a run can be killed at any moment and resumed, and harms no file of another's."""

import fcntl
import hashlib
import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from foredraft.errors import ForedraftError

PARTIAL = ".foredraft-*.partial"
"""The pattern of the names of the files that `replacing` has not finished."""


def write_error(path: Path, error: Exception) -> ForedraftError:
    """Return the error to show to a user when writing `path` has failed."""
    reason = getattr(error, "strerror", None) or error
    return ForedraftError(f"Cannot write {path} ({reason}); check the name, its permissions and the free space.")


@contextmanager
def replacing(path: Path, *, private: bool = False) -> Iterator[Path]:
    """Yield an empty file to write to. If the block ends without an error, that file atomically replaces `path`.

    A symbolic link is followed, and a file keeps its mode and owner. Only its owner can read a new `private` file.
    """
    target = Path(os.path.realpath(path))
    partial = target.with_name(PARTIAL.replace("*", hashlib.sha256(os.fsencode(target.name)).hexdigest()[:16]))
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        old = target.stat() if os.path.lexists(target) else None
        if old and not (stat.S_ISREG(old.st_mode) and os.access(target, os.W_OK)):
            raise PermissionError("it is read-only, or not a file")
        partial.unlink(missing_ok=True)  # A kill may have left it.
        partial.touch(0o600 if old or private else 0o666, exist_ok=False)
        wanted = old or partial.stat()
        yield partial
        with partial.open("rb+") as file:
            with suppress(OSError):  # Not every user may give a file away, and not every file system has modes.
                os.fchown(file.fileno(), wanted.st_uid, wanted.st_gid)
            with suppress(OSError):
                os.fchmod(file.fileno(), stat.S_IMODE(wanted.st_mode))
            os.fsync(file.fileno())
        os.replace(partial, target)
    except OSError as error:
        raise write_error(path, error) from error
    finally:
        with suppress(OSError):
            partial.unlink()


def file_stamp(path: Path) -> tuple[int, ...]:
    """What changes whenever a file is written or replaced."""
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def write_bytes(path: Path, content: bytes, *, private: bool = False) -> None:
    """Replace the file atomically: a reader sees all of the old content or all of the new."""
    with replacing(path, private=private) as partial:
        partial.write_bytes(content)


def refuse_taken(folder: Path, patterns: Iterable[str]) -> None:
    """Refuse to begin a run in a folder that already has a file of a name that the run would write."""
    for name in sorted(os.listdir(folder)) if folder.is_dir() else ():
        if any(Path(name).match(pattern) for pattern in patterns):
            raise ForedraftError(f"{folder} already has a {name} but no run to resume; choose another folder")


@contextmanager
def locked(path: Path, *, is_file: bool = False) -> Iterator[None]:
    """Create the folder or file if needed, and keep other runs out of it until the block or the process ends."""
    with ExitStack() as stack:
        try:
            if not is_file:
                path.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT if is_file else os.O_RDONLY, 0o666)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ForedraftError(f"Another run is using {path}; wait for it, or choose another name.") from None
        except OSError as error:
            raise write_error(path, error) from error
        yield
