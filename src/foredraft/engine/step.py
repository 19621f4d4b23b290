"""The engine's one step: schedule, draft, verify, commit. Plain decoding is this step with empty drafts.

Drafting and verifying are launches, which a GPU works through while the host goes on. Where nothing on the host needs
the latest tokens, the host queues a step before it reads and commits the one before.
"""

import math
import time
from collections.abc import Sequence

from foredraft.drafters.grow.sequences import LatestTokens
from foredraft.engine.arrangement import Arranger, Step, by_kind
from foredraft.engine.budget import Mode
from foredraft.engine.drafting import Drafting, Drafts
from foredraft.engine.extension import ask_for_extension
from foredraft.engine.prompts import Prompts
from foredraft.engine.scheduler import Scheduler
from foredraft.engine.seats import Seats
from foredraft.engine.smc.request import SMCRequest
from foredraft.engine.smc.round import Round
from foredraft.engine.speculation import Speculation
from foredraft.engine.timeline import Timeline
from foredraft.engine.trees import Trees
from foredraft.engine.verify import TargetPass
from foredraft.models.decoder import Decoder


class Engine:
    """Advances all running requests together, with continuous batching. Only one thread may step it at a time."""

    def __init__(
        self, target: Decoder, scheduler: Scheduler, speculation: Speculation, *, runs_ahead: bool | None = None
    ) -> None:
        """By default the host runs ahead of a back end that is not the host itself, if the drafter allows it."""
        self.target = target
        self.scheduler = scheduler
        self.speculation = speculation
        self.timeline = Timeline()
        self.passes = 0
        """How many passes the target has finished."""
        xp, seats = target.backend.arrays, 1 + scheduler.max_batch
        runs_ahead = (not xp.on_host if runs_ahead is None else runs_ahead) and speculation.can_run_ahead(target)
        self._seats = Seats(target, seats, LatestTokens(xp, seats, 1 + speculation.max_depth) if runs_ahead else None)
        self.drafting = Drafting(speculation, target, scheduler, self._seats, self.timeline)
        self._modes = speculation.modes(runs_ahead=runs_ahead)
        self._arranger = Arranger(speculation, scheduler, self.drafting, self._modes)
        self._pass = TargetPass(target)
        self._unread: Step | None = None
        self._held: Drafts | None = None  # the drafts that were made while the last pass ran

    def step(self) -> None:
        self.timeline.step += 1
        self._modes.resume()
        earlier, self._unread = self._unread, None
        scheduled = self.scheduler.schedule_ahead() if earlier else self.scheduler.schedule()
        step, job = self._arranger.arrange(scheduled, self._held, has_tokens=not earlier), None
        try:
            if step:
                step.number, step.started = self.timeline.step, time.perf_counter()
                self._draft(step)
                job = self._draft_meanwhile(step)
                self._verify(step)
            if earlier:
                self._commit(earlier)
                self.drafting.retire()  # The drafter's cache now reaches exactly as far as the tokens.
            if step and self._may_leave_unread(step):
                self._unread = step
            elif step:
                self._commit(step)
        finally:
            self._held = self.drafting.finish(job) if job else None if step else self._held
        self.drafting.retire()
        self.scheduler.end_step(keeps_scratch=self._unread is not None)
        self._modes.pause()

    def restart(self) -> None:
        """After an interrupted step, requeue every request. They recompute their KV cache, and go on."""
        self._unread = self._held = None
        self.scheduler.restart()

    def forget(self) -> None:
        """Drop the cached prefixes, and whatever the drafter remembers of earlier requests."""
        self.scheduler.pool.forget_prefixes()
        self.drafting.forget()

    def _draft(self, step: Step) -> None:
        """Draft for the requests, unless that was done during the last pass, and decide how many rows that is worth."""
        self.target.backend.join()
        held = self._held if self._held and not set(self._held.requests).isdisjoint(step.decoding) else None
        prefills = {} if step.meanwhile else step.prefills
        early = self._held if self._held and self._held.round and self._held.round.serves(step.particles) else None
        new_round = None if early else self._round(step.particles)
        requests = [] if held else step.decoding
        job = self.drafting.start(requests, prefills, step.placement, step.budget, smc_round=new_round)
        fresh = self.drafting.finish(job)
        if smc_round := early.round if early else new_round:
            step.round, drafted = smc_round, early or fresh
            step.budget.reserve(smc_round.adopt(drafted.runs if drafted else None))
        step.drafts = held or fresh
        if step.drafts and step.drafts.tree:
            for request in step.decoding if held else ():  # The slots that it was drafted in have been given back.
                self.scheduler.pool.grow(request.table, request.slots + step.drafts.max_rows)
            step.draft_rows = step.budget.select(self.drafting.path_probs(step.drafts, step.decoding))
        self.target.backend.join()

    def _round(self, requests: Sequence[SMCRequest]) -> Round | None:
        return Round(self.target, requests, self._seats.sequences(requests)) if requests else None

    def _draft_meanwhile(self, step: Step) -> Drafts | None:
        if not step.meanwhile:
            return None
        count, planner = len(step.meanwhile), step.placement.planner
        load = step.load._replace(sequences=count)
        budget = planner.begin(load, count, step.budget.mode, hidden_seconds=step.budget.pass_seconds)
        exact, particles = by_kind(step.meanwhile)
        return self.drafting.start(
            exact, step.prefills, step.placement, budget, smc_round=self._round(particles), in_background=True
        )

    def _verify(self, step: Step) -> None:
        """Launch the target's one pass, over the prompt chunks, each decoding request's last token, and the drafts."""
        target, drafts = self.target, step.drafts
        prompts = Prompts(target, step.prompts) if step.prompts else None
        extension = ask_for_extension(step, prompts, self.drafting, self.scheduler.pool)
        if step.decoding:
            is_current = drafts and drafts.requests is step.decoding and not extension
            sequences = (drafts and is_current and drafts.sequences) or self._seats.sequences(step.decoding)
            step.trees = Trees(target, step.decoding, sequences, drafts, step.padded_draft_rows(target.backend))
        if step.round:
            step.round.is_last = not step.trees
        step.parts = [part for part in (prompts, step.round, step.trees) if part]
        step.launched_at = time.perf_counter()
        with step.placement.target():
            extended = extension and self.drafting.failures.call(self._pass.launch, step.parts, extension)
            step.launched = extended or self._pass.launch(step.parts)
            if step.launched.verified and self.drafting.model:
                is_plain = step.budget.mode is Mode.PLAIN and step.parts == [step.trees] and not step.draft_rows
                self.drafting.absorb(step.launched.verified, capture=not prompts, may_wait=is_plain)
        self._modes.launched(step.budget.mode)
        for request in step.requests:
            request.last_step = step.number
        if step.trees:
            step.trees.take_off()

    def _may_leave_unread(self, step: Step) -> bool:
        """Whether the next step could be queued without this one's tokens."""
        if not (self._seats.latest and step.parts == [step.trees] and step.parts[0].can_capture):
            return False
        return self._arranger.mode([*step.decoding, *step.meanwhile], step.load, has_tokens=True) is not Mode.LOOKUP

    def _commit(self, step: Step) -> None:
        """Wait for the step's outcomes, which is the step's one wait, and append the tokens to the requests."""
        assert step.launched
        outcomes, trees = step.launched.outcomes.read(), step.trees
        for part, outcome in zip(step.parts, outcomes, strict=True):
            part.commit(outcome)
        requests = step.requests
        if step.launched.verified and not self.drafting.model:
            self.drafting.observe(step.launched.verified, requests)
        self.timeline.record("target", "prompt" if step.prompts else "verify", step.number, requests, step.launched_at)
        if trees and trees.outcome and step.drafts:
            self.drafting.learn(step.drafts, trees.new_tokens, trees.outcome.review)
        is_measured = self._modes.measures(step.budget.mode)
        if not step.prompts:
            step.budget.finish(step.launched.outcomes.seconds if is_measured else math.nan)
        self.drafting.remember(requests)
        self.passes += 1
        self.scheduler.pacer.observe(
            time.perf_counter() - step.started,
            decoding=len(step.decoding) + len(step.particles),
            draft_rows=step.draft_rows,
            prompt_rows=sum(step.prompts.values()),
        )
        report = step.report(self.drafting.model, counts_lookup=bool(self._seats.latest)) if is_measured else None
        self._modes.committed(step.load, step.budget.mode, report, self.target.backend.first_runs)
