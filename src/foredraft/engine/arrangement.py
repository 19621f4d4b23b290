"""Turns what the scheduler lets run into a step: who prefills, who decodes in which way, and under which budget."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter

from foredraft.drafters.grow.drafter import ModelDrafter
from foredraft.engine.budget import Mode, StepBudget
from foredraft.engine.costs import Load
from foredraft.engine.drafting import Drafting, Drafts
from foredraft.engine.modes import Modes, Report
from foredraft.engine.overlap import Overlap
from foredraft.engine.request import Request, mean_length
from foredraft.engine.scheduler import Scheduler
from foredraft.engine.smc.request import SMCRequest
from foredraft.engine.smc.round import Round
from foredraft.engine.speculation import Placement, Speculation
from foredraft.engine.trees import Trees
from foredraft.engine.verify import Launched, Part
from foredraft.ops.protocol import Backend


@dataclass(kw_only=True, eq=False)
class Step:
    """The work of one step. Scheduling makes it, and the later stages fill in the fields that have defaults."""

    prompts: Mapping[Request, int]
    """The requests that are prefilling, each with how many of its tokens the pass computes."""
    prefills: Mapping[Request, int]
    """Those of them that will want drafts afterwards."""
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
    number: int = 0
    started: float = 0.0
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

    def padded_draft_rows(self, backend: Backend) -> int:
        """Draft tokens also take the rows to which the back end would pad the pass."""
        padded = backend.padded
        roots = padded(len(self.decoding))
        return padded(roots + self.draft_rows) - roots if self.draft_rows else 0

    def report(self, model: ModelDrafter | None, *, counts_lookup: bool) -> Report | None:
        """What it did, once it has been committed."""
        drafts, trees = self.drafts, self.trees
        if not (self.budget.is_priced and trees and self.parts == [trees]):
            return None
        assert self.launched
        assert trees.outcome
        outcome, seconds = trees.outcome, self.launched.outcomes.seconds
        count, looked_up = len(self.decoding), 0
        accepted = int(outcome.accepted[:count].sum())
        if drafts and counts_lookup and self.budget.mode is Mode.LOOKUP:
            looked_up = accepted
            if model and drafts.grown and outcome.review:
                looked_up = model.looked_up(outcome.review, drafts.grown.order)
                seconds += drafts.grown.tree.seconds
        return Report(
            tokens=count + accepted,
            expected_tokens=count + self.budget.expected_accepted,
            looked_up=looked_up,
            device_seconds=seconds,
            slowness=self.launched.outcomes.seconds / self.budget.pass_seconds,
            has_drafts=bool(drafts and drafts.tree),
            has_probed=bool(drafts and drafts.budget.has_probed),
        )


class Arranger:
    def __init__(self, speculation: Speculation, scheduler: Scheduler, drafting: Drafting, modes: Modes) -> None:
        self._speculation = speculation
        self._scheduler = scheduler
        self._drafting = drafting
        self._modes = modes
        self._overlap = Overlap(speculation, drafting.accuracy)

    def arrange(self, scheduled: Mapping[Request, int], held: Drafts | None, *, has_tokens: bool) -> Step | None:
        """Choose the requests of the target's pass. Under overlap, half of those that want drafts sit it out."""
        if not scheduled:
            return None
        speculation = self._speculation
        prompts = {request: count for request, count in scheduled.items() if not request.is_decoding}
        decoding: Sequence[Request] = [request for request in scheduled if request not in prompts]
        meanwhile: Sequence[Request] = ()
        # A pass with a prefill is priced at the load to come: a token accepted now saves only one row of that load.
        load = Load(self._scheduler.load if prompts else len(decoding), mean_length(scheduled))
        mode = self.mode(scheduled, load, has_tokens=has_tokens, has_prompts=bool(prompts))
        if speculation.overlapped and self._drafting.is_free():
            decoding, meanwhile = self._overlap.arrange(decoding, held.all_requests if held else (), mode)
        if not (prompts or decoding):
            return None
        for request in [each for each in prompts if isinstance(each, SMCRequest)]:
            if prompts[request] == request.num_pending_tokens:  # The last token's row belongs to a round.
                prompts[request] -= 1
                # A first round can share this pass, unless pages must first be lent to the prompt's chunk.
                decoding = [*decoding, request] if not (request.rounds or self._scheduler.pool.transient) else decoding
        placement = (meanwhile and speculation.overlapped) or speculation.in_turn
        in_pass = max(1, self._scheduler.load // (2 if meanwhile else 1)) if prompts else len(decoding)
        rows = len(decoding) + sum(prompts.values())
        exact, particles = by_kind(decoding)
        if mode is not Mode.PLAIN:  # Of equally likely draft tokens, the first get the rows. Favour who has most to do.
            exact.sort(key=attrgetter("remaining"), reverse=True)
        return Step(
            prompts=prompts,
            prefills={
                each: count for each, count in prompts.items() if each.params.speculate and speculation.max_depth
            },
            decoding=exact,
            particles=particles,
            meanwhile=meanwhile,
            load=load,
            placement=placement,
            budget=placement.planner.begin(load._replace(sequences=in_pass), rows, mode),
        )

    def mode(self, requests: Iterable[Request], load: Load, *, has_tokens: bool, has_prompts: bool = False) -> Mode:
        if not any(request.params.speculate for request in requests):
            return Mode.PLAIN
        return self._modes.choose(load, has_tokens=has_tokens, has_prompts=has_prompts)


def by_kind(requests: Sequence[Request]) -> tuple[list[Request], list[SMCRequest]]:
    """Those that decode exactly, and those under SMC-SD."""
    particles = [request for request in requests if isinstance(request, SMCRequest)]
    return [request for request in requests if not isinstance(request, SMCRequest)], particles
