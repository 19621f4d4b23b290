"""One sample of one prompt, from its arrival to its result."""

import time
from collections import deque
from collections.abc import Collection, Iterable
from itertools import count, groupby
from typing import NamedTuple

from foredraft.cache.pages import PageTable
from foredraft.drafters.base import Context
from foredraft.drafters.draft import Draft
from foredraft.ops.logits import Logits
from foredraft.ops.rows import Rows
from foredraft.params import SamplingParams
from foredraft.results import FinishReason, Piece, Result, SMCResult, Stats, TokenLogprobs
from foredraft.sampling.sampler import Sampler
from foredraft.text.stream import TextStream

Outbox = deque[Piece | BaseException]

_serials = count()


class Emitted(NamedTuple):
    from_draft: bool
    token: int
    text: str
    logprobs: TokenLogprobs | None


class Request:
    def __init__(
        self,
        prompt: list[int],
        params: SamplingParams,
        *,
        index: int,
        max_length: int,
        stop_tokens: Collection[int],
        sampler: Sampler,
        text: TextStream,
        outbox: Outbox,
        reuses_prefix: bool = True,
    ) -> None:
        self.tokens = list(prompt)
        self.params = params
        self.sampler = sampler
        self.table = PageTable()
        self.outbox = outbox
        self.reuses_prefix = reuses_prefix
        self.serial = next(_serials)
        self.context = Context([], PageTable(), sampler)
        self.draft: Draft | None = None
        """Guesses at what follows `tokens`, from when they are made until they are verified."""
        self.last_step = 0
        """The step in which the target last ran it."""
        self.done = False
        """Finished, failed or cancelled. Any thread may set it, and the scheduler then frees the pages."""
        self._index = index
        self._max_length = max_length
        self._stop_tokens = stop_tokens
        self._text = text
        self._logprobs: list[TokenLogprobs] = []
        self._stats = Stats(prompt_tokens=len(prompt))
        self._started: float | None = None

    @property
    def unread(self) -> int:
        """How many tokens the target has yet to read. While the request decodes, that is only the last."""
        return len(self.tokens) - self.table.num_computed_tokens

    @property
    def replying(self) -> bool:
        """Past its prompt, and not reading its own reply again after a preemption."""
        return self.generated > 0 and self.unread == 1

    @property
    def ready(self) -> bool:
        """False while a costly grammar's next mask is being made."""
        return not self.sampler.grammar or self.sampler.grammar.ready

    @property
    def slots(self) -> int:
        """How many it must have in order to run."""
        return len(self.tokens)

    @property
    def round_rows(self) -> int:
        """The most rows that its particles, if it has any, take in its next pass."""
        return 0

    @property
    def remaining(self) -> int:
        """How many more tokens the reply may have."""
        return self._max_length - len(self.tokens)

    @property
    def generated(self) -> int:
        return len(self.tokens) - self._stats.prompt_tokens

    def start(self, table: PageTable) -> None:
        """Begin to run, or run again after a preemption."""
        self.table, self.draft = table, None
        if self._started is None:
            self._started = time.perf_counter()
            self._stats.cached_tokens = table.num_computed_tokens

    def add_rows(self, rows: Rows, count: int) -> None:
        """Have a pass of the target read so many tokens, and give logits after the last of all."""
        start = self.table.num_computed_tokens
        rows.add_sequence(self.table.pages, self.tokens[start : start + count], start)
        self.table.num_computed_tokens += count
        if not self.unread:
            rows.want_logits()

    def commit(self, walk: Iterable[tuple[int, int | None]], logits: Logits, drafted: int, depth: int) -> list[int]:
        """Append tokens up to the first stop or limit, and return the nodes of the drafts among them.

        Text, ids, log-probabilities and figures all follow from this one cut. `logits[node]` is the target's after
        a node, and `drafted` and `depth` describe the verified tree.
        """
        kept: list[int] = []
        emitted: list[Emitted] = []
        reason: FinishReason | None = None
        for token, node in walk:
            logprobs = None
            if self.params.logprobs is not None:
                logprobs = self.sampler.logprobs(logits[kept[-1] if kept else 0], token, self.params.logprobs)
            reason = self._append(token)
            emitted.append(Emitted(node is not None, token, self._text.take(), logprobs))
            if node is not None:
                kept.append(node)
            if reason:
                break
        self._count(drafted, depth, len(kept))
        self._send(emitted, reason)
        self.done |= reason is not None
        return kept

    def fail(self, error: BaseException) -> None:
        self.outbox.append(error)
        self.done = True

    def _append(self, token: int) -> FinishReason | None:
        self.tokens.append(token)
        if not (reason := self._ending(token, self._text, len(self.tokens))):
            self.sampler.advance(token)
        return reason

    def _ending(self, token: int, text: TextStream, length: int) -> FinishReason | None:
        """Add a token to a reply's text, and tell whether that ends it. `length` counts the prompt and the token."""
        may_stop = length - self._stats.prompt_tokens > self.params.min_tokens
        stopped = token in self._stop_tokens or text.push(token, may_stop=may_stop)
        if not stopped and length < self._max_length:
            return None
        text.finish()
        return "stop" if stopped else "length"

    def _count(self, drafted: int, depth: int, accepted: int) -> None:
        assert self._started is not None
        stats, elapsed = self._stats, time.perf_counter() - self._started
        if not stats.prefill_seconds:
            stats.prefill_seconds = elapsed
            return
        stats.decode_seconds = elapsed - stats.prefill_seconds
        stats.steps += 1
        stats.drafted += drafted
        stats.accepted += accepted
        stats.tokens_per_step = (self.generated - 1) / stats.steps
        for counts, reached in ((stats.drafted_by_position, depth), (stats.accepted_by_position, accepted)):
            counts += [0] * (depth - len(counts))
            for position in range(reached):
                counts[position] += 1

    def _send(self, emitted: list[Emitted], reason: FinishReason | None, smc: SMCResult | None = None) -> None:
        """One piece for the accepted drafts, and one for the target's own token."""
        runs = [list(run) for _, run in groupby(emitted, key=lambda entry: entry.from_draft)]
        for run in runs:
            logprobs = [entry.logprobs for entry in run if entry.logprobs]
            self._logprobs += logprobs
            self.outbox.append(
                Piece(
                    index=self._index,
                    text="".join(entry.text for entry in run),
                    token_ids=[entry.token for entry in run],
                    from_draft=run[0].from_draft,
                    logprobs=logprobs or None,
                    result=self._result(reason, smc) if reason and run is runs[-1] else None,
                )
            )

    def _result(self, reason: FinishReason, smc: SMCResult | None) -> Result:
        return Result(
            index=self._index,
            text=self._text.text,
            token_ids=self.tokens[self._stats.prompt_tokens :],
            finish_reason=reason,
            logprobs=None if self.params.logprobs is None else self._logprobs,
            exact=smc is None,
            stats=self._stats,
            smc=smc,
        )
