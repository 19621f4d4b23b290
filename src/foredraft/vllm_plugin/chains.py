"""Greedy drafts from a small model, for texts that grow. vLLM verifies only chains, and takes no probabilities."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from foredraft.cache.pages import PagePool, PageTable
from foredraft.models.decoder import Decoder
from foredraft.ops.rows import Rows

MAX_LAG = 32
"""A text with more unread tokens gets no draft, so that a long prompt cannot hold up the drafts of other texts."""


@dataclass
class _Text:
    shared: bool
    tokens: list[int] = field(default_factory=list)
    table: PageTable = field(default_factory=PageTable)
    guessed: list[int] = field(default_factory=list)
    """The drafts whose keys and values follow the tokens' in the cache."""

    @property
    def lag(self) -> int:
        return len(self.tokens) - self.table.num_computed_tokens


class Chains:
    """Texts are known by number. One that outgrows the cache or the model's context gets no drafts."""

    def __init__(self, decoder: Decoder, pool: PagePool, target_vocabulary: int) -> None:
        self._decoder = decoder
        self._pool = pool
        self._target_vocabulary = target_vocabulary
        self._context_limit = decoder.config.context_limit(None)
        self._texts: dict[int, _Text] = {}

    def open(self, number: int, *, shared: bool) -> None:
        """Begin a text. Those that are `shared` reuse one another's prefixes."""
        self._texts[number] = _Text(shared)

    def extend(self, number: int, tokens: Sequence[int]) -> None:
        text, vocabulary = self._texts[number], self._decoder.config.vocab_size
        for guess, token in zip(text.guessed, tokens[:-1], strict=False):  # the last is read for its logits
            if guess != token:
                break
            text.table.num_computed_tokens += 1
        text.guessed = []
        text.tokens += (token if 0 <= token < vocabulary else 0 for token in tokens)

    def close(self, number: int) -> None:
        self._pool.shrink(self._texts.pop(number).table, 0)

    def read_ahead(self) -> bool:
        """Read a little of the oldest text that is too far behind to draft. Returns False if there is none."""
        for text in self._texts.values():
            if text.lag > MAX_LAG and self._reserve(text, 0):
                start = text.table.num_computed_tokens
                end = min(start + MAX_LAG, len(text.tokens) - 1)
                if start < end:
                    rows = Rows()
                    rows.add_sequence(text.table.pages, text.tokens[start:end], start)
                    self._decoder.run(rows)
                    self._mark_read(text, end)
                return True
        return False

    def draft(self, lengths: Mapping[int, int]) -> dict[int, list[int]]:
        drafts: dict[int, list[int]] = {
            number: []
            for number, length in lengths.items()
            if self._reserve(self._texts[number], length - 1) and self._texts[number].lag <= MAX_LAG
        }
        while growing := [number for number, draft in drafts.items() if len(draft) < lengths[number]]:
            rows = Rows()
            for number in growing:
                text, draft = self._texts[number], drafts[number]
                start = (
                    len(text.tokens) + len(draft) - 1
                    if draft
                    else min(text.table.num_computed_tokens, len(text.tokens) - 1)
                )
                rows.add_sequence(text.table.pages, draft[-1:] or text.tokens[start:], start)
                rows.want_logits()
            best = np.asarray(self._decoder.run(rows))[:, : self._target_vocabulary].argmax(axis=1)
            for number, token in zip(growing, best.tolist(), strict=True):
                drafts[number].append(token)
        for number, draft in drafts.items():
            text = self._texts[number]
            text.guessed = draft[:-1]
            self._mark_read(text, len(text.tokens))
        return drafts

    def _reserve(self, text: _Text, drafts: int) -> bool:
        slots = len(text.tokens) + drafts
        if slots > self._context_limit:
            return False
        if text.shared and not text.table.pages:
            text.table = self._pool.open(text.tokens)
        return self._pool.grow(text.table, slots)

    def _mark_read(self, text: _Text, length: int) -> None:
        text.table.num_computed_tokens = length
        if text.shared:
            self._pool.publish(text.table, text.tokens)
