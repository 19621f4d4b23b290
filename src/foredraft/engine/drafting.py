"""Calls the drafter's hooks, on the engine's thread or beside it. A failing or late drafter costs only its drafts."""

import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from foredraft.cache.table import PageTable
from foredraft.drafters.base import Budget, Context, Drafter, FinishedText, VerifiedTokens
from foredraft.drafters.draft import Draft, Node
from foredraft.engine.budget import StepBudget
from foredraft.engine.extension import GuardedExtension
from foredraft.engine.guard import Guard
from foredraft.engine.request import Request, mean_length
from foredraft.engine.scheduler import Scheduler
from foredraft.engine.speculation import Placement, Speculation
from foredraft.engine.timeline import Timeline
from foredraft.engine.worker_thread import WorkerThread

DEADLINE_SECONDS = 10.0
"""The longest that the target waits for a drafter on another thread."""


@dataclass
class _Job:
    """One round of drafting for a batch, with the drafter's share of any prefills."""

    drafts: dict[Request, Draft]
    tables: dict[Request, PageTable]
    """The page table of each request when the job started. A request that is preempted later gets a new one."""
    error: Exception | None = None
    awaited: bool = False
    finished: threading.Event = field(default_factory=threading.Event)


class Drafting:
    """Runs one job at a time. A late job writes only to the drafter's KV cache, which nothing reads until it ends."""

    def __init__(self, speculation: Speculation, scheduler: Scheduler, timeline: Timeline, vocab_size: int) -> None:
        self._speculation = speculation
        self._scheduler = scheduler
        self._timeline = timeline
        self._vocab_size = vocab_size
        self._guard = Guard()
        self._job: _Job | None = None
        self._must_forget = False
        self._worker = WorkerThread("foredraft-drafter")

    @property
    def failures(self) -> int:
        """How many calls of the drafter have raised an exception or missed their deadline."""
        return self._guard.failures

    def is_free(self) -> bool:
        """False while a job that missed its deadline is still running."""
        if self._job and self._job.finished.is_set():
            self._retire(self._job)
        return self._job is None

    def start(
        self,
        requests: Sequence[Request],
        prefills: Mapping[Request, int],
        placement: Placement,
        budget: StepBudget,
        *,
        in_background: bool = False,
    ) -> None:
        """Start drafting for `requests`. `prefills` gives the prompt tokens that the target computes in this step."""
        for request in requests:
            request.draft = Draft(0, 0)  # The request keeps this empty draft if the job fails.
        resting, rows = budget.is_resting(), budget.most_rows(len(requests))
        drafts = {r: draft for r in requests if (draft := r.new_draft() or self._ordinary_draft(r, resting, rows))}
        if not (drafts or prefills) or not self.is_free():
            return
        job = _Job(drafts, {request: request.table for request in (*drafts, *prefills)})
        for request, table in job.tables.items():
            context, computed = request.context, table.num_computed_tokens + prefills.get(request, 0)
            context.tokens += request.tokens[len(context.tokens) :]
            context.remaining = request.remaining
            context.table = replace(table, pages=table.pages[:], num_computed_tokens=computed)
        load = self._scheduler.load

        def work() -> None:
            try:
                with placement.drafter(), self._timeline.span("drafter", "prompt" if prefills else "draft", job.tables):
                    if prefills:
                        contexts = [request.context for request in prefills]
                        length = mean_length(prefills)
                        self._speculation.drafter.read_prompts(
                            contexts, placement.planner.begin(load, load, context=length)
                        )
                    started = time.perf_counter()
                    self._propose(drafts, budget)
                    budget.finish_drafting(time.perf_counter() - started)
            except Exception as error:
                job.error = error
            job.finished.set()

        if in_background or self._speculation.always_overlap:  # Only a job on another thread can be abandoned.
            self._worker.run(work)
        else:
            work()
        self._job = job

    def finish(self) -> None:
        """Wait for the job that was last started, and hand each of its requests its draft."""
        job = self._job
        if job is None or job.awaited:
            return
        job.awaited = True
        if not job.finished.wait(DEADLINE_SECONDS):
            message = f"The drafter is more than {DEADLINE_SECONDS:g} s late; decoding without it meanwhile."
            self._guard.report("late", message)
            return
        if not job.error:
            for request, draft in job.drafts.items():
                request.draft = draft
        self._retire(job)

    def remember(self, requests: Iterable[Request]) -> None:
        """Give the drafter the text of those requests that have finished, if it may keep text."""
        if self._speculation.remembers:
            for request in requests:
                if request.done and request.reuses_prefix and request.params.speculate and self.is_free():
                    assert request.scope is not None
                    self._guard.call(
                        self._speculation.drafter.remember_text, FinishedText(request.tokens, request.scope)
                    )

    def forget(self) -> None:
        """Have the drafter forget earlier requests. If a late job is still running, that happens when it ends."""
        self._must_forget = not self.is_free()
        if not self._must_forget:
            self._guard.call(self._speculation.drafter.forget)

    def accuracy(self) -> float:
        return self._guard.call(lambda: float(self._speculation.drafter.accuracy)) or 0.0

    def extend_pass(
        self, draft_nodes: Mapping[Request, Sequence[Node]], prefills: Mapping[Request, int]
    ) -> GuardedExtension | None:
        """Ask the drafter whether it wants rows of its own in the target's pass."""
        if not (draft_nodes or prefills):
            return None
        decoding = {request.context: len(nodes) for request, nodes in draft_nodes.items()}
        prefilled = [request.context for request, count in prefills.items() if count == request.num_pending_tokens]
        extension = self._guard.call(self._speculation.drafter.extend_pass, decoding, prefilled)
        return GuardedExtension(extension, self._guard) if extension else None

    def observe(self, verified: Sequence[VerifiedTokens]) -> None:
        """Show the drafter the target's hidden states. This cannot wait for the next job, as nothing stores them."""
        self._guard.call(self._speculation.drafter.observe, verified)

    def learn(self, drafts: Mapping[Request, Draft], new_tokens: Mapping[Request, Sequence[int]]) -> None:
        """Tell each draft's drafter which tokens were committed after the draft's root."""
        for request, draft in drafts.items():
            self._guard.call(self._drafter_of(request).learn, draft, new_tokens[request])
            if watch := self._speculation.watch:
                watch.record(draft, new_tokens[request])

    def _drafter_of(self, request: Request) -> Drafter:
        return request.drafter or self._speculation.drafter

    def _propose(self, drafts: Mapping[Request, Draft], budget: Budget) -> None:
        groups: dict[int, list[Request]] = defaultdict(list)  # By id, since a drafter need not be hashable.
        for request in drafts:
            groups[id(self._drafter_of(request))].append(request)
        for requests in groups.values():
            own: dict[Context, Draft] = {request.context: drafts[request] for request in requests}
            self._drafter_of(requests[0]).propose(own, budget)
        for draft in drafts.values():
            for node in draft.draft_nodes:
                if not 0 <= node.path[-1] < self._vocab_size:
                    raise ValueError(f"the draft token {node.path[-1]} is not in the target's vocabulary")

    def _ordinary_draft(self, request: Request, resting: bool, most_rows: int) -> Draft | None:
        """While the drafter rests, only a request with a grammar gets a draft, since forced tokens are certain."""
        if resting and not request.sampler.grammar:
            return None
        return self._guard.call(self._new_draft, request, most_rows)

    def _new_draft(self, request: Request, most_rows: int) -> Draft | None:
        """An empty draft, as large as the free cache slots allow. A draft never causes a preemption."""
        limits, pool = self._speculation, self._scheduler.pool
        length, grammar = len(request.tokens), request.sampler.grammar
        if grammar and grammar.costly:
            return None
        depth, rows = min(limits.max_depth, request.remaining - 1), min(limits.max_rows, most_rows)
        scratch = max(2 * rows, limits.drafter.scratch_slots)  # It may expand more nodes than are verified.
        if not pool.grow(request.table, length + scratch):
            pool.grow(request.table, length + rows)
        rows = min(rows, request.table.capacity - length)
        if not (depth and rows):
            return None
        return Draft(min(depth, rows), rows, grammar if limits.drafter.takes_forced else None)

    def _retire(self, job: _Job) -> None:
        """Record how far the drafter's KV cache has got. That much is valid even if the job failed later."""
        self._job = None
        for request, table in job.tables.items():
            table.num_draft_computed_tokens = request.context.table.num_draft_computed_tokens
        if job.error:
            self._guard.report_error(job.error)
        if self._must_forget:
            self.forget()
