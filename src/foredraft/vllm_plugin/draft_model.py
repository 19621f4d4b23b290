"""Drafts greedy chains with a small model, inside the drafter's process.

vLLM verifies only chains, and takes no draft probabilities from a plugin.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from foredraft.cache.pages import PagePool, PageTable
from foredraft.models.decoder import Decoder
from foredraft.ops.rows import Rows

MAX_PENDING_TOKENS = 32
"""A sequence with more tokens left to prefill gets no draft, so a long prompt cannot delay other drafts."""


@dataclass
class _Sequence:
    """A request's tokens and its pages in the draft model's KV cache."""

    shared: bool
    """True if it may share its prefix through the prefix cache."""
    tokens: list[int] = field(default_factory=list)
    table: PageTable = field(default_factory=PageTable)
    cached_draft: list[int] = field(default_factory=list)
    """The draft tokens whose keys and values follow those of `tokens` in the KV cache."""

    @property
    def num_pending_tokens(self) -> int:
        return len(self.tokens) - self.table.num_computed_tokens


class DraftModel:
    """The draft model and the sequences that it drafts for, which are identified by number.

    A sequence that outgrows the KV cache or the model's context gets no drafts.
    """

    def __init__(self, decoder: Decoder, pool: PagePool, target_vocabulary: int) -> None:
        self._decoder = decoder
        self._pool = pool
        self._target_vocabulary = target_vocabulary
        self._context_limit = decoder.config.context_limit(None)
        self._sequences: dict[int, _Sequence] = {}

    def open(self, number: int, *, shared: bool) -> None:
        """Starts an empty sequence. Those that are `shared` reuse one another's prefixes."""
        self._sequences[number] = _Sequence(shared)

    def extend(self, number: int, tokens: Sequence[int]) -> None:
        """Appends committed tokens, and keeps the keys and values of the draft tokens that were accepted."""
        sequence, vocabulary = self._sequences[number], self._decoder.config.vocab_size
        # The last token always runs again, because its logits are needed.
        for drafted, token in zip(sequence.cached_draft, tokens[:-1], strict=False):
            if drafted != token:
                break
            sequence.table.num_computed_tokens += 1
        sequence.cached_draft = []
        sequence.tokens += (token if 0 <= token < vocabulary else 0 for token in tokens)

    def close(self, number: int) -> None:
        self._pool.shrink(self._sequences.pop(number).table, 0)

    def prefill_chunk(self) -> bool:
        """Prefills one chunk of the oldest sequence that is too far behind to draft. Returns False if none is."""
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
        """Returns a greedy draft of the given length for each sequence that can have one, by sequence number."""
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
        """Allocates KV cache pages for the sequence and `drafts` more tokens. Returns False if they do not fit."""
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
