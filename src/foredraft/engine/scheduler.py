"""Which requests run in a step, how much of each is read, and who gives way when the cache is full."""

from collections import deque

from foredraft.cache.pages import PagePool, PageTable
from foredraft.engine.request import Request
from foredraft.ops.rows import PAGE_SIZE

# Prompt rows in one pass. There are fewer while replies are under way, since those wait for the whole pass.
PROMPT_ROWS = 256
PROMPT_ROWS_BESIDE_REPLIES = 64
PARTICLE_ROWS = 1024  # each has logits. Requests beyond these wait for the earlier ones, unless they are first.


class Scheduler:
    """First come, first served. The newest request is preempted first, and later reads its tokens again."""

    def __init__(self, pages: int, max_batch: int) -> None:
        self.pool = PagePool(pages)
        self.waiting: deque[Request] = deque()
        """Any thread may append to this."""
        self.running: list[Request] = []
        self.preemptions = 0
        self.max_batch = max_batch

    @property
    def load(self) -> int:
        """How many requests will be replying once the prompts that are in hand have been read."""
        return min(self.max_batch, len(self.running) + len(self.waiting))

    def schedule(self) -> dict[Request, int]:
        """How many tokens of each request the target is to read. All of them have their slots."""
        self.sweep()
        preempted = self._reserve()
        replying = any(request.unread == 1 for request in self.running)
        room = PROMPT_ROWS_BESIDE_REPLIES if replying else PROMPT_ROWS
        plan, particle_rows = {}, 0
        for request in self.running:
            if request.unread == 1:
                rows = request.round_rows
                if not (rows and particle_rows) or particle_rows + rows <= PARTICLE_ROWS:
                    plan[request], particle_rows = 1, particle_rows + rows
            elif room:
                plan[request] = min(request.unread, room)
                room -= plan[request]
        while room and not preempted and (admitted := self._admit()):
            plan[admitted] = min(admitted.unread, room)
            room -= plan[admitted]
        return {request: count for request, count in plan.items() if request.ready or not request.replying} or plan

    def sweep(self) -> None:
        """Free the pages of requests that are done."""
        for request in [request for request in self.running if request.done]:
            self._evict(request)

    def restart(self) -> None:
        """Start afresh after a step was broken off, when the page counts cannot be trusted."""
        self.pool = PagePool(self.pool.size)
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
        """Whether a running request is about to fill a page that this one could share, as its own samples do."""
        end = table.num_computed_tokens + PAGE_SIZE
        if not request.reuses_prefix or end >= len(request.tokens):
            return False
        return any(
            other.table.num_computed_tokens < end and other.tokens[:end] == request.tokens[:end]
            for other in self.running
        )

    def _evict(self, request: Request) -> None:
        self.pool.shrink(request.table, 0)
        request.table = PageTable()
        self.running.remove(request)
