"""The files in which a model's preambles are kept: a folder for each model, inside one that only its owner can open.

A file is a CRC-32 of its name and its content, and then that content. The name is a hash of all that the content
depends on, so a file that is damaged, or was made for anything else, is never used.
"""

import fcntl
import hashlib
import logging
import os
import shutil
import stat
import time
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from foredraft.cache.saved import Bytes, SavedPrefixes
from foredraft.checkpoints.packed import cache_folder
from foredraft.data.files import file_stamp
from foredraft.drafters.loading.protocol import LoadedDrafter
from foredraft.models.decoder import Decoder
from foredraft.ops import _native
from foredraft.runtime.footprint import Planned

_FORMAT = 1
_SOURCE = "source"  # This link in a model's folder leads to the first file of its weights.
_MOST_WAITING_BYTES = 1 << 30  # If the disk is so far behind, no more is saved until it has caught up.
_LEAST_FREE_BYTES = 1 << 30


def page_memory(target: Decoder, draft: LoadedDrafter | None) -> list[Bytes] | None:
    """The arrays [pages, bytes] that must be copied for a prefill to be skipped, or None if it cannot be.

    A drafter that is made from the target's hidden states could not make up for a skipped prompt, so its pages are
    among them.
    """
    caches = [target.cache, *(draft.paged if draft else ())]
    misses_states = target.gives_states and not target.gives_final_states and len(caches) == 1
    if misses_states or not all(cache.is_native for cache in caches):
        return None
    return [array for cache in caches for array in cache.memory("pages")]


def saved_prefixes(planned: Planned, target: Decoder, draft: LoadedDrafter | None, limit: int) -> SavedPrefixes | None:
    """The preambles of a model on the CPU, in at most `limit` bytes for all models. A GPU reads a prompt as fast."""
    root, pages = cache_folder("prefixes"), page_memory(target, draft)
    if not (root and limit) or pages is None:
        return None
    paths = [path.resolve() for path in (*planned.source.files.paths(), *(draft.sources if draft else ()))]
    stamps = [file_stamp(path) for path in (*paths, Path(_native.__file__))]
    backend = planned.backend
    settings = _FORMAT, planned.quantize, backend.name, backend.kv_cache_dtype, planned.spec.layers
    files = PrefixFiles(root, paths[0], ascii((settings, stamps)).encode(), limit)
    return SavedPrefixes(files, pages, target.cache.memory("transient"), target.cache.memory("states"))


class PrefixFiles:
    """Implements `Files`. It writes on a thread of its own, for which the end of the process waits."""

    def __init__(self, root: Path, source: Path, key: bytes, limit: int) -> None:
        self._folder = root / hashlib.sha256(os.fsencode(source)).hexdigest()[:24]
        self._source, self._key, self._limit = source, key, limit
        self._writer = ThreadPoolExecutor(1, "foredraft-prefixes")
        self._waiting: dict[bytes, int] = {}
        self._has_warned = False

    def has(self, name: bytes) -> bool:
        return name in self._waiting or os.path.exists(self._path(name))

    def read(self, name: bytes, size: int) -> Bytes | None:
        path = self._path(name)
        with suppress(OSError), open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            if _is_private(status := os.fstat(file.fileno())) and status.st_size == 4 + size:
                checksum, content = file.read(4), np.empty(size, np.uint8)
                if file.readinto(content.data) == size and checksum == _checksum(path, content):
                    return content
            path.unlink()
        return None

    def write(self, name: bytes, content: Bytes) -> None:
        if content.nbytes <= self._limit and sum(self._waiting.copy().values()) < _MOST_WAITING_BYTES:
            self._waiting[name] = content.nbytes
            self._writer.submit(self._write, name, content)

    def touch(self, names: Sequence[bytes]) -> None:
        self._writer.submit(self._touch, names)

    def _path(self, name: bytes) -> Path:
        return self._folder / f"{hashlib.sha256(self._key + name).hexdigest()[:40]}.kv"

    def _touch(self, names: Sequence[bytes]) -> None:
        now = time.time_ns()
        for place, name in enumerate(names):
            with suppress(OSError):
                os.utime(self._path(name), ns=(now, now - place))

    def _write(self, name: bytes, content: Bytes) -> None:
        """A file appears whole or not at all. It is not synced, since its checksum shows what a power cut has done."""
        path, root = self._path(name), self._folder.parent
        try:
            for folder in (root, self._folder):
                folder.mkdir(0o700, parents=True, exist_ok=True)
            with suppress(FileExistsError):
                (self._folder / _SOURCE).symlink_to(self._source)
            with open(root / "lock", "a", opener=_open_private) as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                _make_room(root, self._limit - 4 - content.nbytes)
                if shutil.disk_usage(root).free > _LEAST_FREE_BYTES + content.nbytes:
                    with open(path.with_suffix(".partial"), "xb", opener=_open_private) as file:
                        file.write(_checksum(path, content))
                        file.write(content.data)
                    path.with_suffix(".partial").replace(path)
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                logging.getLogger("foredraft").warning(
                    "Cannot keep system prompts in %s (%s); set FOREDRAFT_CACHE to another folder, or to off.",
                    *(root, error.strerror),
                )
        finally:
            del self._waiting[name]


class StoredPrefixes(NamedTuple):
    """One model's folder."""

    path: Path
    source: Path
    nbytes: int
    kind: str = "prefixes"

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)


def stored_prefixes() -> Iterator[StoredPrefixes]:
    root = cache_folder("prefixes")
    for link in sorted(filter(Path.is_symlink, (each / _SOURCE for each in root.glob("*"))) if root else ()):
        if nbytes := sum(status.st_size for _, status in _files(link.parent, "*.*")):
            yield StoredPrefixes(link.parent, link.readlink(), nbytes)


def _make_room(root: Path, limit: int) -> None:
    """Remove what kills have left unfinished, and then the files that were used longest ago."""
    total = 0
    for path, status in sorted(_files(root, "*/*.*"), key=lambda each: -each[1].st_mtime_ns):
        is_abandoned = path.suffix == ".partial"
        total += 0 if is_abandoned else status.st_size
        if is_abandoned or total > limit:
            path.unlink(missing_ok=True)


def _files(folder: Path, pattern: str) -> Iterator[tuple[Path, os.stat_result]]:
    """Another process may remove any of them meanwhile."""
    for path in folder.glob(pattern):
        with suppress(FileNotFoundError):
            yield path, path.lstat()


def _open_private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _is_private(status: os.stat_result) -> bool:
    return stat.S_ISREG(status.st_mode) and status.st_uid == os.geteuid() and not status.st_mode & 0o022


def _checksum(path: Path, content: Bytes) -> bytes:
    return zlib.crc32(content.data, zlib.crc32(path.name.encode())).to_bytes(4)
