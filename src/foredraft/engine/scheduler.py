"""Continuous batching with chunked prefill: which requests run in a step, and which are preempted for lack of cache."""

from collections import Counter, deque
from collections.abc import Collection

from foredraft.cache.pages import PagePool
from foredraft.cache.table import PageTable
from foredraft.cache.transient import TransientPages
from foredraft.engine.pacing import PrefillPacer
from foredraft.engine.request import Request
from foredraft.ops.rows import PAGE_SIZE

# The most `Request.fixed_draft_rows` in one pass, which bounds the memory for logits. The first request may exceed it.
FIXED_DRAFT_ROWS = 1024
# After this many steps in a full batch, a request makes way for one of another group that has not run at all.
TURN_STEPS = 512
# A chat template adds at most this many tokens after the last message, to begin the reply.
_HEADER_TOKENS = 16


class Scheduler:
    """Shares the batch equally between groups of requests, and is otherwise first come, first served.

    The newest request of the largest group is preempted first. It later recomputes what the prefix cache has lost.
    """

    def __init__(
        self,
        pages: int,
        max_batch: int,
        prefill_rows: int,
        lookahead: int = 0,
        transient: TransientPages | None = None,
        turn_ends: Collection[int] = (),
    ) -> None:
        """`turn_ends` are the tokens that end a message. See `PagePool` for the other arguments of the cache."""
        self.pool = PagePool(pages, lookahead, transient)
        self.pacer = PrefillPacer(prefill_rows)
        self._turn_ends = turn_ends
        self.waiting: deque[Request] = deque()
        """The requests that hold no pages yet. Any thread may append to it."""
        self.running: list[Request] = []
        self.preemptions = 0
        self.max_batch = max_batch

    @property
    def load(self) -> int:
        """How many requests will be decoding once the prompts that have arrived are prefilled."""
        return min(self.max_batch, len(self.running) + len(self.waiting))

    def schedule(self) -> dict[Request, int]:
        """The requests that can run now, each with how many of its tokens to compute. Their slots are reserved."""
        self.sweep()
        preempted = self._reserve()
        room = self.pacer.rows(sum(request.num_pending_tokens == 1 for request in self.running))
        plan, fixed_rows = {}, 0
        while not preempted and self._admit(room):
            pass
        for request in self.running:
            request.steps_running = (request.steps_running or 0) + 1
            if request.num_pending_tokens == 1:
                rows = request.fixed_draft_rows
                if not (rows and fixed_rows) or fixed_rows + rows <= FIXED_DRAFT_ROWS:
                    plan[request], fixed_rows = 1, fixed_rows + rows
        plan |= _share_prefill(self._prefilling(), room)
        return {request: count for request, count in plan.items() if request.ready or not request.is_decoding} or plan

    def end_step(self) -> None:
        """Return the pages that drafts borrowed, offer full pages to the prefix cache, and free finished requests."""
        for request in self.running:
            self.pool.shrink(request.table, request.slots)
            self.pool.publish(request.table, request.tokens)
        self.sweep()

    def sweep(self) -> None:
        """Free the pages of requests that are done."""
        for request in [request for request in self.running if request.done]:
            self._evict(request)

    def restart(self) -> None:
        """Requeue every request with an empty cache. After an interrupted step, the page counts cannot be trusted."""
        self.pool = PagePool(self.pool.size, self.pool.lookahead, self.pool.transient)
        survivors = [request for request in self.running if not request.done and request not in tuple(self.waiting)]
        self.running = []
        self.waiting.extendleft(reversed(survivors))

    def _prefilling(self) -> list[Request]:
        return [request for request in self.running if request.num_pending_tokens > 1]

    def _reserve(self) -> bool:
        """Give each running request the slots that it needs. Returns whether that took a preemption."""
        before = self.preemptions
        for request in list(self.running):
            while request in self.running and not self.pool.grow(request.table, request.slots):
                self._preempt(self._newest_of_largest_group())
        return self.preemptions > before

    def _admit(self, room: int) -> bool:
        """Start a waiting request, if the batch and the cache have room or another request must make way."""
        if (request := self._next_waiting()) is None or not self._may_prefill(request, room):
            return False
        if len(self.running) == self.max_batch and not self._make_way(request):
            return False
        table = self.pool.open(request.tokens if request.reuses_prefix else ())
        table.num_tokens = len(request.tokens)
        is_coming = self._next_page_is_coming(request, table)
        if is_coming or not self.pool.grow(table, request.slots):
            self.pool.close(table)
            return not is_coming and self._make_way(request)
        if self.pool.transient:
            self.pool.transient.want_checkpoints(table, self._resume_points(request.tokens, table))
        request.start(table)
        self.running.append(request)
        self.waiting.remove(request)
        return True

    def _resume_points(self, tokens: list[int], table: PageTable) -> list[int]:
        """Where later requests are likely to part from this one.

        That is where it has parted from an earlier one, after the system prompt, and before the header of the reply,
        since templates drop the reasoning of old turns.
        """
        ends = [index + 1 for index, token in enumerate(tokens) if token in self._turn_ends]
        lengths = [*ends[:1], max([len(tokens) - _HEADER_TOKENS, *ends[-1:]])]
        return [len(table.digests) * PAGE_SIZE, *(length - self.pool.lookahead for length in lengths)]

    def _next_waiting(self) -> Request | None:
        """Return the first waiting request among those whose groups have the fewest running."""
        while self.waiting and self.waiting[0].done:
            self.waiting.popleft()
        if not self.waiting:
            return None
        first, sizes = self.waiting[0], Counter(request.group for request in self.running)
        if not sizes[first.group] or first.group is self.waiting[-1].group:  # This spares a long queue the search.
            return first
        return min(
            (each for each in self.waiting.copy() if not each.done), key=lambda each: sizes[each.group], default=None
        )

    def _may_prefill(self, request: Request, room: int) -> bool:
        """Whether this step has prefill rows to spare, or the request is shorter than another group's backlog."""
        prefilling = self._prefilling()
        backlog = sum(other.num_pending_tokens for other in prefilling)
        overtakes = all(other.group is not request.group for other in prefilling) and len(request.tokens) < backlog
        return backlog < room or overtakes

    def _make_way(self, request: Request) -> bool:
        """Preempt a request of a group that has more than its share, or has had its turn. Returns whether any did."""
        sizes = Counter(other.group for other in self.running)
        if max(sizes.values(), default=0) > sizes[request.group] + 1:
            self._preempt(self._newest_of_largest_group())
            return True
        is_new = request.steps_running is None and not sizes[request.group]
        for other in self.running if is_new else ():
            if (other.steps_running or 0) > TURN_STEPS and other.is_decoding:
                self._preempt(other, at_end=True)
                return True
        return False

    def _newest_of_largest_group(self) -> Request:
        sizes = Counter(request.group for request in self.running)
        return max(reversed(self.running), key=lambda request: sizes[request.group])

    def _preempt(self, request: Request, *, at_end: bool = False) -> None:
        (self.waiting.append if at_end else self.waiting.appendleft)(request)
        self._evict(request)
        self.preemptions += 1

    def _next_page_is_coming(self, request: Request, table: PageTable) -> bool:
        """Whether a running request, such as a sample of the same prompt, will soon fill a page that this can use."""
        end = table.num_computed_tokens + PAGE_SIZE
        if not request.reuses_prefix or end >= len(request.tokens):
            return False
        key = request.tokens[: end + self.pool.lookahead]
        return any(other.table.num_computed_tokens < end and other.tokens[: len(key)] == key for other in self.running)

    def _evict(self, request: Request) -> None:
        self.pool.close(request.table)
        request.table = PageTable()
        self.running.remove(request)


def _share_prefill(requests: list[Request], room: int) -> dict[Request, int]:
    """Give half of the rows to the oldest prefill, so that it ends, and the rest to those nearest their end."""
    counts = {request: min(request.num_pending_tokens, room // 2) for request in requests[:1]}
    room -= sum(counts.values())
    for request in sorted(requests, key=lambda each: each.num_pending_tokens):
        if more := min(request.num_pending_tokens - counts.get(request, 0), room):
            counts[request], room = counts.get(request, 0) + more, room - more
    return counts
