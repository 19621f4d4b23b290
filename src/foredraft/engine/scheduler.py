"""Continuous batching with chunked prefill: which requests run in a step, and which are preempted for lack of cache."""

from collections import deque

from foredraft.cache.pages import PagePool, PageTable
from foredraft.engine.request import Request
from foredraft.ops.rows import PAGE_SIZE

# The most prompt tokens in one pass. There are fewer while other requests decode, since those wait for the whole pass.
PREFILL_ROWS = 256
PREFILL_ROWS_WHILE_DECODING = 64
# The most `Request.fixed_draft_rows` in one pass, which bounds the memory for logits. The first request may exceed it.
FIXED_DRAFT_ROWS = 1024


class Scheduler:
    """First come, first served. The newest request is preempted first, and recomputes its KV cache later."""

    def __init__(self, pages: int, max_batch: int, lookahead: int = 0) -> None:
        self.pool = PagePool(pages, lookahead)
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
        decoding = any(request.num_pending_tokens == 1 for request in self.running)
        room = PREFILL_ROWS_WHILE_DECODING if decoding else PREFILL_ROWS
        plan, fixed_rows = {}, 0
        for request in self.running:
            if request.num_pending_tokens == 1:
                rows = request.fixed_draft_rows
                if not (rows and fixed_rows) or fixed_rows + rows <= FIXED_DRAFT_ROWS:
                    plan[request], fixed_rows = 1, fixed_rows + rows
            elif room:
                plan[request] = min(request.num_pending_tokens, room)
                room -= plan[request]
        while room and not preempted and (admitted := self._admit()):
            plan[admitted] = min(admitted.num_pending_tokens, room)
            room -= plan[admitted]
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
        self.pool = PagePool(self.pool.size, self.pool.lookahead)
        survivors = [request for request in self.running if not request.done and request not in tuple(self.waiting)]
        self.running = []
        self.waiting.extendleft(reversed(survivors))

    def _reserve(self) -> bool:
        """Give each running request the slots that it needs. Returns whether that took a preemption."""
        before = self.preemptions
        index = 0
        while index < len(self.running):
            request = self.running[index]
            if self.pool.grow(request.table, request.slots):
                index += 1
            else:
                self.waiting.appendleft(self.running[-1])
                self._evict(self.running[-1])
                self.preemptions += 1
        return self.preemptions > before

    def _admit(self) -> Request | None:
        """Start the first waiting request, if the batch and the cache have room for it."""
        while self.waiting and self.waiting[0].done:
            self.waiting.popleft()
        if not self.waiting or len(self.running) == self.max_batch:
            return None
        request = self.waiting[0]
        table = self.pool.open(request.tokens if request.reuses_prefix else ())
        if self._next_page_is_coming(request, table) or not self.pool.grow(table, request.slots):
            self.pool.shrink(table, 0)
            return None
        request.start(table)
        self.running.append(request)
        self.waiting.popleft()
        return request

    def _next_page_is_coming(self, request: Request, table: PageTable) -> bool:
        """Whether a running request, such as a sample of the same prompt, will soon fill a page that this can use."""
        end = table.num_computed_tokens + PAGE_SIZE
        if not request.reuses_prefix or end >= len(request.tokens):
            return False
        key = request.tokens[: end + self.pool.lookahead]
        return any(other.table.num_computed_tokens < end and other.tokens[: len(key)] == key for other in self.running)

    def _evict(self, request: Request) -> None:
        self.pool.shrink(request.table, 0)
        request.table = PageTable()
        self.running.remove(request)
