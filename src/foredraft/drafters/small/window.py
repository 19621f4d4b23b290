"""A KV cache in which a small model reads only the end of a long text.

Such a window has positions of its own, so it cannot use the target's pages.
"""

from collections.abc import Collection
from typing import Protocol

from foredraft.cache.pages import PagePool
from foredraft.cache.table import PageTable
from foredraft.models.decoder import Decoder
from foredraft.ops.rows import PAGE_SIZE

CPU_WINDOW = 1536
"""On a CPU, reading more of a text than these last tokens costs more than the drafts can repay.

A model that reads this much drafts as well as from the whole text. With half of it, summaries take 1.7 times the steps.
"""
DRAFT_ROOM = 64
"""Positions that are left free for the draft."""


class Text(Protocol):
    tokens: list[int]
    table: PageTable


class WindowCache:
    """Gives out `pages` pages of the decoder's cache, from the id `first_page` on."""

    def __init__(self, decoder: Decoder, pages: int, first_page: int = 0) -> None:
        self.decoder = decoder
        self.pool = PagePool(pages, first_page=first_page)
        capacity = min(decoder.config.max_positions, pages * PAGE_SIZE)
        longest = max(capacity - DRAFT_ROOM, capacity // 2)
        self.window = longest if decoder.backend.accelerated else min(longest, CPU_WINDOW)
        """The most tokens of a text that the model reads."""
        self._holders: dict[Text, None] = {}  # those that have pages, the least recently used first

    def open(self, text: Text) -> None:
        """Cut a text to the window, and find its cached prefix.

        One that has outgrown the window starts again from its first token and at least half a window. It loses whole
        quarters, so that the next turn of a conversation usually starts at the same token and finds it cached.
        """
        if len(text.tokens) > self.window:
            self.release(text)
            spare, quarter = len(text.tokens) - 1 - self.window // 2, max(1, self.window // 4)
            del text.tokens[1 : 1 + spare // quarter * quarter]
        if not text.table.pages:
            text.table = self.pool.open(text.tokens, text.table.scope)
        self._holders.pop(text, None)
        if text.table.pages:
            self._holders[text] = None

    def release(self, text: Text) -> None:
        self.pool.shrink(text.table, 0)
        text.table = PageTable(scope=text.table.scope)
        self._holders.pop(text, None)

    def reserve(self, text: Text, slots: int, busy: Collection[Text]) -> bool:
        """The engine does not say when a request ends, so pages are taken from the least recently used idle texts."""
        while not self.pool.grow(text.table, slots):
            oldest = next((other for other in self._holders if other is not text and other not in busy), None)
            if oldest is None:
                return False
            self.release(oldest)
        self._holders[text] = None
        return True

    def mark_computed(self, text: Text, length: int) -> None:
        if length > text.table.num_computed_tokens:
            text.table.num_computed_tokens = length
            self.pool.publish(text.table, text.tokens)
