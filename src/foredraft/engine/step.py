"""The one step: schedule, draft, verify, commit. Plain decoding is this step with empty drafts."""

import time
from collections.abc import Mapping, Sequence

from foredraft.drafters.base import VerifiedTokens
from foredraft.drafters.draft import Draft, Node
from foredraft.engine.budget import StepBudget
from foredraft.engine.drafting import Drafting
from foredraft.engine.overlap import OverlapPlan, Schedule
from foredraft.engine.request import Request
from foredraft.engine.scheduler import Scheduler
from foredraft.engine.smc.request import SMCRequest
from foredraft.engine.speculation import Placement, Speculation
from foredraft.engine.timeline import Timeline
from foredraft.engine.verify import commit, verify
from foredraft.models.decoder import Decoder


class Engine:
    def __init__(self, target: Decoder, scheduler: Scheduler, speculation: Speculation) -> None:
        self.target = target
        self.scheduler = scheduler
        self.speculation = speculation
        self.timeline = Timeline()
        self.drafting = Drafting(speculation, self.timeline)
        self._schedule = Schedule(speculation)

    def step(self) -> None:
        speculation, pool = self.speculation, self.scheduler.pool
        self.timeline.step += 1

        # Schedule. Under overlap, half of the requests that want drafts sit out the target's pass.
        plan = self.scheduler.schedule()
        drafted = [request for request in plan if request.params.speculate and speculation.max_depth]
        prompts = {request: plan[request] for request in drafted if not request.replying}
        wanting = [request for request in drafted if request.replying]
        turn = self._schedule.arrange(wanting) if self.drafting.is_free() else OverlapPlan(wanting)
        plan = {request: count for request, count in plan.items() if request in turn.verify or request not in wanting}
        if not plan:
            return
        placement = (turn.draft_meanwhile and speculation.overlapped) or speculation.in_turn
        reading = not all(request.replying for request in plan)
        # A pass that reads prompts is priced at the load to come: a token drafted now saves only a row then.
        load = max(1, self.scheduler.load // (2 if turn.draft_meanwhile else 1)) if reading else len(plan)
        budget = placement.planner.begin(load, sum(plan.values()))

        # Draft what is to be verified now, unless that was done during the last step.
        undrafted = [request for request in turn.verify if not request.draft]
        self._start_drafting(undrafted, {} if turn.draft_meanwhile else prompts, placement, budget, beside=False)
        self.drafting.finish()
        drafts = {request: self._take_draft(request) for request in turn.verify}
        budget.reserve(
            sum(request.adopt(draft) - 1 for request, draft in drafts.items() if isinstance(request, SMCRequest))
        )
        draft_nodes = dict(zip(drafts, budget.select(list(drafts.values())), strict=True))
        riders = speculation.riding.choose(draft_nodes, prompts, budget) if speculation.riding else []
        if riders:  # every row costs more then
            draft_nodes = dict(zip(drafts, budget.select(list(drafts.values())), strict=True))

        # Verify and commit, while the other batch is drafted.
        if turn.draft_meanwhile:
            count = len(turn.draft_meanwhile)
            later = placement.planner.begin(count, count, hidden_seconds=budget.pass_seconds)
            self._start_drafting(turn.draft_meanwhile, prompts, placement, later, beside=True)
        lengths = {request: len(request.tokens) for request in drafts}
        try:
            with placement.target(), self.timeline.span("target", "prompt" if reading else "verify", plan):
                self._verify(plan, draft_nodes, riders, None if reading else budget)
        finally:
            self.drafting.finish()

        for request, draft in drafts.items():
            speculation.drafter.learn(draft, request.tokens[lengths[request] :])
        for request in self.scheduler.running:
            pool.shrink(request.table, request.slots)
            pool.publish(request.table, request.tokens)
        self.scheduler.sweep()

    def _start_drafting(
        self,
        requests: Sequence[Request],
        prompts: Mapping[Request, int],
        placement: Placement,
        budget: StepBudget,
        *,
        beside: bool,
    ) -> None:
        self.drafting.start(
            requests,
            prompts,
            pool=self.scheduler.pool,
            placement=placement,
            budget=budget,
            load=self.scheduler.load,
            threaded=beside or self.speculation.always_overlap,  # only a drafter on a thread can be given up on
        )

    def _take_draft(self, request: Request) -> Draft:
        """A draft is used once. The target's slots for it are reserved only now, and it is cut to those there are."""
        draft, request.draft = request.draft, None
        assert draft
        length = len(request.tokens)
        self.scheduler.pool.grow(request.table, length + len(draft.best()))
        draft.max_rows = min(draft.max_rows, request.table.capacity - length)
        return draft

    def _verify(
        self,
        plan: Mapping[Request, int],
        draft_nodes: Mapping[Request, list[Node]],
        riders: Sequence[Request],
        budget: StepBudget | None,
    ) -> None:
        speculation = self.speculation
        riding = speculation.riding
        masks = riding.seat(riders, draft_nodes, self.scheduler.pool) if riding else {}
        run = riding.run if riding and masks else self.target.forward
        started = time.perf_counter()
        verdicts = verify(run, plan, draft_nodes, masks)
        if budget:
            budget.finish(time.perf_counter() - started)
        all_verified = []
        for request, verdict in verdicts.items():
            request.last_step = self.timeline.step
            if isinstance(request, SMCRequest):
                if len(verdict.logits) and speculation.particles:
                    request.advance(verdict.logits, self.target.move, speculation.particles.model.move)
                continue
            table, read = request.table, plan[request]
            start = table.num_computed_tokens - read
            kept = (
                commit(self.target, request, draft_nodes.get(request, []), verdict.logits)
                if len(verdict.logits)
                else []
            )
            if riding and verdict.branches is not None:
                riding.drafter.carry(request.context, len(request.tokens), verdict.branches[kept[-1] if kept else 0])
            if verdict.states is not None:
                states = verdict.states[[*range(read), *(read - 1 + node for node in kept)]]
                all_verified.append(VerifiedTokens(request.context, table.pages, start, states))
        if all_verified:
            self.drafting.observe(all_verified)
