"""One sample of one prompt, from its arrival to its result."""

import time
from collections import deque
from collections.abc import Collection
from itertools import count
from typing import NamedTuple

from foredraft.cache.table import PageTable
from foredraft.drafters.base import Context
from foredraft.ops.arrays import Floats
from foredraft.params import SamplingParams
from foredraft.results import FinishReason, Piece, Result, SMCResult, Stats, TokenLogprobs
from foredraft.sampling.protocol import Logprobs
from foredraft.sampling.sampler import Sampler
from foredraft.text.messages import RenderedPrompt
from foredraft.text.stream import TextStream

Outbox = deque[Piece | BaseException]
"""The queue in which the engine leaves a request's output for its caller."""

_serials = count()


class Run(NamedTuple):
    """Committed tokens that all came from a draft, or all from the target, on their way to the outbox."""

    from_draft: bool
    tokens: list[int]
    text: str
    logprobs: list[TokenLogprobs] | None
    reason: FinishReason | None
    """Why the reply ends with them, if it does."""


class Request:
    """A sequence that is decoded exactly, by verifying drafts."""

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
        scope: bytes | None = b"",
        group: object = None,
    ) -> None:
        self.tokens = list(prompt)
        self.preamble = prompt.preamble if isinstance(prompt, RenderedPrompt) and scope is not None else 0
        """How many of its first tokens may be kept on disk."""
        self.saved_pages: int | None = None
        """How many pages of those have been offered to the disk, once it has been asked for them."""
        self.params = params
        self.sampler = sampler
        self.table = PageTable()
        self.outbox = outbox
        self.scope = scope
        """The caller, with whose other requests it shares cached text. With None it leaves nothing behind."""
        reuses_prefix &= scope is not None
        self.reuses_prefix = reuses_prefix and params.prompt_logprobs is None
        self.group = group
        """What the requests of one call have in common. The scheduler shares the batch equally between groups."""
        self.turn_steps = 0
        """For how many more decoding steps it keeps its place, if another group is waiting for one."""
        self.serial = next(_serials)
        self.context = Context([], PageTable(), sampler, reuses_prefix, prompt, scope=scope)
        self.seat = 0
        """While it runs, a number from 1 that no other running request has."""
        self.in_flight = 0
        """The most tokens that it has gained in steps which the host has launched and not yet read."""
        self.has_run = False
        """Whether the target has sampled for it since it started or resumed. Until then it gets no draft."""
        self.last_step = 0
        """The number of the last step in which the target ran this request."""
        self.done = False
        """True once it has finished, failed or been cancelled. Any thread may set it; the scheduler frees the pages."""
        self._index = index
        self._max_length = max_length
        self.stop_tokens = frozenset(stop_tokens)
        self._text = text
        self._logprobs: list[TokenLogprobs] = []
        self._prompt_logprobs: list[TokenLogprobs | None] | None = None if params.prompt_logprobs is None else [None]
        self._has_sent = False
        self._stats = Stats(prompt_tokens=len(prompt))
        self._started: float | None = None

    @property
    def num_pending_tokens(self) -> int:
        """How many committed tokens are not in the target's KV cache. During decoding, that is only the last one."""
        return len(self.tokens) - self.table.num_computed_tokens

    @property
    def is_decoding(self) -> bool:
        """False during the prefill, and while the KV cache is being recomputed after a preemption."""
        return self.generated > 0 and self.num_pending_tokens == 1

    @property
    def runs_ahead(self) -> bool:
        """Whether its next step can be launched before its latest tokens have been read."""
        return self.has_run and not self.sampler.grammar

    @property
    def ready(self) -> bool:
        """False while the next token mask of a costly grammar is still being computed on another thread."""
        return not self.sampler.grammar or self.sampler.grammar.ready

    @property
    def slots(self) -> int:
        """How many KV cache slots the request must hold in order to run."""
        return len(self.tokens) + self.in_flight

    @property
    def fixed_draft_rows(self) -> int:
        """The most rows that its next pass takes whatever the budget says. Ordinary drafts have no such rows."""
        return 0

    @property
    def remaining(self) -> int:
        """How many more tokens the reply may have."""
        return self._max_length - len(self.tokens)

    @property
    def generated(self) -> int:
        return len(self.tokens) - self._stats.prompt_tokens

    def start(self, table: PageTable, seat: int) -> None:
        """Begin running with these cache pages, for the first time or after a preemption."""
        self.table, self.seat, self.in_flight, self.has_run = table, seat, 0, False
        if self._started is None:
            self._started = time.perf_counter()
            self._stats.cached_tokens = table.num_computed_tokens

    def show_to_drafter(self, prefilled: int, *, copies_pages: bool) -> None:
        """Bring `context` up to date. In this step the target prefills so many more of the request's tokens."""
        context, table = self.context, self.table
        context.tokens += self.tokens[len(context.tokens) :]
        context.remaining, context.seat, context.in_flight = self.remaining, self.seat, self.in_flight
        pages = table.pages[:] if copies_pages else table.pages
        context.table = PageTable(pages, table.num_computed_tokens + prefilled, table.num_draft_computed_tokens)

    def rows_to_score(self, count: int) -> range:
        """Return which of the next `count` pending tokens predict a prompt token whose log-probability is wanted."""
        if self._prompt_logprobs is None:
            return range(0)
        start = self.table.num_computed_tokens
        return range(len(self._prompt_logprobs) - 1 - start, min(count, self._stats.prompt_tokens - 1 - start))

    def score(self, logits: Floats) -> None:
        """Record the log-probabilities of the prompt's next tokens, from the logits of `rows_to_score`."""
        for row in logits:
            assert self._prompt_logprobs
            token = self.tokens[len(self._prompt_logprobs)]
            self._prompt_logprobs.append(self.sampler.logprobs(row, token, self.params.prompt_logprobs or 0))

    def commit(self, tokens: list[int], logprobs: list[TokenLogprobs] | None, drafted: int = 0, depth: int = 0) -> int:
        """Append a step's tokens up to the first stop or limit, and return how many draft tokens that took.

        The text, ids, log-probabilities and statistics all follow from this one cut. All the tokens but the last were
        drafted, and the last is -1 if none could come next. `drafted` and `depth` are those of the verified tree.
        """
        runs = [self._append(tokens[:-1], logprobs, from_draft=True)] if len(tokens) > 1 else []
        accepted = len(runs[0].tokens) if runs else 0
        if not self.remaining and not runs:
            runs.append(Run(False, [], "", None, "length"))
        elif not (runs and runs[0].reason):
            if tokens[-1] < 0:
                self.fail(self.sampler.dead_end())
                return accepted
            runs.append(self._append(tokens[-1:], logprobs and logprobs[-1:], from_draft=False))
        self.has_run = True
        self._count(drafted, depth, accepted)
        self._send(runs)
        return accepted

    def fail(self, error: BaseException) -> None:
        self.outbox.append(error)
        self.done = True

    def _append(self, tokens: list[int], logprobs: list[TokenLogprobs] | None, *, from_draft: bool) -> Run:
        """Add the tokens up to the first that ends the reply."""
        if not self._text.can_stop and len(tokens) < self.remaining and self.stop_tokens.isdisjoint(tokens):
            self.tokens += tokens
            self.sampler.advance(*tokens)
            return Run(from_draft, tokens, self._text.push_all(tokens), logprobs and logprobs[: len(tokens)], None)
        length, reason = len(self.tokens), None
        for token in tokens:
            self.tokens.append(token)
            if reason := self._ending(token, self._text, len(self.tokens)):
                break
            self.sampler.advance(token)
        taken = self.tokens[length:]
        return Run(from_draft, taken, self._text.take(), logprobs and logprobs[: len(taken)], reason)

    def _ending(self, token: int, text: TextStream, length: int) -> FinishReason | None:
        """Add a token to a reply's text, and tell whether that ends it. `length` counts the prompt and the token."""
        may_stop = length - self._stats.prompt_tokens > self.params.min_tokens
        stopped = token in self.stop_tokens or text.push(token, may_stop=may_stop)
        if not stopped and length < self._max_length:
            return None
        text.finish()
        return "stop" if stopped else "length"

    def _count(self, drafted: int, depth: int, accepted: int) -> None:
        """Add one step to the statistics. The first call ends the prefill, and is not counted as a step."""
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
        if missing := max(0, depth - len(stats.drafted_by_position)):
            stats.drafted_by_position += [0] * missing
            stats.accepted_by_position += [0] * missing
        for position in range(depth):
            stats.drafted_by_position[position] += 1
            stats.accepted_by_position[position] += position < accepted

    def _send(self, runs: list[Run], smc: SMCResult | None = None) -> None:
        """Put a piece in the outbox for each run."""
        for from_draft, tokens, text, logprobs, reason in runs:
            self._logprobs += logprobs or ()
            self.outbox.append(
                Piece(
                    index=self._index,
                    text=text,
                    token_ids=tokens,
                    from_draft=from_draft,
                    logprobs=logprobs,
                    prompt_logprobs=None if self._has_sent else self._prompt_logprobs,
                    result=reason and self._result(reason, smc),
                )
            )
            self._has_sent = True
            if reason:
                self.done = True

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
            stop_reason=self._text.stop_reason,
            prompt_logprobs=self._prompt_logprobs,
        )


def logprobs_at(rows: Logprobs | None, request: Request, tokens: list[int], first: int) -> list[TokenLogprobs] | None:
    """What a request wants to know about these tokens, whose rows begin at `first`."""
    if rows is None or (wanted := request.params.logprobs) is None:
        return None
    own = slice(first, first + len(tokens))
    columns = rows.chosen[own].tolist(), rows.top_tokens[own, :wanted].tolist(), rows.top[own, :wanted].tolist()
    return [
        TokenLogprobs(
            token_id=token, logprob=logprob, top={i: value for i, value in zip(ids, top, strict=True) if i >= 0}
        )
        for token, logprob, ids, top in zip(tokens, *columns, strict=True)
    ]


def mean_length(requests: Collection[Request]) -> float:
    return sum(len(request.tokens) for request in requests) / len(requests)
