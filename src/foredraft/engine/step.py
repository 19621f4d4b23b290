"""The engine's one step: schedule, draft, verify, commit. Plain decoding is this step with empty drafts."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from foredraft.drafters.base import VerifiedTokens
from foredraft.drafters.draft import Draft, Node
from foredraft.engine.budget import StepBudget
from foredraft.engine.drafting import Drafting
from foredraft.engine.extension import GuardedExtension
from foredraft.engine.overlap import Overlap, OverlapPlan
from foredraft.engine.request import Request, mean_length
from foredraft.engine.scheduler import Scheduler
from foredraft.engine.speculation import Placement, Speculation
from foredraft.engine.timeline import Timeline
from foredraft.engine.verify import RequestOutputs, TargetPass
from foredraft.models.decoder import Decoder


@dataclass(kw_only=True)
class Batch:
    """The work of one step. Scheduling makes it, and drafting fills in the last three fields."""

    num_tokens: Mapping[Request, int]
    """Every request in the target's pass, with how many of its committed tokens the pass computes."""
    prefills: Mapping[Request, int]
    """The part of `num_tokens` that is prefilling and will want drafts afterwards."""
    has_prefill: bool
    overlap: OverlapPlan
    placement: Placement
    budget: StepBudget
    drafts: dict[Request, Draft] = field(default_factory=dict)
    draft_nodes: dict[Request, list[Node]] = field(default_factory=dict)
    """The nodes of each draft that the pass verifies, parents first."""
    extension: GuardedExtension | None = None


class Engine:
    """Advances all running requests together, with continuous batching. Only one thread may step it at a time."""

    def __init__(self, target: Decoder, scheduler: Scheduler, speculation: Speculation) -> None:
        self.target = target
        self.scheduler = scheduler
        self.speculation = speculation
        self.timeline = Timeline()
        self.passes = 0
        """How many passes the target has finished."""
        self.drafting = Drafting(speculation, scheduler, self.timeline, target.config.vocab_size)
        self._overlap = Overlap(speculation, self.drafting.accuracy)

    def step(self) -> None:
        self.timeline.step += 1
        if not (batch := self._schedule()):
            return
        started, decoding = time.perf_counter(), sum(request.is_decoding for request in batch.num_tokens)
        self._draft(batch)
        work = self.timeline.span("target", "prompt" if batch.has_prefill else "verify", batch.num_tokens)
        try:
            with batch.placement.target(), work:
                outputs = self._verify(batch)
                new_tokens = self._commit(batch, outputs)
        finally:
            self.drafting.finish()  # Under overlap, the other batch was being drafted meanwhile.
        self.passes += 1
        self.drafting.learn(batch.drafts, new_tokens)
        self.drafting.remember(new_tokens)
        self.scheduler.end_step()
        self.scheduler.pacer.observe(
            time.perf_counter() - started,
            decoding=decoding,
            draft_rows=sum(map(len, batch.draft_nodes.values())),
            prompt_rows=sum(batch.num_tokens.values()) - decoding,
        )

    def forget(self) -> None:
        """Drop the cached prefixes, and whatever the drafter remembers of earlier requests."""
        self.scheduler.pool.forget_prefixes()
        self.drafting.forget()

    def _schedule(self) -> Batch | None:
        """Choose the requests of the target's pass. Under overlap, half of those that want drafts sit it out."""
        speculation, scheduled = self.speculation, self.scheduler.schedule()
        speculating = [request for request in scheduled if request.params.speculate and speculation.max_depth]
        decoding = [request for request in speculating if request.is_decoding]
        overlap = self._overlap.arrange(decoding) if self.drafting.is_free() else OverlapPlan(decoding)
        left_out = set(decoding).difference(overlap.verify)
        if not (num_tokens := {request: count for request, count in scheduled.items() if request not in left_out}):
            return None
        placement = (overlap.draft_meanwhile and speculation.overlapped) or speculation.in_turn
        has_prefill = not all(request.is_decoding for request in num_tokens)
        # A pass with a prefill is priced at the load to come: a token accepted now saves only one row of that load.
        load = max(1, self.scheduler.load // (2 if overlap.draft_meanwhile else 1)) if has_prefill else len(num_tokens)
        return Batch(
            num_tokens=num_tokens,
            prefills={request: scheduled[request] for request in speculating if not request.is_decoding},
            has_prefill=has_prefill,
            overlap=overlap,
            placement=placement,
            budget=placement.planner.begin(load, sum(num_tokens.values()), context=mean_length(num_tokens)),
        )

    def _draft(self, batch: Batch) -> None:
        """Draft for the requests that hold no draft yet, and select the draft tokens that are worth verifying."""
        verify, meanwhile, budget = batch.overlap.verify, batch.overlap.draft_meanwhile, batch.budget
        undrafted = [request for request in verify if not request.draft]
        self.drafting.start(undrafted, {} if meanwhile else batch.prefills, batch.placement, budget)
        self.drafting.finish()

        batch.drafts = {request: self._take_draft(request, budget.most_rows(len(verify))) for request in verify}
        budget.reserve(sum(request.adopt(draft) for request, draft in batch.drafts.items()))
        batch.draft_nodes = _select(batch.drafts, budget)
        batch.extension = self.drafting.extend_pass(batch.draft_nodes, batch.prefills)
        if batch.extension:  # Every row now costs more, so fewer draft tokens may be worth one.
            budget.surcharge(batch.extension.extra_seconds)
            batch.draft_nodes = _select(batch.drafts, budget)

        if meanwhile:
            count, context = len(meanwhile), mean_length(meanwhile)
            later = batch.placement.planner.begin(count, count, context=context, hidden_seconds=budget.pass_seconds)
            self.drafting.start(meanwhile, batch.prefills, batch.placement, later, in_background=True)

    def _take_draft(self, request: Request, most_rows: int) -> Draft:
        """Take a request's draft, reserve the target's cache slots for it, and cut it to the slots that there are."""
        draft, request.draft = request.draft, None
        assert draft
        length = len(request.tokens)
        self.scheduler.pool.grow(request.table, length + min(len(draft.best()), most_rows))
        draft.max_rows = min(draft.max_rows, most_rows, request.table.capacity - length)
        return draft

    def _verify(self, batch: Batch) -> dict[Request, RequestOutputs]:
        """Run the target once, over the prompt chunks, the last token of each decoding request, and the drafts."""
        started = time.perf_counter()
        target_pass = TargetPass(batch.num_tokens, batch.draft_nodes)
        results = batch.extension.run(target_pass, self.scheduler.pool) if batch.extension else None
        results = results or self.target.forward(target_pass.rows)
        outputs = target_pass.split(results, final_states=self.target.gives_final_states)
        if not batch.has_prefill:
            batch.budget.finish(time.perf_counter() - started)
        return outputs

    def _commit(self, batch: Batch, outputs: Mapping[Request, RequestOutputs]) -> dict[Request, Sequence[int]]:
        """Append the accepted tokens to each request and show the drafter their hidden states. Returns the tokens."""
        new_tokens: dict[Request, Sequence[int]] = {}
        verified = []
        for request, (logits, states, prompt_logits) in outputs.items():
            if len(prompt_logits):
                request.score(prompt_logits)
            request.last_step = self.timeline.step
            length, computed = len(request.tokens), batch.num_tokens[request]
            start = request.table.num_computed_tokens - computed
            accepted = request.accept(self.target, batch.draft_nodes.get(request, []), logits) if len(logits) else []
            new_tokens[request] = request.tokens[length:]
            if batch.extension:
                batch.extension.commit(request, accepted)
            if states is not None and len(states):
                if self.target.gives_final_states:
                    start, computed = length - 1, 1
                rows = [*range(computed), *(computed - 1 + node for node in accepted)]
                next_tokens = request.tokens[start + 1 : start + 1 + len(rows)]
                verified.append(VerifiedTokens(request.context, request.table.pages, start, states[rows], next_tokens))
        if verified:
            self.drafting.observe(verified)
        return new_tokens


def _select(drafts: Mapping[Request, Draft], budget: StepBudget) -> dict[Request, list[Node]]:
    return dict(zip(drafts, budget.select(list(drafts.values())), strict=True))
