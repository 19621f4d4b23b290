"""A model's KV cache: the keys and values themselves. `pages.py` decides which page belongs to which sequence."""

from collections.abc import Sequence

from foredraft.cache.transient import TransientPages, TransientSize
from foredraft.ops.cache_spec import CacheSpec, is_transient, reach
from foredraft.ops.protocol import Backend, Forward, Runner
from foredraft.ops.rows import locate


class KVCache:
    def __init__(self, spec: CacheSpec, pages: int, backend: Backend, transient: TransientSize | None = None) -> None:
        """Without `transient`, every layer keeps every page, and a recurrent layer replays its whole sequence."""
        self.transient = TransientPages(transient, reach(spec)) if transient else None
        """This must be given to the `PagePool` whose tables the passes use."""
        self._backend = backend
        self._transient_layers = tuple(filter(is_transient, spec))
        self.prefill_rows = transient.prefill_rows if transient else backend.prefill_rows
        """The most prompt tokens in one pass."""
        transient_pages, states = (transient.pages, transient.states) if transient else (pages, 0)
        self._store = backend.kv_store(spec, pages, transient_pages, max(1, states))

    @property
    def transient_bytes(self) -> int:
        """The size of the transient pages and the states that have been used."""
        if not self.transient:
            return 0
        page, state = (size(self._transient_layers) for size in (self._backend.page_bytes, self._backend.state_bytes))
        return self.transient.pages.touched * page + self.transient.states.touched * state

    def compile(self, forward: Forward) -> Runner:
        """Turn a forward function into a pass that reads and writes this cache."""
        run, transient = self._backend.compile(forward, self._store), self.transient
        return (lambda rows: run(transient.resolve(rows))) if transient else run

    def compile_without_cache(self, forward: Forward) -> Runner:
        """The same for a pass that attends to nothing, so that any pages will do for its rows."""
        return self._backend.compile(forward, self._store)

    def commit(self, pages: Sequence[int], path: Sequence[int], start: int) -> None:
        """Make the accepted path of a draft tree part of its sequence.

        `path` lists the slots of the accepted nodes in rising order. What they hold moves to consecutive slots from
        `start` on, where plain decoding would have written it. Rejected nodes are simply overwritten later.
        """
        if not (moves := [(old, new) for new, old in enumerate(path, start) if new != old]):
            return
        self._copy(pages, moves, transient=False)
        if self._transient_layers:
            self._copy(self.transient.translate(pages) if self.transient else pages, moves, transient=True)

    def _copy(self, pages: Sequence[int], moves: Sequence[tuple[int, int]], *, transient: bool) -> None:
        sources, destinations = ([locate(pages, slot) for slot in slots] for slots in zip(*moves, strict=True))
        self._store.copy(sources, destinations, transient=transient)
