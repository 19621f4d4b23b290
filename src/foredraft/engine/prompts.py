"""The part of a step that prefills chunks of prompts. A chunk that ends its prompt also gives the first token."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from foredraft.drafters.grow.sequences import Verified
from foredraft.engine.request import Request, logprobs_at
from foredraft.engine.verify import Layout, Part, States
from foredraft.models.decoder import Decoder
from foredraft.ops.arrays import Array
from foredraft.ops.row_arrays import RowArrays, padded_lists, to_arrays
from foredraft.ops.rows import PAGE_SIZE, Rows
from foredraft.sampling.batch import batch_sampler
from foredraft.sampling.protocol import BatchSampler, Logprobs, Paths


class _Outcome(NamedTuple):
    tokens: Array
    """The first token after each prompt that has ended."""
    logprobs: Logprobs | None
    scored: Array
    """The logits that predict prompt tokens whose log-probabilities are wanted."""


class _Share(NamedTuple):
    rows: RowArrays
    """Its outputs are the last row of each prompt that ends, and then the rows that are scored."""
    next_tokens: Array
    last_rows: Array
    seats: Array
    ending: Array
    """The sequences whose prompts end."""
    sampler: BatchSampler | None

    def lay_out(self, target: Decoder, drafted: None) -> Layout:
        xp, rows, count = target.backend.arrays, self.rows, len(self.ending)

        def accept(logits: Array, states: States | None) -> tuple[_Outcome, Verified | None]:
            each, ends = xp.arange(count), self.last_rows[self.ending]
            tokens, logprobs = each, None
            if self.sampler:
                tokens = self.sampler.draw(logits[:count], Paths(each, xp.full((count, 0), -1)), xp.full((count,), -1))
                logprobs = self.sampler.logprobs(logits, each, each, tokens)
            outcome = _Outcome(tokens, logprobs, logits[count:])
            if not states or (states.of_outputs and not count):
                return outcome, None
            self.next_tokens[ends] = xp.maximum(tokens, 0)
            verified = rows._replace(tokens=self.next_tokens, outputs=self.last_rows, input_embeds=states.values)
            if states.of_outputs:
                verified = verified.take(ends)._replace(outputs=each, input_embeds=states.values[:count])
            return outcome, Verified(verified, self.seats[self.ending] if states.of_outputs else self.seats)

        return Layout(rows, rows.prefixes[self.last_rows], accept)


class Prompts(Part):
    def __init__(self, target: Decoder, counts: Mapping[Request, int]) -> None:
        """`counts` gives how many of each request's pending tokens to compute."""
        self.requests, self.size = list(counts), len(counts)
        self.ending = [request for request, count in counts.items() if count == request.num_pending_tokens]
        self.gives_tokens = bool(self.ending)
        self.has_scores = any(request.rows_to_score(count) for request, count in counts.items())
        self._target = target
        self._counts = counts

    def spans(self) -> list[tuple[int, int]]:
        return [
            (each.table.num_computed_tokens + count, each.table.num_computed_tokens)
            for each, count in self._counts.items()
        ]

    def share(self) -> _Share:
        target, rows, next_tokens, last_rows, scored, written = self._target, Rows(), [], {}, [], set()
        for request, count in self._counts.items():
            pages, start = request.table.pages, request.table.num_computed_tokens
            scored += [len(rows) + row for row in request.rows_to_score(count)]
            rows.add_sequence(pages, request.tokens[start : start + count], start)
            next_tokens += [*request.tokens[start + 1 : start + count + 1], 0][:count]
            last_rows[request] = len(rows) - 1
            ends = count == request.num_pending_tokens  # A drafter's own rows may then take the slots beyond.
            written.update(pages[start // PAGE_SIZE : None if ends else (start + count - 1) // PAGE_SIZE + 1])
        rows.outputs = [last_rows[request] for request in self.ending] + scored
        arrays = to_arrays(rows)
        if transient := target.cache.transient:
            transient.lend(written)
            arrays = arrays._replace(transient_tables=padded_lists(list(map(transient.translate, rows.tables)), 0))
        samplers = [request.sampler for request in self.ending]
        return _Share(
            rows=arrays,
            next_tokens=np.array(next_tokens),
            last_rows=np.array(list(last_rows.values())),
            seats=np.array([request.seat for request in self.requests]),
            ending=np.array([self.requests.index(request) for request in self.ending], np.int64),
            sampler=batch_sampler(samplers, target.backend, target.config.vocab_size, 0) if samplers else None,
        )

    def commit(self, outcome: _Outcome) -> None:
        scored = outcome.scored
        for request, count in self._counts.items():
            rows = len(request.rows_to_score(count))
            request.score(scored[:rows])
            request.table.num_computed_tokens += count
            scored = scored[rows:]
        for index, (request, token) in enumerate(zip(self.ending, outcome.tokens.tolist(), strict=True)):
            request.commit([token], logprobs_at(outcome.logprobs, request, [token], index))
