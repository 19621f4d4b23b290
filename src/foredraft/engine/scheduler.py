"""Continuous batching with chunked prefill: which requests run in a step, and which are preempted for lack of cache."""

from collections import Counter
from collections.abc import Collection

from foredraft.cache.checkpoints import HEADER_TOKENS
from foredraft.cache.pages import PagePool
from foredraft.cache.saved import SavedPrefixes
from foredraft.cache.table import PageTable
from foredraft.cache.tails import Tails, tail_length
from foredraft.cache.transient import TransientPages
from foredraft.engine.pacing import PrefillPacer
from foredraft.engine.request import Request
from foredraft.engine.waiting import WaitingQueue
from foredraft.errors import ForedraftError
from foredraft.ops.rows import PAGE_SIZE

# The most rows in one pass for drafts that no budget prices, which bounds the memory for logits.
FIXED_DRAFT_ROWS = 1024
# After this many decoding steps, a request makes way for a group that has no place at all.
TURN_STEPS = 512
# A turn lasts a step for every so many tokens that were recomputed for it, so that recomputing takes little of it.
_RECOMPUTED_PER_STEP = 4
# While requests wait for a place, the host runs ahead for at most this many steps in a row.
_STEPS_AHEAD = 32
# On a CPU, one more step costs about as much as this many more rows in a step.
_STEP_ROWS = 8


class Scheduler:
    """Shares the batch equally between groups of requests, and is otherwise first come, first served.

    A request is preempted for one of three reasons, and later recomputes what the prefix cache has lost.

    1. The running requests have outgrown the cache. The newest request of the largest group goes.
    2. Its group has at least two places more than that of the next waiting request.
    3. It has had its turn, and the group of the next waiting request has no place.

    Whoever makes way goes behind the request that it made way for, and nothing passes a request that does not fit yet.
    So every step computes something, and a group waits for at most one turn of each other group.
    """

    def __init__(
        self,
        pages: int,
        max_batch: int,
        prefill_rows: int,
        lookahead: int = 0,
        transient: TransientPages | None = None,
        turn_ends: Collection[int] = (),
        saved: SavedPrefixes | None = None,
        tails: Tails | None = None,
    ) -> None:
        """`turn_ends` are the tokens that end a message. See `PagePool` for the other arguments of the cache."""
        self.pool = PagePool(pages, lookahead, transient, tails=tails)
        self.saved = saved
        self.pacer = PrefillPacer(prefill_rows)
        self._turn_ends = turn_ends
        self.waiting = WaitingQueue()
        self.running: list[Request] = []
        self.preemptions = 0
        self.max_batch = max_batch
        self._steps_ahead = 0

    @property
    def load(self) -> int:
        """How many requests will be decoding once the prompts that have arrived are prefilled."""
        return min(self.max_batch, len(self.running) + len(self.waiting))

    def schedule(self) -> dict[Request, int]:
        """The requests that can run now, each with how many of its tokens to compute. Their slots are reserved."""
        self.sweep()
        self._steps_ahead = 0
        preempted = self._reserve()
        room = self.pacer.rows(sum(request.num_pending_tokens == 1 for request in self.running))
        while not (preempted and self.running) and self._admit(room):
            pass
        plan = dict.fromkeys(self._decoding(), 1)
        for request in plan:
            request.turn_steps -= request.is_decoding
        plan |= _share_prefill(self._prefilling(), room)
        return {request: count for request, count in plan.items() if request.ready or not request.is_decoding} or plan

    def schedule_ahead(self) -> dict[Request, int]:
        """The same while the last step's tokens are unread, or nothing if a decision needs those tokens.

        It only lets the running requests go on. Each gets slots for the best case, and one that ends wastes a step.
        """
        self._steps_ahead += 1
        running = [request for request in self.running if not request.done]
        if self.waiting and (len(running) < self.max_batch or self._steps_ahead > _STEPS_AHEAD):
            return {}
        for request in running:
            if not request.runs_ahead or not self.pool.grow(request.table, request.slots):
                return {}
            request.turn_steps -= 1
        return {request: 1 for request in running if request.remaining > bool(request.in_flight)}

    def end_step(self, *, keeps_scratch: bool = False) -> None:
        """Return the pages that drafts borrowed, offer full pages to the prefix cache, and free finished requests."""
        for request in self.running:
            if not keeps_scratch:
                self.pool.shrink(request.table, request.slots)
            self.pool.publish(request.table, request.tokens)
            if self.pool.tails and request.generated == 1 and request.is_decoding and _shares_tail(request):
                self.pool.tails.add(request.table, request.tokens[:-1])
            if self.saved and request.saved_pages is not None:
                pages = (request.preamble - self.pool.lookahead) // PAGE_SIZE
                request.saved_pages = self.saved.save(self.pool, request.table, request.saved_pages, pages)
        self.sweep()

    def sweep(self) -> None:
        """Free the pages of requests that are done."""
        for request in [request for request in self.running if request.done]:
            self._evict(request)

    def restart(self) -> None:
        """Requeue every request with an empty cache. After an interrupted step, the page counts cannot be trusted."""
        self.pool = PagePool(self.pool.size, self.pool.lookahead, self.pool.transient, tails=self.pool.tails)
        waiting, running, self.running = set(self.waiting), self.running, []
        for request in reversed(running):
            request.in_flight = 0
            if not request.done and request not in waiting:
                self.waiting.put_back(request, last=False)

    def _decoding(self) -> list[Request]:
        """The requests that have one token to compute. If their fixed rows overfill a pass, they take turns."""
        requests = [request for request in self.running if request.num_pending_tokens == 1]
        if sum(request.fixed_draft_rows for request in requests) <= FIXED_DRAFT_ROWS:
            return requests
        chosen, total = [], 0
        for request in sorted(requests, key=lambda each: each.last_step):
            rows = request.fixed_draft_rows
            if not (rows and total) or total + rows <= FIXED_DRAFT_ROWS:
                chosen.append(request)
                total += rows
        return chosen

    def _prefilling(self) -> list[Request]:
        return [request for request in self.running if request.num_pending_tokens > 1]

    def _reserve(self) -> bool:
        """Give each running request the slots that it needs. Returns whether that took a preemption."""
        before = self.preemptions
        for request in list(self.running):
            while request in self.running and not self.pool.grow(request.table, request.slots):
                self._preempt(self._newest_of_largest_group(), last=False)
        return self.preemptions > before

    def _admit(self, room: int) -> bool:
        """Start the next waiting request, or preempt one that must make way for it. Returns whether to try again."""
        if not self.waiting:
            return False
        if (request := self.waiting.first(self._group_sizes())) is None or not self._may_prefill(request, room):
            return False
        if len(self.running) == self.max_batch:
            return self._make_way(request)
        if self.saved and request.preamble and request.reuses_prefix and request.saved_pages is None:
            request.saved_pages = 0
            self.saved.restore(self.pool, request.tokens[: request.preamble], request.scope or b"")
        table = self.pool.open(request.tokens if request.reuses_prefix else (), request.scope)
        table.num_tokens = len(request.tokens)
        if not request.generated and _shares_tail(request):
            self.pool.copy_tail(table, request.tokens)
        is_coming = self._next_page_is_coming(request, table) or self._tail_is_coming(request, table)
        if is_coming or not self.pool.grow(table, request.slots):
            self.pool.close(table)
            return not is_coming and self._make_way(request)
        if self.pool.transient:
            self.pool.transient.want_checkpoints(table, self._resume_points(request, table))
        request.start(table, min({*range(1, 2 + len(self.running))} - {each.seat for each in self.running}))
        recomputed = request.num_pending_tokens if request.generated else 0
        request.turn_steps = max(TURN_STEPS, recomputed // _RECOMPUTED_PER_STEP)
        self.running.append(request)
        self.waiting.remove(request)
        return True

    def _resume_points(self, request: Request, table: PageTable) -> list[int]:
        """Where later requests are likely to part from this one.

        That is where it has parted from an earlier one, after the system prompt, and before the header of the reply,
        since templates drop the reasoning of old turns.
        """
        ends = [index + 1 for index, token in enumerate(request.tokens) if token in self._turn_ends]
        system = [request.preamble] if request.preamble else ends[:1]
        lengths = [*system, max([len(request.tokens) - HEADER_TOKENS, *ends[-1:]])]
        return [len(table.digests) * PAGE_SIZE, *(length - self.pool.lookahead for length in lengths)]

    def _may_prefill(self, request: Request, room: int) -> bool:
        """Whether this step has prefill rows to spare, or the request is shorter than another group's backlog."""
        prefilling = self._prefilling()
        backlog = sum(other.num_pending_tokens for other in prefilling)
        overtakes = all(other.group is not request.group for other in prefilling) and len(request.tokens) < backlog
        return backlog < room or overtakes

    def _make_way(self, request: Request) -> bool:
        """Preempt a request of a group that has more than its share, or has had its turn. Returns whether any did."""
        sizes = self._group_sizes()
        if not sizes:  # Nothing else holds any of the cache, so waiting would not help.
            request.fail(ForedraftError("The request does not fit the KV cache; shorten it, or raise cache_tokens."))
        elif max(sizes.values()) > sizes[request.group] + 1:
            self._preempt(self._newest_of_largest_group(), last=True)
        elif (
            not sizes[request.group]
            and (longest := min(self.running, key=lambda each: each.turn_steps)).turn_steps <= 0
        ):
            self._preempt(longest, last=True)
        else:
            return False
        return True

    def _group_sizes(self) -> Counter[object]:
        return Counter(request.group for request in self.running)

    def _newest_of_largest_group(self) -> Request:
        sizes = self._group_sizes()
        return max(reversed(self.running), key=lambda request: sizes[request.group])

    def _preempt(self, request: Request, *, last: bool) -> None:
        self.waiting.put_back(request, last=last)
        self._evict(request)
        self.preemptions += 1

    def _next_page_is_coming(self, request: Request, table: PageTable) -> bool:
        """Whether a running request, such as a sample of the same prompt, will soon fill a page that this can use."""
        end = table.num_computed_tokens + PAGE_SIZE
        if not request.reuses_prefix or end >= len(request.tokens):
            return False
        key = request.tokens[: end + self.pool.lookahead]
        own = (other for other in self.running if other.scope == request.scope)
        return any(other.table.num_computed_tokens < end and other.tokens[: len(key)] == key for other in own)

    def _tail_is_coming(self, request: Request, table: PageTable) -> bool:
        """Whether another sample is prefilling the prompt, and copies of its tail would repay waiting for a step."""
        length, others = len(request.tokens), request.params.n - 1
        if not (self.pool.tails and _shares_tail(request)) or table.num_computed_tokens >= length - 1:
            return False
        twins = (other for other in self._prefilling() if other.group is request.group and not other.generated)
        return others * tail_length(length) >= _STEP_ROWS and any(other.tokens == request.tokens for other in twins)

    def _evict(self, request: Request) -> None:
        self.pool.close(request.table)
        request.table = PageTable()
        self.running.remove(request)


def _shares_tail(request: Request) -> bool:
    """Particles exchange their pages, so SMC-SD is left out."""
    return request.params.n > 1 and request.reuses_prefix and not request.params.smc


def _share_prefill(requests: list[Request], room: int) -> dict[Request, int]:
    """Give half of the rows to the oldest prefill, so that it ends, and the rest to those nearest their end."""
    counts = {request: min(request.num_pending_tokens, room // 2) for request in requests[:1]}
    room -= sum(counts.values())
    for request in sorted(requests, key=lambda each: each.num_pending_tokens):
        if more := min(request.num_pending_tokens - counts.get(request, 0), room):
            counts[request], room = counts.get(request, 0) + more, room - more
    return counts
