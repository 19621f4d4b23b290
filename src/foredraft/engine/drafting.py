"""Runs the drafter, on the engine's thread or beside it. A drafter that fails or is late costs only its drafts."""

import logging
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from foredraft.cache.pages import PagePool, PageTable
from foredraft.drafters.base import Budget, Context, VerifiedTokens
from foredraft.drafters.draft import Draft
from foredraft.drafters.particles import SMCDraft
from foredraft.engine.request import Request
from foredraft.engine.smc.request import SMCRequest
from foredraft.engine.speculation import Placement, Speculation
from foredraft.engine.timeline import Timeline
from foredraft.engine.worker_thread import WorkerThread

DEADLINE_SECONDS = 10.0
"""The longest that the target waits for a drafter on another thread."""

_log = logging.getLogger("foredraft")


@dataclass
class _Job:
    drafts: dict[Request, Draft]
    tables: dict[Request, PageTable]
    """The table of each request involved. A request that is preempted later will have another."""
    error: Exception | None = None
    awaited: bool = False
    finished: threading.Event = field(default_factory=threading.Event)


class Drafting:
    """One job at a time. A late job writes only to the drafter's own cache, which nothing reads until it ends."""

    def __init__(self, speculation: Speculation, timeline: Timeline) -> None:
        self.failures = 0
        self._speculation = speculation
        self._timeline = timeline
        self._job: _Job | None = None
        self._helper = WorkerThread("foredraft-drafter")
        self._warned: set[str] = set()

    def is_free(self) -> bool:
        """False while a job that missed its deadline is still running."""
        if self._job and self._job.finished.is_set():
            self._retire(self._job)
        return self._job is None

    def start(
        self,
        requests: Sequence[Request],
        prompts: Mapping[Request, int],
        *,
        pool: PagePool,
        placement: Placement,
        budget: Budget,
        load: int,
        threaded: bool,
    ) -> None:
        """Draft for `requests`, and follow the target through `prompts` by so many tokens each.

        `load` is how many requests will be replying by the time that those prompts are read.
        """
        for request in requests:
            request.draft = Draft(0, 0)  # what it is left with if the job fails
        drafts = {request: draft for request in requests if (draft := self._make_room(request, pool))}
        if not (drafts or prompts) or not self.is_free():
            return
        job = _Job(drafts, {request: request.table for request in (*drafts, *prompts)})
        for request, table in job.tables.items():
            context = request.context
            context.tokens += request.tokens[len(context.tokens) :]
            context.table = replace(
                table, pages=table.pages[:], num_computed_tokens=table.num_computed_tokens + prompts.get(request, 0)
            )

        def work() -> None:
            drafter = self._speculation.drafter
            try:
                with placement.drafter(), self._timeline.span("drafter", "prompt" if prompts else "draft", job.tables):
                    if prompts:
                        later = placement.planner.begin(load, load)
                        drafter.read_prompts([request.context for request in prompts], later)
                    self._propose({request.context: draft for request, draft in drafts.items()}, budget)
            except Exception as error:
                job.error = error
            job.finished.set()

        if threaded:
            self._helper.run(work)
        else:
            work()
        self._job = job

    def finish(self) -> None:
        """Wait for the job that was just started, and hand each request its draft."""
        job = self._job
        if job is None or job.awaited:
            return
        job.awaited = True
        if not job.finished.wait(DEADLINE_SECONDS):
            self._warn("late", f"The drafter is more than {DEADLINE_SECONDS:g} s late; decoding without it meanwhile.")
            return
        if not job.error:
            for request, draft in job.drafts.items():
                request.draft = draft
        self._retire(job)

    def observe(self, all_verified: Sequence[VerifiedTokens]) -> None:
        """Show the drafter the target's states. This is at once, since nothing else keeps them."""
        try:
            self._speculation.drafter.observe(all_verified)
        except Exception as error:
            self._failed(error)

    def _propose(self, drafts: Mapping[Context, Draft], budget: Budget) -> None:
        proposals = {context: draft for context, draft in drafts.items() if isinstance(draft, SMCDraft)}
        if exact := {context: draft for context, draft in drafts.items() if context not in proposals}:
            self._speculation.drafter.propose(exact, budget)
        if proposals and self._speculation.particles:
            self._speculation.particles.propose(proposals, budget)

    def _make_room(self, request: Request, pool: PagePool) -> Draft | None:
        """Drafts borrow the slots that are free, and never cause a preemption."""
        if isinstance(request, SMCRequest):
            return request.proposal()
        limits, length, grammar = self._speculation, len(request.tokens), request.sampler.grammar
        if grammar and grammar.costly:
            return None
        depth = min(limits.max_depth, request.remaining - 1)
        scratch = max(2 * limits.max_rows, limits.drafter.scratch_slots)  # it may read more rows than are verified
        if not pool.grow(request.table, length + scratch):
            pool.grow(request.table, length + limits.max_rows)
        rows = min(limits.max_rows, request.table.capacity - length)
        if not (depth and rows):
            return None
        return Draft(min(depth, rows), rows, grammar if limits.drafter.takes_forced else None)

    def _retire(self, job: _Job) -> None:
        """Keep what the drafter read of the committed text, which holds however the job ended."""
        self._job = None
        for request, table in job.tables.items():
            table.num_draft_computed_tokens = request.context.table.num_draft_computed_tokens
        if job.error:
            self._failed(job.error)

    def _failed(self, error: Exception) -> None:
        self._warn(type(error).__name__, f"The drafter failed, and its drafts are dropped: {error!r}")

    def _warn(self, kind: str, message: str) -> None:
        self.failures += 1
        if kind not in self._warned:
            self._warned.add(kind)
            _log.warning("%s", message)
