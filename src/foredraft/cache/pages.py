"""Who owns which page of the KV cache. The target and its drafter keep their keys under the same page ids."""

import hashlib
from array import array
from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator, Sequence

from foredraft.cache.table import PageTable, pages_for
from foredraft.cache.tails import Tails, tail_length
from foredraft.cache.transient import TransientPages
from foredraft.ops.rows import PAGE_SIZE


class PagePool:
    """Reference-counted pages. A full page never changes, so sequences of one scope and prefix can share it.

    A full page that nobody holds stays idle, for reuse, until its room is needed.

    A drafter's part of a page may depend on the `lookahead` tokens after it. Those must then match too.

    `transient` is for a model whose layers do not all keep every page. Each table must then be opened and closed.
    """

    def __init__(
        self,
        size: int,
        lookahead: int = 0,
        transient: TransientPages | None = None,
        first_page: int = 0,
        tails: Tails | None = None,
    ) -> None:
        if tails:
            tails.clear()
        self.tails = tails
        if transient:
            transient.clear()
        self.transient = transient
        self.size = size
        self.lookahead = lookahead
        self.touched = 0
        """How many pages have ever been used. The others take no memory."""
        self._first_page = first_page
        self._holders: Counter[int] = Counter()
        self._free: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # the first is evicted first
        self._page_of: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}
        self._drafted: set[int] = set()  # shared pages that the drafter has filled too

    @property
    def available(self) -> int:
        return self.size - len(self._holders)

    @property
    def spare_slots(self) -> int:
        """The most slots that a sequence could have beyond its committed tokens."""
        transient = self.transient
        return transient.spare_slots if transient and transient.size.pages < self.size else self.size * PAGE_SIZE

    def open(self, tokens: Sequence[int], scope: bytes | None = b"") -> PageTable:
        """A table that holds the longest cached prefix. The last token is left out: its logits are needed."""
        table = PageTable(num_tokens=len(tokens), scope=scope)
        for digest in self.digests(tokens, scope, 0, len(tokens) - 1):
            if (page := self._page_of.get(digest)) is None:
                break
            self._idle.pop(page, None)
            self._holders[page] += 1
            if page in self._drafted and table.num_draft_computed_tokens == table.num_computed_tokens:
                table.num_draft_computed_tokens += PAGE_SIZE
            table.pages.append(page)
            table.digests.append(digest)
            table.num_computed_tokens += PAGE_SIZE
        if self.transient:
            self.transient.open(table)
        return table

    def copy_tail(self, table: PageTable, prompt: Sequence[int]) -> None:
        """Move a table that has just been opened on to the prompt's last token, if some page holds its tail."""
        if self.tails and (source := self.tails.find(table, prompt)) is not None and self.grow(table, len(prompt)):
            self.tails.copy(source, table.pages[-1])  # A source that was free may have become this very page.
            table.num_computed_tokens += tail_length(len(prompt))
            self.tails.add(table, prompt)

    def close(self, table: PageTable) -> None:
        if self.transient:
            self.transient.close(table)
        self.shrink(table, 0)

    def grow(self, table: PageTable, slots: int) -> bool:
        """Add pages until the table has this many slots. Adds none, and returns False, if there are too few."""
        missing = pages_for(slots) - len(table.pages)
        if missing <= 0:
            return True
        if missing > self.available:
            return False
        if self.transient and not self.transient.has_room(table, pages_for(slots), self.size):
            return False
        table.pages += (self._allocate() for _ in range(missing))
        if self.transient:
            self.transient.resize(table)
        return True

    def shrink(self, table: PageTable, slots: int) -> None:
        """Give back the pages beyond this many slots, last first, so that a prefix is evicted from its end."""
        while len(table.pages) > pages_for(slots):
            page = table.pages.pop()
            self._holders[page] -= 1
            if not self._holders[page]:
                del self._holders[page]
                if page in self._digest_of:
                    self._idle[page] = None
                else:
                    self._free.append(page)
        if self.transient:
            self.transient.resize(table)

    def publish(self, table: PageTable, tokens: Sequence[int]) -> None:
        """Offer the table's newly filled pages to other sequences."""
        table.num_tokens = len(tokens)
        if self.transient:
            self.transient.advance(table)
        known, previous = len(table.digests), table.digests[-1] if table.digests else table.scope
        for index, digest in enumerate(self.digests(tokens, previous, known, table.num_computed_tokens), known):
            table.digests.append(digest)
            if digest not in self._page_of:
                self._page_of[digest], self._digest_of[table.pages[index]] = table.pages[index], digest
        for page in reversed(
            table.pages[: min(table.num_computed_tokens, table.num_draft_computed_tokens) // PAGE_SIZE]
        ):
            if page in self._drafted:
                break
            self._drafted.add(page)

    def forget_prefixes(self) -> None:
        if self.transient:
            self.transient.forget_checkpoints()
        if self.tails:
            self.tails.clear()
        self._free += self._idle
        for record in (self._idle, self._page_of, self._digest_of):
            record.clear()

    def audit(self, tables: Iterable[PageTable]) -> None:
        """Assert that every page is held by exactly the tables that list it, or is idle, or is free."""
        assert self._holders == Counter(page for table in tables for page in table.pages)
        assert sorted([*self._holders, *self._idle, *self._free]) == [
            self._first_page + index for index in range(self.touched)
        ]
        assert self._page_of == {digest: page for page, digest in self._digest_of.items()}
        assert self._idle.keys() == self._digest_of.keys() - self._holders.keys()

    def digests(self, tokens: Sequence[int], previous: bytes | None, first_page: int, length: int) -> Iterator[bytes]:
        """The chained hashes of the pages, from `first_page` on, that the first `length` tokens fill.

        The chain starts from the scope. Without one, pages have no hashes, and so can never be found.
        """
        if previous is None:
            return
        for page in range(first_page, min(length, len(tokens) - self.lookahead) // PAGE_SIZE):
            content = array("i", tokens[page * PAGE_SIZE : (page + 1) * PAGE_SIZE + self.lookahead])
            previous = hashlib.sha256(previous + content.tobytes()).digest()
            yield previous

    def _allocate(self) -> int:
        if self._free:
            page = self._free.pop()
        elif self.touched < self.size:
            page = self._first_page + self.touched
            self.touched += 1
        else:
            page, _ = self._idle.popitem(last=False)
            del self._page_of[self._digest_of.pop(page)]
        if self.transient:
            self.transient.drop(page)
        if self.tails:
            self.tails.drop(page)
        self._drafted.discard(page)
        self._holders[page] = 1
        return page
