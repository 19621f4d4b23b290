"""Saves the KV cache of preambles, so that they outlive the process. A preamble is a system prompt and a list of tools.

It is saved in chunks of pages, each named by the hash of its last page, which covers the scope and every token before
it. So preambles that start alike share their first chunks. A model with transient layers saves its checkpoints too.
"""

from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from foredraft.cache.pages import PagePool
from foredraft.cache.table import PageTable
from foredraft.ops.rows import PAGE_SIZE

CHUNK_PAGES = 16

Bytes = NDArray[np.uint8]
_Parts = Sequence[tuple[Bytes, Sequence[int]]]
"""Arrays [pieces, bytes] of a KV store, each with the pieces of it that one file holds."""


class Files(Protocol):
    def has(self, name: bytes) -> bool: ...

    def read(self, name: bytes, size: int) -> Bytes | None:
        """The content, or None unless it is exactly what was written under this name."""

    def write(self, name: bytes, content: Bytes) -> None: ...

    def touch(self, names: Sequence[bytes]) -> None:
        """Note that these were used. When room is needed, the last of them goes first."""


class SavedPrefixes:
    def __init__(self, files: Files, pages: Sequence[Bytes], transient: Sequence[Bytes], states: Sequence[Bytes]):
        """The arrays are the memory of each layer that keeps every page, of the others, and of recurrent states."""
        self._files = files
        self._pages, self._transient, self._states = pages, transient, states

    def restore(self, pool: PagePool, preamble: Sequence[int], scope: bytes) -> None:
        """Put as much of a preamble into the prefix cache as the files hold."""
        digests = list(pool.digests(preamble, scope, 0, len(preamble)))
        table = pool.open([*preamble, 0], scope)
        try:
            ends = self._chunk_ends(digests, len(table.pages))
            if pool.grow(table, max(ends, default=0) * PAGE_SIZE):
                self._fill(pool, table, digests, ends)
                pool.publish(table, preamble)
        finally:
            pool.close(table)

    def save(self, pool: PagePool, table: PageTable, first: int, pages: int) -> int:
        """Save the chunks that are complete, from page `first` of a preamble of so many. Returns the next `first`."""
        while first < pages and (end := min(first + CHUNK_PAGES, pages)) <= _filled_pages(table):
            self._write(table.digests[end - 1], [(array, table.pages[first:end]) for array in self._pages])
            for page, digest in zip(table.pages[first:end], table.digests[first:end], strict=True):
                if pool.transient and (checkpoint := pool.transient.checkpoint_at(page)):
                    self._write(_checkpoint_name(digest), self._checkpoint_parts(*checkpoint))
            first = end
            if first == pages:
                self._files.touch(list(_names(table.digests[:pages], with_checkpoints=bool(pool.transient))))
        return first

    def _fill(self, pool: PagePool, table: PageTable, digests: Sequence[bytes], ends: Sequence[int]) -> None:
        """Read the chunks, and move the table on to their end, or else to the last checkpoint among them."""
        filled = self._read_chunks(table, digests, len(table.digests), ends)
        if not pool.transient:
            table.num_computed_tokens = filled * PAGE_SIZE
            return
        for end in range(min(filled, len(digests)), table.num_computed_tokens // PAGE_SIZE, -1):
            pages = end - pool.transient.first_page(end * PAGE_SIZE)
            size = pages * sum(each.shape[1] for each in self._transient) + sum(each.shape[1] for each in self._states)
            if (content := self._files.read(_checkpoint_name(digests[end - 1]), size)) is not None:
                _scatter(content, self._checkpoint_parts(*pool.transient.install(table, end * PAGE_SIZE)))
                table.num_computed_tokens = end * PAGE_SIZE
                return

    def _chunk_ends(self, digests: Sequence[bytes], known: int) -> list[int]:
        """The ends of the saved chunks that follow so many pages. Only the last may be shorter than usual."""
        ends = []
        for start in range(known - known % CHUNK_PAGES, len(digests), CHUNK_PAGES):
            candidates = range(min(start + CHUNK_PAGES, len(digests)), max(start, known), -1)
            if end := next((each for each in candidates if self._files.has(digests[each - 1])), 0):
                ends.append(end)
            if end != start + CHUNK_PAGES:
                break
        return ends

    def _read_chunks(self, table: PageTable, digests: Sequence[bytes], filled: int, ends: Sequence[int]) -> int:
        """Returns how many pages are filled. A page that was filled already gets the same bytes again."""
        for end in ends:
            parts = [(array, table.pages[filled - filled % CHUNK_PAGES : end]) for array in self._pages]
            size = sum(array.shape[1] * len(ids) for array, ids in parts)
            if (content := self._files.read(digests[end - 1], size)) is None:
                break
            _scatter(content, parts)
            filled = end
        return filled

    def _checkpoint_parts(self, pages: Sequence[int], states: Sequence[int]) -> _Parts:
        return [*((array, pages) for array in self._transient), *((array, states) for array in self._states)]

    def _write(self, name: bytes, parts: _Parts) -> None:
        if not self._files.has(name):
            pieces = [array[piece] for array, ids in parts for piece in ids]
            self._files.write(name, np.concatenate([np.empty(0, np.uint8), *pieces]))


def _filled_pages(table: PageTable) -> int:
    """A table may have found pages whose transient layers it has yet to compute again."""
    return min(len(table.digests), table.num_computed_tokens // PAGE_SIZE)


def _names(digests: Sequence[bytes], *, with_checkpoints: bool) -> Iterator[bytes]:
    """Those of the files that a preamble may have, in order."""
    for end, digest in enumerate(digests, 1):
        if end % CHUNK_PAGES == 0 or end == len(digests):
            yield digest
        if with_checkpoints:
            yield _checkpoint_name(digest)


def _checkpoint_name(digest: bytes) -> bytes:
    return b"checkpoint" + digest


def _scatter(content: Bytes, parts: _Parts) -> None:
    start = 0
    for array, ids in parts:
        end = start + len(ids) * array.shape[1]
        array[ids], start = content[start:end].reshape(len(ids), -1), end
