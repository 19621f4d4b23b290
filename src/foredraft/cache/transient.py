"""Who owns the memory of the layers that read only recent tokens: sliding windows, convolutions and recurrent states.

Such a layer keeps a page's tokens in a *transient page*, which is lent to that page only while some sequence can still
read it. A recurrent state is lent to a page in the same way, and is the state after that page's last token. Nothing is
counted: when memory is needed, whatever no sequence and no checkpoint needs is taken back.

A sequence can resume only where all of that is still there. A *checkpoint* keeps it there for a later request.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from foredraft.cache.checkpoints import EXPECTED, POSSIBLE, Checkpoint, Checkpoints, regular_lengths
from foredraft.cache.table import PageTable, pages_for
from foredraft.ops.rows import PAGE_SIZE, Rows

STATES_PER_SEQUENCE = 2  # A pass reads one state, and may save the next.


class TransientSize(NamedTuple):
    pages: int
    states: int
    """This is 0 for a model without recurrent states."""
    prefill_rows: int
    """The most prompt tokens in one pass, for which some of the pages are set aside."""


def pages_per_sequence(reach: int) -> int:
    """The most transient pages that a sequence holds between passes, if no layer reads more than `reach` slots."""
    return pages_for(reach) + 2


class _Loans:
    """Numbered pieces of memory, each lent to one page."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.ids: dict[int, int] = {}
        self.free: list[int] = []
        self.unpinned: set[int] = set()
        """The pages with a piece that no checkpoint needs."""
        self._pins: Counter[int] = Counter()

    @property
    def touched(self) -> int:
        """Pieces from this id up have never been used, and take no memory."""
        return len(self.ids) + len(self.free)

    @property
    def is_full(self) -> bool:
        return len(self.ids) == self.size

    def lend(self, page: int) -> None:
        assert not self.is_full
        self.ids[page] = self.free.pop() if self.free else len(self.ids)
        if not self._pins[page]:
            self.unpinned.add(page)

    def take_back(self, pages: set[int]) -> None:
        self.free += (self.ids.pop(page) for page in pages if page in self.ids)
        self.unpinned -= pages

    def pin(self, pages: Sequence[int]) -> None:
        self._pins.update(pages)
        self.unpinned.difference_update(pages)

    def unpin(self, pages: Sequence[int]) -> None:
        self._pins.subtract(pages)
        self.unpinned.update(page for page in pages if not self._pins[page] and page in self.ids)


@dataclass
class _Sequence:
    """An open table, as it was after its last step."""

    table: PageTable
    start: int
    """The page border from which it could resume. The next pass replays the tokens after that."""
    computed: int
    checkpoint: Checkpoint | None
    """The last one that it has passed."""
    luck: float


class TransientPages:
    def __init__(self, size: TransientSize, reach: int) -> None:
        """`reach` is the most slots that any transient layer reads for one token."""
        self.size = size
        self._reach = reach
        self._prefill_pages = pages_for(size.prefill_rows)
        self.clear()

    def clear(self) -> None:
        self.pages, self.states = _Loans(self.size.pages), _Loans(self.size.states)
        self._sequences: dict[int, _Sequence] = {}  # by the id of the table's list of pages, which `Rows` holds too
        self._claims: dict[int, int] = {}  # each one's `_claim`, so that a large batch need not work all out again
        self._filled: set[int] = set()  # the pages whose transient page holds all their tokens
        self._wanted: dict[int, float] = {}  # the pages that get a checkpoint once they are filled, with its chance
        self._checkpoints = Checkpoints()

    @property
    def spare_slots(self) -> int:
        """How many slots beyond its committed tokens a sequence can have when it runs alone."""
        return (self.size.pages - self._prefill_pages - pages_per_sequence(self._reach) - 1) * PAGE_SIZE

    def open(self, table: PageTable) -> None:
        """Take a table that holds a cached prefix back to where it can resume. It computes the rest again in place."""
        start, filled_from = 0, 0
        for index, page in enumerate(table.pages):
            filled_from, end = filled_from if page in self._filled else index + 1, (index + 1) * PAGE_SIZE
            if filled_from <= self.first_page(end) and (page in self.states.ids or not self.size.states):
                start = end
        table.num_computed_tokens = start
        last, luck = self._checkpoints.resume(table.pages[: start // PAGE_SIZE])
        self._sequences[id(table.pages)] = _Sequence(table, start, start, last, luck)
        self.resize(table)

    def want_checkpoints(self, table: PageTable, lengths: Iterable[int]) -> None:
        """Keep what is needed to resume from the last page border at or before each length, and at intervals."""
        first = table.num_computed_tokens // PAGE_SIZE
        for places, chance in ((regular_lengths(table.num_tokens, self._reach), POSSIBLE), (lengths, EXPECTED)):
            self._wanted |= {table.pages[end - 1]: chance for each in places if (end := each // PAGE_SIZE) > first}

    def has_room(self, table: PageTable, pages: int, pool_size: int) -> bool:
        """Whether every open table will get what it needs, if this one grows to so many pages."""
        if self.size.states and STATES_PER_SEQUENCE * len(self._sequences) > self.size.states:
            return False
        more = self._claim(self._sequences[id(table.pages)], pages) - self._claims[id(table.pages)]
        return (
            self.size.pages >= pool_size or self._prefill_pages + sum(self._claims.values()) + more <= self.size.pages
        )

    def resize(self, table: PageTable) -> None:
        """Note that the table has gained or lost pages."""
        if sequence := self._sequences.get(id(table.pages)):
            self._claims[id(table.pages)] = self._claim(sequence, len(table.pages))

    def advance(self, table: PageTable) -> None:
        """Note how far a step has taken the table, which lets go of what lies too far back."""
        sequence, end = self._sequences[id(table.pages)], table.num_computed_tokens // PAGE_SIZE
        self._filled.update(self.pages.ids.keys() & table.pages[sequence.computed // PAGE_SIZE : end])
        sequence.computed = table.num_computed_tokens
        for index in range(sequence.start // PAGE_SIZE, end):
            if table.pages[index] in self.states.ids or not self.size.states:
                sequence.start = (index + 1) * PAGE_SIZE
                if chance := self._wanted.pop(table.pages[index], None):
                    self._keep(sequence, chance)
        self.resize(table)

    def close(self, table: PageTable) -> None:
        """Keep a checkpoint where the table ends, for the next turn of its chat or for after its preemption."""
        sequence = self._sequences.pop(id(table.pages))
        del self._claims[id(table.pages)]
        if sequence.start and table.pages[sequence.start // PAGE_SIZE - 1] not in self._checkpoints:
            self._keep(sequence, self._checkpoints.reply_chance, ends_reply=True)

    def drop(self, page: int) -> None:
        """The page is about to hold other tokens."""
        self.pages.take_back({page})
        self.states.take_back({page})
        self._filled.discard(page)
        self._wanted.pop(page, None)
        self._forget(page)

    def checkpoint_at(self, page: int) -> tuple[list[int], list[int]] | None:
        """The transient pages and any state of the checkpoint after a page, if there is one."""
        if not (checkpoint := self._checkpoints.get(page)):
            return None
        return self.translate(checkpoint.pages), [self.states.ids[page]] if self.size.states else []

    def install(self, table: PageTable, length: int) -> tuple[list[int], list[int]]:
        """Move a table on to a checkpoint after so many tokens, and return its memory for the caller to fill."""
        pages = table.pages[self.first_page(length) : length // PAGE_SIZE]
        states = pages[-1:] if self.size.states else []
        self.lend(set(pages))
        self._lend(self.states, {page for page in states if page not in self.states.ids}, set(states))
        self._filled.update(pages)
        sequence = self._sequences[id(table.pages)]
        sequence.start = sequence.computed = length
        self._keep(sequence, POSSIBLE)
        return self.translate(pages), [self.states.ids[page] for page in states]

    def forget_checkpoints(self) -> None:
        for page in list(self._checkpoints):
            self._forget(page)

    def resolve(self, rows: Rows) -> Rows:
        """Lend what a pass will write, and return its rows with their `transient_tables` and `states`."""
        parts = [rows] if rows.aux_rows is None else [rows, rows.aux_rows]
        written = {
            part.tables[sequence][slot // PAGE_SIZE]
            for part in parts
            for sequence, slot in zip(part.sequences, part.slots, strict=True)
        }
        self.lend(written)
        resolved = [replace(part, transient_tables=list(map(self.translate, part.tables))) for part in parts]
        lengths = [0] * len(rows.tables)
        for sequence, prefix in zip(rows.sequences, rows.prefixes, strict=True):
            lengths[sequence] = max(lengths[sequence], prefix)
        states = self.plan_states(rows.tables, lengths) if self.size.states else rows.states
        return replace(resolved[0], aux_rows=resolved[1] if resolved[1:] else None, states=states)

    def lend(self, written: set[int]) -> None:
        """Give these pages their transient pages. Those of a prompt's chunk last only until the next call."""
        self._lend(self.pages, {page for page in written if page not in self.pages.ids}, written)

    def translate(self, pages: Sequence[int]) -> list[int]:
        """The transient page of each page. One that has none is never read, so any id will do for it."""
        ids = self.pages.ids
        return [ids.get(page, 0) for page in pages]

    def start_state(self, pages: Sequence[int]) -> tuple[int, int]:
        """The first pair of a sequence's `Rows.states`, from which a pass starts."""
        start = self._sequences[id(pages)].start
        return start, self.states.ids[_page_before(pages, start)] if start else 0

    def plan_states(self, tables: Sequence[Sequence[int]], lengths: Sequence[int]) -> list[Sequence[tuple[int, int]]]:
        """`Rows.states` for a pass that takes these sequences to so many committed tokens.

        Each saves its state at its last page border, and at those of its checkpoints if there is room.
        """
        starts = [self._sequences[id(pages)].start for pages in tables]
        borders = [range(start + PAGE_SIZE, end + 1, PAGE_SIZE) for start, end in zip(starts, lengths, strict=True)]
        last_pages = {_page_before(pages, own[-1]) for pages, own in zip(tables, borders, strict=True) if own}
        saved, spare = set(last_pages), self.size.states - STATES_PER_SEQUENCE * len(self._sequences)
        plans: list[Sequence[tuple[int, int]]] = []
        for pages, own in zip(tables, borders, strict=True):
            plan = [self.start_state(pages)]
            for border in own:
                if (page := _page_before(pages, border)) in self._wanted and len(saved) < len(last_pages) + spare:
                    saved.add(page)
                if page in saved and page not in self.states.ids:
                    self._lend(self.states, {page}, saved)
                    plan.append((border, self.states.ids[page]))
            plans.append(plan)
        return plans

    def _lend(self, loans: _Loans, pages: set[int], in_use: set[int]) -> None:
        """Memory that has been used is preferred to fresh memory, and that to a checkpoint's."""
        if len(loans.free) < len(pages):
            self._collect(loans, in_use)
        for page in pages:
            while loans.is_full:
                self._forget(self._checkpoints.choose_victim())
                self._collect(loans, in_use)
            loans.lend(page)

    def _collect(self, loans: _Loans, in_use: set[int]) -> None:
        sequences, unused = self._sequences.values(), loans.unpinned - in_use
        if loans is self.states:
            unused.difference_update(_page_before(each.table.pages, each.start) for each in sequences if each.start)
        else:
            unused.difference_update(*map(self._held, sequences))
            self._filled -= unused
        loans.take_back(unused)

    def _held(self, sequence: _Sequence) -> list[int]:
        """The pages that the sequence may still read. Those of the rest of its prompt are not among them yet."""
        table = sequence.table
        end = pages_for(sequence.computed) if sequence.computed < table.num_tokens - 1 else None
        return table.pages[self.first_page(sequence.start) : end]

    def _claim(self, sequence: _Sequence, pages: int) -> int:
        """The most transient pages that a sequence of so many pages will hold, beside those of a prompt's chunk."""
        committed = pages_for(sequence.table.num_tokens)
        held = pages_for(sequence.computed + 1) - self.first_page(sequence.start)
        return max(held, min(committed, pages_per_sequence(self._reach))) + max(0, pages - committed)

    def _keep(self, sequence: _Sequence, chance: float, *, ends_reply: bool = False) -> None:
        if sequence.table.scope is None:
            return
        pages = sequence.table.pages[self.first_page(sequence.start) : sequence.start // PAGE_SIZE]
        self._forget(pages[-1])
        sequence.checkpoint = Checkpoint(pages, sequence.start, sequence.checkpoint, chance, ends_reply, sequence.luck)
        self._checkpoints.add(sequence.checkpoint)
        self.pages.pin(pages)
        self.states.pin(pages[-1:])

    def _forget(self, page: int) -> None:
        if checkpoint := self._checkpoints.pop(page, None):
            self.pages.unpin(checkpoint.pages)
            self.states.unpin([page])

    def first_page(self, start: int) -> int:
        """The index of the first page that is read when the token at `start` is computed."""
        return max(0, start - self._reach) // PAGE_SIZE


def _page_before(pages: Sequence[int], border: int) -> int:
    return pages[border // PAGE_SIZE - 1]
