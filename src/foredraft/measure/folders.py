"""What a resumable run needs of its folder. Both raise `OSError`, which each command explains in its own terms."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from foredraft.errors import ForedraftError


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields the path to write to. What is there at the end takes the place of `path`, whole or not at all."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except Exception:
        with suppress(OSError):
            partial.unlink()
        raise


@contextmanager
def holding(folder: Path, refusal: str) -> Iterator[None]:
    """Makes the folder and keeps other runs out of it. `refusal` is the error if one is already there."""
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ForedraftError(refusal) from None
        yield
    finally:
        os.close(descriptor)
