"""A model's KV cache: the keys and values themselves. `pages.py` decides which page belongs to which sequence."""

from collections.abc import Sequence

from foredraft.ops.protocol import Backend, CacheSpec, Forward, Runner
from foredraft.ops.rows import locate


class KVCache:
    def __init__(self, spec: CacheSpec, pages: int, backend: Backend) -> None:
        self._backend = backend
        self._store = backend.kv_store(spec, pages)

    def compile(self, forward: Forward) -> Runner:
        """Turn a forward function into a pass that reads and writes this cache."""
        return self._backend.compile(forward, self._store)

    def commit(self, pages: Sequence[int], path: Sequence[int], start: int) -> None:
        """Make the accepted path of a draft tree part of its sequence.

        `path` lists the slots of the accepted nodes in rising order. Their keys and values move to consecutive slots
        from `start` on, where plain decoding would have written them. Rejected nodes are simply overwritten later.
        """
        moves = [(locate(pages, old), locate(pages, new)) for new, old in enumerate(path, start) if new != old]
        if moves:
            self._store.copy(*zip(*moves, strict=True))
