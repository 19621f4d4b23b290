"""Lets the samples of one prompt share the prefill of its tail: the tokens in the page that holds its last token.

The prefix cache shares only full pages, so each sample would compute up to a page of the prompt again. Samples write
different tokens into the tail's page, so each gets a copy of it.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from foredraft.cache.table import PageTable
from foredraft.ops.rows import PAGE_SIZE

_Key = tuple[bytes | None, tuple[int, ...]]


def tail_length(prompt_tokens: int) -> int:
    """How many tokens a copy saves. The last token is computed again, since its logits are needed."""
    return (prompt_tokens - 1) % PAGE_SIZE


class Tails:
    """Remembers which page holds a prompt's tail, until that page is allocated again. It keeps no page alive."""

    def __init__(self, memory: Sequence[NDArray[np.uint8]]) -> None:
        """`memory` has an array [pages, bytes] for each layer of the target and of a drafter that reads its states."""
        self._memory = memory
        self._page_of: dict[_Key, int] = {}
        self._key_of: dict[int, _Key] = {}

    def add(self, table: PageTable, prompt: Sequence[int]) -> None:
        """Note that the table holds the prompt, up to its last token at least."""
        if (key := _key(table, prompt)) and key not in self._page_of:
            self.drop(page := table.pages[(len(prompt) - 1) // PAGE_SIZE])
            self._page_of[key], self._key_of[page] = page, key

    def find(self, table: PageTable, prompt: Sequence[int]) -> int | None:
        """The page that continues a table which holds all of the prompt before its tail."""
        return self._page_of.get(key) if (key := _key(table, prompt)) else None

    def copy(self, source: int, page: int) -> None:
        for array in self._memory:
            array[page] = array[source]

    def drop(self, page: int) -> None:
        if key := self._key_of.pop(page, None):
            del self._page_of[key]

    def clear(self) -> None:
        self._page_of.clear()
        self._key_of.clear()


def _key(table: PageTable, prompt: Sequence[int]) -> _Key | None:
    before = (len(prompt) - 1) // PAGE_SIZE
    if table.scope is None or len(table.digests) < before or not tail_length(len(prompt)):
        return None
    return table.digests[before - 1] if before else table.scope, tuple(prompt[before * PAGE_SIZE :])
