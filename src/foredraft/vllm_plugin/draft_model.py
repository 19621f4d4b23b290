"""Greedy drafts from a small model, for texts that grow. vLLM verifies only chains, and takes no probabilities."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from foredraft.cache.pages import PagePool, PageTable
from foredraft.models.decoder import Decoder
from foredraft.ops.rows import Rows

MAX_PENDING_TOKENS = 32
"""A text with more unread tokens gets no draft, so that a long prompt cannot hold up the drafts of other texts."""


@dataclass
class _Sequence:
    shared: bool
    tokens: list[int] = field(default_factory=list)
    table: PageTable = field(default_factory=PageTable)
    cached_draft: list[int] = field(default_factory=list)
    """The drafts whose keys and values follow the tokens' in the cache."""

    @property
    def num_pending_tokens(self) -> int:
        return len(self.tokens) - self.table.num_computed_tokens


class DraftModel:
    """Texts are known by number. One that outgrows the cache or the model's context gets no drafts."""

    def __init__(self, decoder: Decoder, pool: PagePool, target_vocabulary: int) -> None:
        self._decoder = decoder
        self._pool = pool
        self._target_vocabulary = target_vocabulary
        self._context_limit = decoder.config.context_limit(None)
        self._sequences: dict[int, _Sequence] = {}

    def open(self, number: int, *, shared: bool) -> None:
        """Begin a text. Those that are `shared` reuse one another's prefixes."""
        self._sequences[number] = _Sequence(shared)

    def extend(self, number: int, tokens: Sequence[int]) -> None:
        sequence, vocabulary = self._sequences[number], self._decoder.config.vocab_size
        for drafted, token in zip(sequence.cached_draft, tokens[:-1], strict=False):  # the last is read for its logits
            if drafted != token:
                break
            sequence.table.num_computed_tokens += 1
        sequence.cached_draft = []
        sequence.tokens += (token if 0 <= token < vocabulary else 0 for token in tokens)

    def close(self, number: int) -> None:
        self._pool.shrink(self._sequences.pop(number).table, 0)

    def prefill_chunk(self) -> bool:
        """Read a little of the oldest text that is too far behind to draft. Returns False if there is none."""
        for sequence in self._sequences.values():
            if sequence.num_pending_tokens > MAX_PENDING_TOKENS and self._reserve(sequence, 0):
                start = sequence.table.num_computed_tokens
                end = min(start + MAX_PENDING_TOKENS, len(sequence.tokens) - 1)
                if start < end:
                    rows = Rows()
                    rows.add_sequence(sequence.table.pages, sequence.tokens[start:end], start)
                    self._decoder.run(rows)
                    self._mark_computed(sequence, end)
                return True
        return False

    def draft(self, lengths: Mapping[int, int]) -> dict[int, list[int]]:
        drafts: dict[int, list[int]] = {
            number: []
            for number, length in lengths.items()
            if self._reserve(self._sequences[number], length - 1)
            and self._sequences[number].num_pending_tokens <= MAX_PENDING_TOKENS
        }
        while growing := [number for number, draft in drafts.items() if len(draft) < lengths[number]]:
            rows = Rows()
            for number in growing:
                sequence, draft = self._sequences[number], drafts[number]
                start = (
                    len(sequence.tokens) + len(draft) - 1
                    if draft
                    else min(sequence.table.num_computed_tokens, len(sequence.tokens) - 1)
                )
                rows.add_sequence(sequence.table.pages, draft[-1:] or sequence.tokens[start:], start)
                rows.want_logits()
            best = np.asarray(self._decoder.run(rows))[:, : self._target_vocabulary].argmax(axis=1)
            for number, token in zip(growing, best.tolist(), strict=True):
                drafts[number].append(token)
        for number, draft in drafts.items():
            sequence = self._sequences[number]
            sequence.cached_draft = draft[:-1]
            self._mark_computed(sequence, len(sequence.tokens))
        return drafts

    def _reserve(self, sequence: _Sequence, drafts: int) -> bool:
        slots = len(sequence.tokens) + drafts
        if slots > self._context_limit:
            return False
        if sequence.shared and not sequence.table.pages:
            sequence.table = self._pool.open(sequence.tokens)
        return self._pool.grow(sequence.table, slots)

    def _mark_computed(self, sequence: _Sequence, length: int) -> None:
        sequence.table.num_computed_tokens = length
        if sequence.shared:
            self._pool.publish(sequence.table, sequence.tokens)
