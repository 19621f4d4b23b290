"""Calls the drafter, on the engine's thread or beside it. A failing or late drafter costs only its drafts."""

import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field

import numpy as np

from foredraft.cache.table import PageTable
from foredraft.drafters.base import Context, FinishedText, VerifiedTokens
from foredraft.drafters.draft import Draft
from foredraft.drafters.grow.drafter import Batch, Grown, ModelDrafter
from foredraft.drafters.grow.payoff import Numbers, Payoff
from foredraft.drafters.grow.seeds import Seeds
from foredraft.drafters.grow.sequences import Sequences, Verified
from foredraft.engine.absorbing import Absorber
from foredraft.engine.budget import Mode, StepBudget
from foredraft.engine.costs import Load
from foredraft.engine.failures import Failures
from foredraft.engine.request import Request, mean_length
from foredraft.engine.scheduler import Scheduler
from foredraft.engine.seats import Seats
from foredraft.engine.smc.drafter import Runs
from foredraft.engine.smc.round import Round
from foredraft.engine.speculation import Placement, Speculation
from foredraft.engine.timeline import Timeline
from foredraft.engine.worker_thread import WorkerThread
from foredraft.models.decoder import Decoder
from foredraft.ops.arrays import rounded_up
from foredraft.ops.launch import Handle
from foredraft.ops.tree import Tree
from foredraft.ops.verification import Review

DEADLINE_SECONDS = 10.0
"""The longest that the target waits for a drafter on another thread."""


@dataclass(eq=False)
class Drafts:
    """One round of drafting for a batch, with the drafter's share of any prefills."""

    requests: Sequence[Request]
    sequences: Sequences | None
    budget: StepBudget
    max_rows: int
    tables: dict[Request, PageTable]
    """The page table of each request that the drafter was given. A request that is preempted later gets a new one."""
    on_host: dict[Context, Draft]
    round: Round | None
    """The batch's SMC-SD requests, which are not among `requests`."""
    runs: Handle[Runs] | None = None
    """Their drafts."""
    tree: Handle[Tree] | None = None
    """The trees of all the requests, unless none has a draft token."""
    depth: int = 0
    """The depth of its arrays."""
    grown: Grown | None = None
    host_seconds: float = 0.0
    error: Exception | None = None
    awaited: bool = False
    finished: threading.Event = field(default_factory=threading.Event)

    @property
    def all_requests(self) -> list[Request]:
        return [*self.requests, *(self.round.requests if self.round else ())]


class Drafting:
    """Runs one job at a time. A late job writes only to the drafter's KV cache, which nothing reads until it ends."""

    def __init__(
        self, speculation: Speculation, target: Decoder, scheduler: Scheduler, seats: Seats, timeline: Timeline
    ) -> None:
        self.failures = Failures()
        self.model = speculation.drafter if isinstance(speculation.drafter, ModelDrafter) else None
        self._absorber = self.model and Absorber(self.model)
        self._speculation = speculation
        self._target = target
        self._scheduler = scheduler
        self._seats = seats
        self._timeline = timeline
        self._job: Drafts | None = None
        self._must_forget = False
        self._worker = WorkerThread("foredraft-drafter")
        self._last_path_probs = Payoff().chain(1 + speculation.max_depth)[None]
        self._is_queued = bool(self.model and not self.model.backend.arrays.on_host)  # Its launches return at once.
        if self.model:
            self.model.open_seats(1 + scheduler.max_batch)

    def is_free(self) -> bool:
        """False while a job that missed its deadline is still running."""
        self.retire()
        return self._job is None

    def start(
        self,
        requests: Sequence[Request],
        prefills: Mapping[Request, int],
        placement: Placement,
        budget: StepBudget,
        *,
        smc_round: Round | None = None,
        in_background: bool = False,
    ) -> Drafts:
        """Start drafting for `requests`. `prefills` gives the prompt tokens that the target computes in this step."""
        speculation, is_free = self._speculation, self.is_free()
        max_rows = min(speculation.max_rows, budget.most_rows(len(requests)))
        resting = not (speculation.max_depth and is_free) or budget.is_resting()
        # A drafter may expand more nodes than are verified.
        scratch = max(2 * max_rows, self.failures.call(getattr, speculation.drafter, "scratch_slots") or 0)
        # While the drafter rests, only a request with a grammar gets a draft, since forced tokens are certain.
        depths = [
            self._reserve(request, max_rows, scratch) if not resting or (is_free and request.sampler.grammar) else 0
            for request in requests
        ]
        drafting = {request: depth for request, depth in zip(requests, depths, strict=True) if depth}
        particles = smc_round.drafting if smc_round else ()
        job = Drafts(
            requests=requests,
            sequences=self._seats.sequences(requests, depths) if requests else None,
            budget=budget,
            max_rows=max_rows,
            tables={request: request.table for request in (*drafting, *prefills, *particles)},
            on_host=self._host_drafts(drafting, max_rows, budget.mode),
            round=smc_round,
        )
        if not (job.tables and is_free):
            job.awaited = True
            return job
        if self._absorber and not resting:
            self.failures.call(self._absorber.flush)
        on_thread = (in_background or speculation.always_overlap) and not self._is_queued
        for request in job.tables:
            request.show_to_drafter(prefills.get(request, 0), copies_pages=on_thread)
        load, contexts = self._scheduler.load, [request.context for request in drafting]
        # On a GPU, only what runs beside the target's pass needs a stream of its own.
        place = nullcontext if self._is_queued and not in_background else placement.drafter

        def work() -> None:
            try:
                with place(), self._timeline.span("drafter", "prompt" if prefills else "draft", job.tables):
                    if prefills:
                        prices = placement.planner.begin(Load(load, mean_length(prefills)), load, budget.mode)
                        speculation.drafter.read_prompts([request.context for request in prefills], prices)
                    if contexts:
                        self._draft(job, contexts, uses_model=not resting)
                    if smc_round and particles:
                        job.runs = smc_round.draft()
            except Exception as error:
                job.error = error
            job.finished.set()

        if on_thread:  # Only a job on another thread can be abandoned.
            self._worker.run(work)
        else:
            work()
        self._job = job
        return job

    def finish(self, job: Drafts) -> Drafts | None:
        """Wait for a job, and return it unless it has failed or is late."""
        if not job.awaited:
            job.awaited = True
            if not job.finished.wait(DEADLINE_SECONDS):
                message = f"The drafter is more than {DEADLINE_SECONDS:g} s late; decoding without it meanwhile."
                self.failures.report("late", message)
                return None
        return None if job.error else job

    def retire(self) -> None:
        """If a job has ended, record how far the drafter's KV cache has got. That is valid even if the job failed."""
        if not ((job := self._job) and job.finished.is_set()):
            return
        self._job = None
        for request, table in job.tables.items():
            table.num_draft_computed_tokens = min(request.context.table.num_draft_computed_tokens, len(request.tokens))
        if job.error:
            self.failures.report_error(job.error)
        if self._must_forget:
            self.forget()

    def path_probs(self, drafts: Drafts, requests: Sequence[Request]) -> Numbers:
        """Those of the draft tokens that could be verified for these requests, padded with 0.

        The host does not wait for a GPU's trees. It takes them to be like those of an earlier step.
        """
        assert drafts.tree
        if not (drafts.grown and self._is_queued):
            slots = {request: request.table.capacity - request.slots for request in requests}
            limits = np.array([slots.get(request, 0) for request in drafts.requests])
            probs = drafts.tree.read().path_probs[: len(limits)]
        elif drafts.budget.is_priced:
            probs = np.resize(self._last_path_probs, (len(drafts.grown.order.contexts), self._last_path_probs.shape[1]))
            limits = np.full(len(probs), drafts.max_rows)
        else:
            return np.full((len(drafts.grown.order.contexts), min(drafts.max_rows, drafts.grown.most_nodes)), 0.5)
        best = np.sort(probs[:, 1:])[:, : -drafts.max_rows - 1 : -1]
        return np.asarray(best * (np.arange(best.shape[1]) < limits[:, None]))

    def absorb(self, verified: Handle[Verified], *, capture: bool, may_wait: bool) -> None:
        """Give the model the target's hidden states, as `Absorber.absorb` does."""
        assert self.model
        assert self._absorber
        if self.model.backend.arrays.on_host and not self._target.backend.arrays.on_host:
            verified = Handle(verified.read().without_padding())
        self.failures.call(self._absorber.absorb, verified, capture=capture, may_wait=may_wait)

    def observe(self, verified: Handle[Verified], requests: Iterable[Request]) -> None:
        """Show those states to a drafter on the host, once their tokens have been committed."""
        self.failures.call(self._speculation.drafter.observe, _verified_tokens(verified.read(), requests))

    def learn(self, drafts: Drafts, new_tokens: Mapping[Request, Sequence[int]], review: Review | None) -> None:
        """Tell the drafter which tokens followed the roots, and the budget how long drafting took."""
        drafter, seconds = self._speculation.drafter, drafts.host_seconds
        for request, tokens in new_tokens.items() if drafts.on_host else ():
            if draft := drafts.on_host.get(request.context):
                self.failures.call(drafter.learn, draft, tokens)
        if self.model and drafts.grown and review:
            self.failures.call(self.model.review, review, drafts.grown.order)
            if (notes := drafts.grown.notes.read()) is not None:
                self.failures.call(self.model.read_notes, notes, drafts.budget)
            if self._speculation.watch:
                self._speculation.watch.record(review)
            if self._is_queued:
                if (has_draft := review.chain_probs[:, 0] > 0).any():
                    self._last_path_probs = review.path_probs[has_draft]
                seconds = drafts.grown.tree.seconds
                for rows in drafts.grown.passes.read():
                    drafts.budget.charge(rows)
        drafts.budget.finish_drafting(seconds)

    def remember(self, requests: Iterable[Request]) -> None:
        """Give the drafter the text of those requests that have finished, if it may keep text."""
        if self._speculation.remembers:
            for request in requests:
                if request.done and request.reuses_prefix and request.params.speculate and self.is_free():
                    assert request.scope is not None
                    text = FinishedText(request.tokens, request.scope)
                    self.failures.call(self._speculation.drafter.remember_text, text)

    def forget(self) -> None:
        """Have the drafter forget earlier requests. If a late job is still running, that happens when it ends."""
        self._must_forget = not self.is_free()
        if not self._must_forget:
            if self._absorber:
                self.failures.call(self._absorber.flush)
            self.failures.call(self._speculation.drafter.forget)

    def accuracy(self) -> float:
        return self.failures.call(lambda: float(self._speculation.drafter.accuracy)) or 0.0

    def _reserve(self, request: Request, max_rows: int, scratch: int) -> int:
        """Take free slots for a draft, and return how deep it may be. A draft never causes a preemption."""
        limits, pool, grammar = self._speculation, self._scheduler.pool, request.sampler.grammar
        depth = min(limits.max_depth, request.remaining - 1, max_rows)
        if depth < 1 or not (request.params.speculate and request.has_run) or (grammar and grammar.costly):
            return 0
        length, table = request.slots, request.table
        if pool.grow(table, length + scratch) or pool.grow(table, length + max_rows):
            return depth
        return min(depth, table.capacity - length)

    def _host_drafts(self, depths: Mapping[Request, int], max_rows: int, mode: Mode) -> dict[Context, Draft]:
        """Empty drafts for a drafter that proposes on the host, and for the tokens that grammars force."""
        drafter, drafts = self._speculation.drafter, {}
        reads_tokens, takes_forced = mode is Mode.LOOKUP and drafter.reads_tokens, drafter.takes_forced
        for request, depth in depths.items():
            if (grammar := request.sampler.grammar) or reads_tokens:
                rows = min(max_rows, request.table.capacity - len(request.tokens))
                if draft := self.failures.call(Draft, depth, rows, grammar if takes_forced else None):
                    drafts[request.context] = draft
        return drafts

    def _draft(self, job: Drafts, drafting: Sequence[Context], *, uses_model: bool) -> None:
        assert job.sequences
        started, xp, size = time.perf_counter(), self._target.backend.arrays, job.sequences.count
        if job.on_host:
            self._speculation.drafter.propose(dict(job.on_host), job.budget)
        for draft in job.on_host.values():
            for node in draft.draft_nodes:
                if not 0 <= node.path[-1] < self._target.config.vocab_size:
                    raise ValueError(f"the draft token {node.path[-1]} is not in the target's vocabulary")
        contexts = [request.context for request in job.requests]
        if self.model and uses_model:
            batch = Batch(contexts, size, drafting, self._speculation.max_depth, job.max_rows)
            job.grown = self.model.grow(batch, job.sequences, job.on_host, job.budget)
        if job.grown:
            job.tree, job.depth = job.grown.tree, job.grown.depth
        elif (seeds := Seeds(contexts, job.on_host)).depth:
            job.depth = rounded_up(xp, seeds.depth)
            job.tree = Handle(seeds.tree(size, rounded_up(xp, seeds.columns), job.depth))
        job.host_seconds = time.perf_counter() - started


def _verified_tokens(verified: Verified, requests: Iterable[Request]) -> list[VerifiedTokens]:
    """The same states sequence by sequence, for a drafter on the host."""
    rows, by_seat, result = verified.rows, {request.seat: request for request in requests}, []
    assert rows.input_embeds is not None
    for seat, last in zip(verified.seats.tolist(), rows.outputs.tolist(), strict=True):
        if request := by_seat.get(seat):
            own = ((rows.sequences == rows.sequences[last]) & (rows.slots >= 0)).nonzero()[0]
            start = int(rows.positions[own[0]])
            own = own[: len(request.tokens) - start]
            next_tokens = request.tokens[start + 1 : start + 1 + len(own)]
            result.append(
                VerifiedTokens(request.context, request.table.pages, start, rows.input_embeds[own], next_tokens)
            )
    return result
