"""The recurrent states of a small model, which may lag far behind the target's and so cannot share their ids."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from foredraft.cache.checkpoints import HEADER_TOKENS
from foredraft.cache.pages import PagePool
from foredraft.cache.table import PageTable, pages_for
from foredraft.cache.transient import TransientPages
from foredraft.drafters.base import Context
from foredraft.errors import ForedraftError
from foredraft.ops.arrays import Array, Arrays
from foredraft.ops.row_arrays import padded_lists, padded_states, replay_room, table_width
from foredraft.ops.rows import PAGE_SIZE

_REWRITTEN = 2  # A pass may compute so many of the last committed tokens again, so no state is saved among them.


class Recurrence(NamedTuple):
    """These fields of `RowArrays`, for the passes of one step. Without them, a model's layers keep every page."""

    transient_tables: Array | None = None
    states: Array | None = None
    most_replayed: int = 0


NO_RECURRENCE = Recurrence()


class DraftStates:
    """Gives each sequence a second page table, under whose ids its states, records and checkpoints are lent.

    There `num_computed_tokens` is how far a state may be saved, and `num_draft_computed_tokens` is how far the records
    go. The keys and values stay under the target's page ids.
    """

    def __init__(self, transient: TransientPages, pages: int, xp: Arrays) -> None:
        self._transient = transient
        self._pool = PagePool(pages, transient=transient)
        self._xp = xp
        self._tables: dict[Context, PageTable] = {}  # the least recently used first
        self._partings: dict[Context, int] = {}  # for new tables, where the text parts from earlier ones

    def resume(self, contexts: Collection[Context]) -> set[Context]:
        """Take the sequences back to where their states are. Returns those that lost what their last passes wrote."""
        opened = set()
        for context in contexts:
            drafted, table = context.table.num_draft_computed_tokens, self._tables.get(context)
            if table is None or drafted < table.num_computed_tokens:
                for other in [other for other in self._tables if other.seat == context.seat]:
                    self._close(other)
                known = context.tokens[: 1 + min(drafted, len(context.tokens) - _REWRITTEN)]
                table = self._pool.open(known if context.reuses_prefix else (), context.scope)
                table.num_draft_computed_tokens, self._partings[context] = table.num_computed_tokens, drafted
                opened.add(context)
            self._tables.pop(context, None)
            self._tables[context] = table
            context.table.num_draft_computed_tokens = min(drafted, table.num_draft_computed_tokens)
        return opened

    def plan(self, batch: Sequence[Context | None], ends: Mapping[Context, int], *, drafts: bool) -> Recurrence:
        """Lend what passes over a batch need, in which these resumed sequences reach so many tokens. They must be run.

        With `drafts` they may also write to any later slot.
        """
        tables, written = {context: self._tables[context] for context in ends}, set()
        for context, table in tables.items():
            self._fit(context, context.table.capacity if drafts else max(table.capacity, len(context.tokens)), ends)
            first, end = table.num_computed_tokens // PAGE_SIZE, None if drafts else pages_for(ends[context])
            written.update(table.pages[first:end])
        self._transient.lend(written)
        settled = [max(0, min(end, len(context.tokens) - _REWRITTEN)) for context, end in ends.items()]
        planned = self._transient.plan_states([table.pages for table in tables.values()], settled)
        plans: dict[Context | None, Sequence[tuple[int, int]]] = dict(zip(ends, planned, strict=True))
        pages = [self._transient.translate(tables[each].pages) if each in tables else [] for each in batch]
        # A prefill replays only the tokens before its own rows, but a draft's later passes replay the first one's too.
        lengths = ends if drafts else {each: table.num_draft_computed_tokens + 1 for each, table in tables.items()}
        replayed = max(length - plans[each][0][0] for each, length in lengths.items())
        for (context, table), length in zip(tables.items(), settled, strict=True):
            table.num_computed_tokens, table.num_draft_computed_tokens = length, ends[context]
            self._pool.publish(table, context.tokens[:-1])
        return Recurrence(
            transient_tables=padded_lists(pages, 0, table_width(self._xp, max(map(len, pages)))),
            states=padded_states([plans.get(each, [(0, 0)]) for each in batch]),
            most_replayed=replay_room(replayed),
        )

    def _fit(self, context: Context, slots: int, busy: Collection[Context]) -> None:
        """The engine does not say when a request ends, so room is taken from the least recently used tables."""
        pool, table = self._pool, self._tables[context]
        table.num_tokens = len(context.tokens) - 1
        pool.shrink(table, slots)
        pool.size += max(0, pages_for(slots) - len(table.pages) - pool.available)  # Its pages are only numbers.
        while not pool.grow(table, slots):
            if (oldest := next((other for other in self._tables if other not in busy), None)) is None:
                raise ForedraftError("The draft model's states do not fit in memory; lower max_batch.")
            self._close(oldest)
        if (parting := self._partings.pop(context, None)) is not None:
            self._transient.want_checkpoints(table, [parting, len(context.prompt) - HEADER_TOKENS])

    def _close(self, context: Context) -> None:
        self._pool.close(self._tables.pop(context))
        self._partings.pop(context, None)
