"""Removes files from the hub's shared cache, where a snapshot's file is a link to a blob that other names may share."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from foredraft.checkpoints import hub


class Download:
    """Files of one repository, with their blobs. Whatever another file of the cache leads to is left out.

    A blob is in the repository's `blobs`, or in the cache's own. A link that leads anywhere else is to a user's file.
    """

    def __init__(self, repository: Path, files: Iterable[Path] | None = None) -> None:
        """Without `files`, it is the whole repository."""
        self._repository, self._is_whole, cache = repository.resolve(), files is None, hub.cache_root()
        chains = [list(_chain(path)) for path in (_entries(self._repository) if files is None else files)]
        own = {chain[0] for chain in chains if chain[0].is_relative_to(self._repository)}
        stores = {self._repository / "blobs", *cache.glob("blobs/??")}
        own |= {step for chain in chains if chain[0] in own for step in chain if step.parent in stores}
        others = (path for folder in cache.glob("*--*") for path in _entries(folder.resolve()))
        own -= {step for path in others if path not in own for step in _chain(path)}
        own |= {path.with_suffix(".refs") for path in own if not path.is_relative_to(self._repository)}
        self._sizes = {path: _size(path) for path in sorted(own) if os.path.lexists(path)}
        self.nbytes = sum(self._sizes.values())
        """The space that removing them frees."""

    def listing(self) -> dict[str, int]:
        """The bytes that each name frees. They add up to `nbytes`."""
        sizes, listing, snapshots = dict(self._sizes), dict[str, int](), self._repository / "snapshots"
        for path in filter(lambda path: path.is_relative_to(snapshots), self._sizes):
            name = "/".join(path.relative_to(snapshots).parts[1:]) or path.name
            listing[name] = listing.get(name, 0) + sum(sizes.pop(step, 0) for step in _chain(path))
        return listing | ({"(records and unfinished downloads)": sum(sizes.values())} if sizes else {})

    def remove(self) -> None:
        for path in self._sizes:
            path.unlink(missing_ok=True)
        for folder, _, _ in os.walk(self._repository, topdown=False) if self._is_whole else ():
            with suppress(OSError):  # It holds a blob that another repository shares.
                os.rmdir(folder)


def _size(path: Path) -> int:
    return 0 if path.is_symlink() else path.stat().st_size


def _entries(folder: Path) -> Iterator[Path]:
    """Every file and link under a folder. No link is followed."""
    for parent, folders, files in os.walk(folder):
        yield from (Path(parent, name) for name in files)
        yield from filter(Path.is_symlink, (Path(parent, name) for name in folders))


def _chain(path: Path) -> Iterator[Path]:
    """A path, and each link or file that it leads to in turn."""
    seen = set()
    while (path := Path(os.path.realpath(path.parent), path.name)) not in seen:
        seen.add(path)
        yield path
        if path.is_symlink():
            path = path.parent / path.readlink()
