"""A model's KV cache: the keys and values themselves. `pages.py` decides which page belongs to which sequence."""

from typing import Literal

from foredraft.cache.transient import TransientPages, TransientSize
from foredraft.ops.arrays import Array
from foredraft.ops.cache_spec import CacheSpec, is_transient, reach, state_shapes
from foredraft.ops.cpu.backend import CpuStore
from foredraft.ops.protocol import Backend, Forward, Runner
from foredraft.ops.row_arrays import RowArrays
from foredraft.ops.rows import PAGE_SIZE, Rows


class KVCache:
    def __init__(self, spec: CacheSpec, pages: int, backend: Backend, transient: TransientSize | None = None) -> None:
        """Without `transient`, every layer keeps every page, and a recurrent layer replays its whole sequence."""
        if transient and not state_shapes(spec):  # The size may have been planned for a drafter's states too.
            transient = transient._replace(states=0) if reach(spec) else None
        self.transient = TransientPages(transient, reach(spec)) if transient else None
        """This must be given to the `PagePool` whose tables the passes use."""
        self.pages = pages
        self._spec, self._backend = spec, backend
        self._transient_layers = tuple(filter(is_transient, spec))
        self.prefill_rows = transient.prefill_rows if transient else backend.prefill_rows
        """The most prompt tokens in one pass."""
        transient_pages, states = (transient.pages, transient.states) if transient else (pages, 0)
        self._store = backend.kv_store(spec, pages, transient_pages, max(1, states))
        self.is_native = isinstance(self._store, CpuStore)

    @property
    def transient_bytes(self) -> int:
        """The size of the transient pages and the states that have been used."""
        if not self.transient:
            return 0
        page, state = (size(self._transient_layers) for size in (self._backend.page_bytes, self._backend.state_bytes))
        return self.transient.pages.touched * page + self.transient.states.touched * state

    def memory(self, kind: Literal["pages", "transient", "states"]) -> list[Array]:
        """The bytes of a native cache, as an array [pages or states, bytes] for each layer of one kind."""
        assert isinstance(self._store, CpuStore)
        store, layers = self._store.pages, [(index, layer) for index, layer in enumerate(self._spec) if layer]
        if kind == "states":
            return [store.state_memory(index) for index, layer in layers if state_shapes((layer,))]
        return [store.page_memory(index) for index, layer in layers if is_transient(layer) == (kind == "transient")]

    def compile(self, forward: Forward) -> Runner:
        """Turn a forward function into a pass that reads and writes this cache.

        `RowArrays` must come with their transient tables and states.
        """
        run, transient = self._backend.compile(forward, self._store), self.transient
        return (lambda rows: run(transient.resolve(rows) if isinstance(rows, Rows) else rows)) if transient else run

    def compile_without_cache(self, forward: Forward) -> Runner:
        """The same for a pass that attends to nothing, so that any pages will do for its rows."""
        return self._backend.compile(forward, self._store)

    def move(self, rows: RowArrays, slots: Array) -> None:
        """Move what each row has written to another slot of its sequence, or leave it if that is -1.

        This makes the accepted paths of a batch's trees part of their sequences, as part of a launch. Rejected nodes
        are simply overwritten later. A slot may not be moved after another has been moved into it.
        """
        self.move_slots(rows.tables, rows.transient_tables, rows.sequences, rows.slots, slots)

    def move_slots(
        self, tables: Array, transient_tables: Array | None, sequences: Array, sources: Array, slots: Array
    ) -> tuple[()]:
        """The same for any slots of these sequences. It can be the whole work of a launch."""
        xp = self._backend.arrays
        if xp.on_host:
            if not len(moved := (slots >= 0).nonzero()[0]):
                return ()
            sequences, sources, slots = sequences[moved], sources[moved], slots[moved]

        def copy(tables: Array, *, transient: bool) -> None:
            old, new = (
                tables[sequences, each // PAGE_SIZE] * PAGE_SIZE + each % PAGE_SIZE for each in (sources, slots)
            )
            self._store.copy(old, xp.where(slots >= 0, new, -1), transient=transient)

        copy(tables, transient=False)
        if self._transient_layers:
            copy(tables if transient_tables is None else transient_tables, transient=True)
        return ()
