"""The one step: schedule, draft, verify, commit. Plain decoding is this step with empty drafts."""

import time
from collections.abc import Iterator
from dataclasses import dataclass

from foredraft.accept.match import match
from foredraft.accept.rejection import rejection
from foredraft.drafters.base import Context, Drafter
from foredraft.drafters.draft import Draft, Node
from foredraft.engine.budget import FixedBudget
from foredraft.engine.request import Request
from foredraft.engine.scheduler import Scheduler
from foredraft.errors import ForedraftError
from foredraft.model.decoder import Decoder
from foredraft.ops.backend import Floats
from foredraft.ops.rows import Rows


@dataclass(frozen=True)
class Speculation:
    drafter: Drafter
    budget: FixedBudget
    max_depth: int
    max_rows: int
    """Of one request's draft."""

    @property
    def slots(self) -> int:
        """The scratch slots that a request borrows for a step. A drafter may read more nodes than are verified."""
        return 2 * self.max_rows


class Engine:
    def __init__(self, target: Decoder, scheduler: Scheduler, speculation: Speculation) -> None:
        self.target = target
        self.scheduler = scheduler
        self.speculation = speculation

    def step(self) -> None:
        drafter, budget, pool = self.speculation.drafter, self.speculation.budget, self.scheduler.pool
        plan = self.scheduler.schedule()
        if not plan:
            return
        replying = [request for request in plan if request.generated and request.unread == 1]
        reading = [request for request in plan if request not in replying and request.params.speculate]

        budget.begin(max(1, len(replying)), sum(plan.values()))
        drafts = {request: draft for request in replying if (draft := self._empty_draft(request))}
        if drafts:
            drafter.propose(dict[Context, Draft](drafts.items()), budget)
        guesses = dict(zip(drafts, budget.select(list(drafts.values())), strict=True))

        logits = self._verify(plan, guesses)
        if reading:
            budget.begin(len(self.scheduler.running), len(self.scheduler.running))  # the load that they will meet
            drafter.read_prompts(reading, budget)

        for request, its_logits in logits.items():
            length = len(request.tokens)
            self._commit(request, guesses.get(request, []), its_logits)
            if request in drafts:
                drafter.learn(drafts[request], request.tokens[length:])
        for request in plan:
            pool.shrink(request.table, len(request.tokens))
            pool.publish(request.table, request.tokens)
        self.scheduler.sweep()

    def _empty_draft(self, request: Request) -> Draft | None:
        """Drafts get the room that is free, and never cause a preemption."""
        limits, pool, length = self.speculation, self.scheduler.pool, len(request.tokens)
        depth = min(limits.max_depth, request.remaining - 1)
        if not depth or not request.params.speculate:
            return None
        if not pool.grow(request.table, length + limits.slots):
            pool.grow(request.table, length + limits.max_rows)
        rows = min(limits.max_rows, request.table.capacity - length)
        return Draft(min(depth, rows), rows) if rows else None

    def _verify(self, plan: dict[Request, int], guesses: dict[Request, list[Node]]) -> dict[Request, Floats]:
        """Run the target. A request that has been read to its end gets logits [1 + its guesses, vocabulary]."""
        rows = Rows()
        spans = {}
        for request, count in plan.items():
            start, length = request.table.filled, len(request.tokens)
            rows.add_sequence(request.table.pages, request.tokens[start : start + count], start)
            if start + count < length:
                continue
            first = len(rows.outputs)
            rows.want_logits()
            slots: dict[Node | None, tuple[int, ...]] = {}
            for slot, node in enumerate(guesses.get(request, ()), length):
                slots[node] = (*slots.get(node.parent, ()), slot)
                rows.add_node(node.path[-1], length, slots[node])
                rows.want_logits()
            spans[request] = slice(first, len(rows.outputs))

        started = time.perf_counter()
        logits = self.target.run(rows)
        self.speculation.budget.finish(len(rows), time.perf_counter() - started)
        for request, count in plan.items():
            request.table.filled += count
        return {request: logits[span] for request, span in spans.items()}

    def _commit(self, request: Request, guesses: list[Node], logits: Floats) -> None:
        """Keep what the target agrees with, and move its keys and values into line."""
        length, depth = len(request.tokens), max((len(node.path) for node in guesses), default=0)
        try:
            kept = request.commit(_accept(request, guesses, logits), logits, len(guesses), depth)
        except ForedraftError as error:
            request.fail(error)
            return
        self.target.move(request.table.pages, [length + node - 1 for node in kept], length)
        request.table.filled += len(kept)


def _accept(request: Request, guesses: list[Node], logits: Floats) -> Iterator[tuple[int, int | None]]:
    """Node 0 is the last committed token, and node i is `guesses[i - 1]`."""
    sampler = request.sampler

    def draw(node: int) -> int:
        return sampler.draw(logits[node])

    if sampled := [(node.path[-1], node.probs) for node in guesses if node.probs is not None]:
        return rejection(sampled, lambda node: sampler.probabilities(logits[node]), sampler.uniform, draw)
    numbers: dict[Node | None, int] = {node: number for number, node in enumerate(guesses, 1)}
    children: list[dict[int, int]] = [{} for _ in range(1 + len(guesses))]
    for node in guesses:
        children[numbers.get(node.parent, 0)][node.path[-1]] = numbers[node]
    return match(children, draw)
