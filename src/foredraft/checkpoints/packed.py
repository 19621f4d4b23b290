"""Quantised weights on disk, in the CPU kernels' own layout, so that a later start only maps them.

A file is a line of JSON padded to `_HEADER_BYTES`, and then the matrices in the order that they are loaded. It is a
cache: one that does not match in every respect is made again. Its checksum is compared only when the file's size or
times differ from those noted beside it, so an ordinary start reads none of the weights.
"""

import fcntl
import hashlib
import json
import logging
import math
import mmap
import os
import stat
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from foredraft.data.files import PARTIAL, replacing, write_bytes
from foredraft.errors import ForedraftError
from foredraft.ops.cpu.backend import PACKING_VERSION, CpuBackend
from foredraft.ops.cpu.matrix import PackedMatrix
from foredraft.ops.dtype import DType
from foredraft.ops.protocol import Backend, Matrix
from foredraft.params import Quantization

_FORMAT = 4
_HEADER_BYTES = 1 << 15
_CHECKED_BYTES = 1 << 24
_NOTE = ".checked"
_UNREADABLE = (OSError, ValueError, LookupError, TypeError, RecursionError)
_FEWEST_PARAMETERS = 50_000_000  # a smaller model is quantised in a moment


class PackedFile:
    """If it is `complete`, `take` each matrix in turn. Otherwise `add` each, and then `save`."""

    def __init__(self, path: Path, origin: dict[str, object], backend: CpuBackend) -> None:
        self._path = path
        self._origin = origin
        self._backend = backend
        self._added: list[PackedMatrix] = []
        self._untaken = self._map()
        self.complete = self._untaken is not None

    def take(self, outputs: int, inputs: int, dtype: DType, *, gated: bool) -> Matrix:
        assert self._untaken is not None
        matrix = self._backend.matrix_over(self._untaken, outputs, inputs, dtype, gated=gated)
        self._untaken = self._untaken[matrix.nbytes :]
        return matrix

    def add(self, matrix: Matrix) -> None:
        assert isinstance(matrix, PackedMatrix)
        self._added.append(matrix)

    def save(self) -> None:
        """The file appears whole or not at all. A failure costs only the next start's time."""
        folder = self._path.parent
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with (folder / "lock").open("a") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                if self._map() is None:  # or another process has just saved it
                    _remove_orphans(folder)
                    self._write()
        except (OSError, ForedraftError) as error:
            logging.getLogger("foredraft").warning(
                "Cannot keep the quantised weights in %s (%s); set FOREDRAFT_CACHE to another folder, or to off.",
                folder,
                getattr(cause := error.__cause__ or error, "strerror", None) or cause,
            )

    def _write(self) -> None:
        """Other users can read the copy only if they can read the model's own file."""
        header = {"origin": self._origin, "bytes": sum(matrix.nbytes for matrix in self._added)}
        header["crc32"] = _checksum(matrix.contents().data for matrix in self._added)
        with replacing(self._path, private=not os.stat(str(self._origin["source"])).st_mode & stat.S_IROTH) as partial:
            with partial.open("wb") as file:
                file.write(json.dumps(header).encode().ljust(_HEADER_BYTES))
                for matrix in self._added:
                    file.write(matrix.contents().data)
            os.utime(partial, (0, 0))  # Any later write then changes the time, however soon it comes.
        write_bytes(self._path.with_suffix(_NOTE), _stamp(self._path.stat()))

    def _map(self) -> NDArray[np.uint8] | None:
        with suppress(*_UNREADABLE), self._path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size - _HEADER_BYTES
            header = json.loads(file.read(_HEADER_BYTES))
            if (header["origin"], header["bytes"]) == (self._origin, size) and self._is_whole(file, header["crc32"]):
                memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
                with suppress(AttributeError, OSError):
                    memory.madvise(mmap.MADV_HUGEPAGE)
                return np.frombuffer(memory, np.uint8, offset=_HEADER_BYTES)
        return None

    def _is_whole(self, file: BinaryIO, checksum: int) -> bool:
        note, stamp = self._path.with_suffix(_NOTE), _stamp(os.fstat(file.fileno()))
        with suppress(OSError):
            if note.read_bytes() == stamp:
                return True
        if _checksum(iter(lambda: file.read(_CHECKED_BYTES), b"")) != checksum:
            logging.getLogger("foredraft").warning("%s is damaged, so the weights are packed again.", self._path)
            self._path.unlink()
            return False
        with suppress(ForedraftError):
            write_bytes(note, stamp)
        return True


class PackedCopy(NamedTuple):
    path: Path
    source: Path
    """The first of the files that it was made from."""
    nbytes: int

    @property
    def kind(self) -> str:
        """The quantisation, or "stored" for weights that are as their file has them."""
        return self.path.stem.rpartition("-")[2]

    def remove(self) -> None:
        for path in (self.path, self.path.with_suffix(_NOTE)):
            path.unlink(missing_ok=True)


def packed_copies() -> Iterator[PackedCopy]:
    folder = cache_folder("packed")
    for path in sorted(folder.glob("*.packed")) if folder else ():
        try:
            with path.open("rb") as file:
                copy = PackedCopy(
                    path, Path(json.loads(file.read(_HEADER_BYTES))["origin"]["source"]), path.stat().st_size
                )
        except _UNREADABLE:
            continue
        yield copy


def open_packed(
    sources: Sequence[Path], shapes: Mapping[str, Sequence[int]], quantize: Quantization | None, backend: Backend
) -> PackedFile | None:
    """The file for these weights, which need not exist yet, or None if they are not to be kept."""
    folder = cache_folder("packed")
    if not (folder and isinstance(backend, CpuBackend) and sum(map(math.prod, shapes.values())) >= _FEWEST_PARAMETERS):
        return None
    paths = [source.resolve() for source in sources]
    stamps = [(status.st_size, status.st_mtime_ns, status.st_ctime_ns) for status in map(Path.stat, paths)]
    origin: dict[str, object] = {
        "format": [_FORMAT, PACKING_VERSION],
        "source": str(paths[0]),
        "state": _digest((stamps, shapes)),
    }
    return PackedFile(folder / f"{_digest(list(map(str, paths)))}-{quantize or 'stored'}.packed", origin, backend)


def cache_folder(name: str) -> Path | None:
    """The named folder inside foredraft's cache, or None if the cache is switched off."""
    chosen = os.environ.get("FOREDRAFT_CACHE")
    if chosen == "off":
        return None
    default = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "foredraft")
    return Path(os.path.expanduser(chosen or default), name)


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:24]


def _checksum(parts: Iterable[bytes | memoryview]) -> int:
    checksum = 0
    for part in parts:
        checksum = zlib.crc32(part, checksum)
    return checksum


def _stamp(status: os.stat_result) -> bytes:
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}".encode()


def _remove_orphans(folder: Path) -> None:
    """Delete the files that a kill left unfinished, and those whose model has been deleted."""
    for partial in folder.glob(PARTIAL):
        partial.unlink(missing_ok=True)
    for copy in packed_copies():
        if not os.path.exists(copy.source):
            copy.remove()
