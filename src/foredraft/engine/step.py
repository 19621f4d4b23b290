"""The engine's one step: schedule, draft, verify, commit. Plain decoding is this step with empty drafts.

Drafting and verifying are launches, which a GPU works through while the host goes on. Where nothing on the host needs
the latest tokens, the host queues a step before it reads and commits the one before.
"""

import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from foredraft.drafters.grow.drafter import PassExtension
from foredraft.drafters.grow.payoff import Numbers
from foredraft.drafters.grow.sequences import LatestTokens
from foredraft.engine.budget import Mode, StepBudget
from foredraft.engine.costs import Load
from foredraft.engine.drafting import Drafting, Drafts
from foredraft.engine.modes import Report
from foredraft.engine.overlap import Overlap
from foredraft.engine.prompts import Prompts
from foredraft.engine.request import Request, mean_length
from foredraft.engine.scheduler import Scheduler
from foredraft.engine.seats import Seats
from foredraft.engine.smc.request import SMCRequest
from foredraft.engine.smc.round import Round
from foredraft.engine.speculation import Placement, Speculation
from foredraft.engine.timeline import Timeline
from foredraft.engine.trees import Trees
from foredraft.engine.verify import Launched, Part, TargetPass
from foredraft.models.decoder import Decoder


@dataclass(kw_only=True, eq=False)
class Step:
    """The work of one step. Scheduling makes it, and the later stages fill in the fields that have defaults."""

    number: int
    started: float
    prompts: Mapping[Request, int]
    """The requests that are prefilling, each with how many of its tokens the pass computes."""
    decoding: Sequence[Request]
    """The requests that decode exactly."""
    particles: Sequence[SMCRequest]
    """The requests that have a round of SMC-SD."""
    meanwhile: Sequence[Request]
    """Under overlap, the requests that sit this pass out and are drafted while it runs."""
    load: Load
    """All the requests that decode, in the pass or not. With a prefill, it is the load to come."""
    placement: Placement
    budget: StepBudget
    drafts: Drafts | None = None
    draft_rows: int = 0
    round: Round | None = None
    trees: Trees | None = None
    parts: list[Part] = field(default_factory=list)
    launched: Launched | None = None
    launched_at: float = 0.0

    @property
    def requests(self) -> list[Request]:
        return list(dict.fromkeys([*self.prompts, *self.particles, *self.decoding]))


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
        self._overlap = Overlap(speculation, self.drafting.accuracy)
        self._pass = TargetPass(target)
        self._unread: Step | None = None
        self._held: Drafts | None = None  # the drafts that were made while the last pass ran

    def step(self) -> None:
        self.timeline.step += 1
        self._modes.resume()
        earlier, self._unread = self._unread, None
        scheduled = self.scheduler.schedule_ahead() if earlier else self.scheduler.schedule()
        step, job = self._arrange(scheduled, has_tokens=not earlier), None
        try:
            if step:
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

    def _arrange(self, scheduled: Mapping[Request, int], *, has_tokens: bool) -> Step | None:
        """Choose the requests of the target's pass. Under overlap, half of those that want drafts sit it out."""
        if not scheduled:
            return None
        speculation, started = self.speculation, time.perf_counter()
        prompts = {request: count for request, count in scheduled.items() if not request.is_decoding}
        decoding: Sequence[Request] = [request for request in scheduled if request not in prompts]
        meanwhile: Sequence[Request] = ()
        # A pass with a prefill is priced at the load to come: a token accepted now saves only one row of that load.
        load = Load(self.scheduler.load if prompts else len(decoding), mean_length(scheduled))
        mode = self._mode(scheduled, load, has_tokens=has_tokens, has_prompts=bool(prompts))
        if speculation.overlapped and self.drafting.is_free():
            decoding, meanwhile = self._overlap.arrange(decoding, self._held_requests(), mode)
        if not (prompts or decoding):
            return None
        for request in [each for each in prompts if isinstance(each, SMCRequest)]:
            if prompts[request] == request.num_pending_tokens:  # The last token's row belongs to a round.
                prompts[request] -= 1
                # A first round can share this pass, unless pages must first be lent to the prompt's chunk.
                decoding = [*decoding, request] if not (request.rounds or self.target.cache.transient) else decoding
        placement = (meanwhile and speculation.overlapped) or speculation.in_turn
        in_pass = max(1, self.scheduler.load // (2 if meanwhile else 1)) if prompts else len(decoding)
        rows = len(decoding) + sum(prompts.values())
        exact, particles = _by_kind(decoding)
        return Step(
            number=self.timeline.step,
            started=started,
            prompts=prompts,
            decoding=exact,
            particles=particles,
            meanwhile=meanwhile,
            load=load,
            placement=placement,
            budget=placement.planner.begin(load._replace(sequences=in_pass), rows, mode),
        )

    def _mode(self, requests: Iterable[Request], load: Load, *, has_tokens: bool, has_prompts: bool = False) -> Mode:
        if not any(request.params.speculate for request in requests):
            return Mode.PLAIN
        return self._modes.choose(load, has_tokens=has_tokens, has_prompts=has_prompts)

    def _draft(self, step: Step) -> None:
        """Draft for the requests, unless that was done during the last pass, and decide how many rows that is worth."""
        self.target.backend.join()
        held = self._held if self._held and not set(self._held.requests).isdisjoint(step.decoding) else None
        prefills = {} if step.meanwhile else self._prefills(step)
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
            step.draft_rows = step.budget.select(self._path_probs(step))
        self.target.backend.join()

    def _held_requests(self) -> list[Request]:
        held = self._held
        return [*held.requests, *(held.round.requests if held.round else ())] if held else []

    def _round(self, requests: Sequence[SMCRequest]) -> Round | None:
        return Round(self.target, requests, self._seats.sequences(requests)) if requests else None

    def _path_probs(self, step: Step) -> Numbers:
        assert step.drafts
        return self.drafting.path_probs(step.drafts, step.decoding)

    def _draft_meanwhile(self, step: Step) -> Drafts | None:
        if not step.meanwhile:
            return None
        count, planner = len(step.meanwhile), step.placement.planner
        load = step.load._replace(sequences=count)
        budget = planner.begin(load, count, step.budget.mode, hidden_seconds=step.budget.pass_seconds)
        exact, particles = _by_kind(step.meanwhile)
        return self.drafting.start(
            exact, self._prefills(step), step.placement, budget, smc_round=self._round(particles), in_background=True
        )

    def _verify(self, step: Step) -> None:
        """Launch the target's one pass, over the prompt chunks, each decoding request's last token, and the drafts."""
        target, drafts = self.target, step.drafts
        prompts = Prompts(target, step.prompts) if step.prompts else None
        extension = self._extension(step, prompts)
        if step.decoding:
            is_current = drafts and drafts.requests is step.decoding and not extension
            sequences = (drafts and is_current and drafts.sequences) or self._seats.sequences(step.decoding)
            step.trees = Trees(target, step.decoding, sequences, drafts, self._padded_draft_rows(step))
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

    def _padded_draft_rows(self, step: Step) -> int:
        """Draft tokens also take the rows to which the back end would pad the pass."""
        padded = self.target.backend.padded
        roots = padded(len(step.decoding))
        return padded(roots + step.draft_rows) - roots if step.draft_rows else 0

    def _extension(self, step: Step, prompts: Prompts | None) -> PassExtension | None:
        """Ask the drafter whether it wants rows of its own in the pass. If so, every row costs more."""
        if not (model := self.drafting.model):
            return None
        sampled, pool = (*(prompts.ending if prompts else ()), *step.decoding), self.scheduler.pool
        if not (requests := [request for request in sampled if request.params.speculate]):
            return None
        rows = 1 + min(self._padded_draft_rows(step), step.drafts.max_rows if step.drafts else 0)

        def reserve(slots: Callable[[int], int]) -> bool:
            if step.budget.mode is Mode.PLAIN or (prompts and prompts.has_scores):
                return False
            return all(pool.grow(request.table, request.slots + rows - 1 + slots(rows)) for request in requests)

        contexts = (request.context for request in requests)
        extension = self.drafting.failures.call(model.extend_pass, contexts, len(requests) + step.draft_rows, reserve)
        if extension:
            step.budget.surcharge(lambda rows: self.drafting.failures.call(extension.extra_seconds, rows) or 0.0)
            if step.draft_rows:
                step.draft_rows = min(step.draft_rows, step.budget.select(self._path_probs(step)))
        return extension

    def _may_leave_unread(self, step: Step) -> bool:
        """Whether the next step could be queued without this one's tokens."""
        if not (self._seats.latest and step.parts == [step.trees] and step.parts[0].can_capture):
            return False
        return self._mode([*step.decoding, *step.meanwhile], step.load, has_tokens=True) is not Mode.LOOKUP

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
        report = self._report(step) if is_measured else None
        self._modes.committed(step.load, step.budget.mode, report, self.target.backend.first_runs)

    def _report(self, step: Step) -> Report | None:
        drafts, trees = step.drafts, step.trees
        if not (step.budget.is_priced and trees and step.parts == [trees]):
            return None
        assert step.launched
        assert trees.outcome
        outcome, seconds = trees.outcome, step.launched.outcomes.seconds
        count, looked_up = len(step.decoding), 0
        accepted = int(outcome.accepted[:count].sum())
        if drafts and self._seats.latest and step.budget.mode is Mode.LOOKUP:
            looked_up = accepted
            if self.drafting.model and drafts.grown and outcome.review:
                looked_up = self.drafting.model.looked_up(outcome.review, drafts.grown.order)
                seconds += drafts.grown.tree.seconds
        return Report(
            tokens=count + accepted,
            expected_tokens=count + step.budget.expected_accepted,
            looked_up=looked_up,
            device_seconds=seconds,
            slowness=step.launched.outcomes.seconds / step.budget.pass_seconds,
            has_drafts=bool(drafts and drafts.tree),
            has_probed=bool(drafts and drafts.budget.has_probed),
        )

    def _prefills(self, step: Step) -> dict[Request, int]:
        """The prompts that will want drafts afterwards."""
        speculates = self.speculation.max_depth > 0
        return {request: count for request, count in step.prompts.items() if speculates and request.params.speculate}


def _by_kind(requests: Sequence[Request]) -> tuple[list[Request], list[SMCRequest]]:
    particles = [request for request in requests if isinstance(request, SMCRequest)]
    return [request for request in requests if not isinstance(request, SMCRequest)], particles
