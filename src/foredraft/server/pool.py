"""Loads each model when it is asked for, and unloads it when it has been idle for a while or its room is needed."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Coroutine, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from foredraft.server.errors import ApiError
from foredraft.server.log import log
from foredraft.server.settings import ServerSettings
from foredraft.server.worker import Worker

PATIENCE_SECONDS = 10.0
"""A load waits so long for some model to be idle. Then the least recently used one gets no new requests."""
_QUIET_SECONDS = 1.0  # The next worker is started only after so long without a request, which it would slow down.


@dataclass(eq=False)
class Slot:
    """One model, from the first request for it until its process has ended."""

    name: str
    keep_alive: float
    loading: asyncio.Task[Worker] = field(init=False)
    requests: int = 0
    """The open ones, which include those that wait for the load."""
    used: float = 0.0
    timer: asyncio.TimerHandle | None = None

    @property
    def expires(self) -> float:
        return (time.time() if self.requests else self.used) + self.keep_alive


class Pool:
    """Each model has a process, so a load holds up no other model's requests. Models load one at a time."""

    def __init__(self, command: Sequence[str], arguments: Sequence[str], settings: ServerSettings) -> None:
        """`command` starts a worker, which is given the `arguments` of `foredraft serve`."""
        self.loaded: dict[Slot, Worker] = {}
        self._command, self._arguments, self._settings = command, arguments, settings
        self._slots: dict[str, Slot] = {}  # where new requests go
        self._workers: set[Worker] = set()
        self._spare: asyncio.Task[Worker] | None = None
        self._spare_timer: asyncio.TimerHandle | None = None
        self._tasks: set[asyncio.Task[Any]] = set()
        self._one_load = asyncio.Lock()
        self._changed = asyncio.Event()
        self._is_closed = False

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        self._start_spare()
        try:
            yield
        finally:
            self.close()
            await asyncio.gather(*(worker.stop() for worker in self._workers))
            await asyncio.gather(*self._tasks, return_exceptions=True)

    @asynccontextmanager
    async def use(self, name: str, keep_alive: float | None) -> AsyncIterator[Worker]:
        """The model stays loaded while the context lasts, and then for `keep_alive` seconds or as long as before."""
        if not (slot := self._slots.get(name)):
            slot = self._slots[name] = Slot(name, self._settings.keep_alive)
            slot.loading = self._begin(self._load(slot))
        if slot not in self.loaded and slot.requests > self._settings.max_queue:
            message = "Too many requests are waiting for this model to load; try again shortly."
            raise ApiError(429, message, code="queue_full", headers={"Retry-After": "1"})
        slot.requests += 1
        slot.keep_alive = slot.keep_alive if keep_alive is None else keep_alive
        try:
            yield await asyncio.shield(slot.loading)
        finally:
            slot.requests -= 1
            self._rest(slot)

    def is_wanted(self, name: str) -> bool:
        """Whether the model is loaded, or is being loaded."""
        return name in self._slots

    def retire(self, name: str) -> None:
        """Unload a model once its open requests have ended. New ones load it again."""
        if slot := self._slots.pop(name, None):
            self._rest(slot)

    def discard(self, worker: Worker) -> None:
        """End a worker that no longer answers, with its open requests."""
        for slot in [slot for slot, own in self.loaded.items() if own is worker]:
            self._forget(slot)
            self._begin(worker.stop())

    async def describe(self, names: Sequence[str]) -> dict[str, Any]:
        """The card of each of these models that can run. A worker reads them, which keeps this process small."""
        worker = await self._take_worker()
        try:
            return dict((await worker.ask(describe=names))["cards"])
        finally:
            self._begin(self._stop(worker))
            self._start_spare_soon()

    def trouble(self) -> None:
        """As `Runner.trouble`. A worker that is stuck is replaced, so the pool itself has none."""

    def close(self) -> None:
        self._is_closed = True
        for worker in self._workers:
            worker.dismiss()

    async def _load(self, slot: Slot) -> Worker:
        worker = None
        try:
            async with self._one_load:
                if not slot.requests:
                    raise ApiError(503, "Nobody is waiting for this model any more.")
                while len(self.loaded) >= self._settings.max_models:
                    await self._make_room()
                started, worker = time.perf_counter(), await self._take_worker()
                log(f"Loading {slot.name}")
                while not await worker.load(slot.name, self._arguments, self._promised_bytes()):
                    await self._make_room()
                self.loaded[slot] = worker
        except Exception:
            self._forget(slot)
            if worker:
                await self._stop(worker)
            raise
        seconds, context = time.perf_counter() - started, worker.facts["max_model_len"]
        log(f"Loaded {slot.name} in {seconds:.1f} s, with a context of {context} tokens")
        self._begin(self._watch(slot, worker))
        self._rest(slot)
        return worker

    def _promised_bytes(self) -> int | None:
        return sum(worker.promised_bytes for worker in self.loaded.values()) if self.loaded else None

    async def _make_room(self) -> None:
        """Wait until one model fewer is loaded."""
        count, deadline = len(self.loaded), time.monotonic() + PATIENCE_SECONDS
        while self.loaded and len(self.loaded) >= count:
            oldest = min(self.loaded, key=lambda each: (each.requests > 0, self._is_current(each), each.used))
            if self._is_current(oldest) and (not oldest.requests or time.monotonic() > deadline):
                self.retire(oldest.name)
            self._changed.clear()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), PATIENCE_SECONDS)

    def _rest(self, slot: Slot) -> None:
        """Note that a model has just been used, and arrange for its end if nothing else uses it."""
        slot.used = time.time()
        if slot.timer:
            slot.timer.cancel()
        if not slot.requests and slot in self.loaded:
            seconds = slot.keep_alive if self._is_current(slot) else 0
            if seconds < math.inf:
                slot.timer = asyncio.get_running_loop().call_later(seconds, self._expire, slot)
        self._changed.set()
        self._start_spare_soon()

    def _expire(self, slot: Slot) -> None:
        if not slot.requests and (worker := self.loaded.get(slot)):
            self._forget(slot)
            self._begin(worker.stop())

    async def _watch(self, slot: Slot, worker: Worker) -> None:
        status, was_expected = await worker.process.wait(), not self._is_current(slot) or self._is_closed
        self._forget(slot)
        await self._stop(worker)
        del self.loaded[slot]
        log(f"Unloaded {slot.name}" if was_expected else f"The process of {slot.name} ended with status {status}")
        self._changed.set()

    def _is_current(self, slot: Slot) -> bool:
        return self._slots.get(slot.name) is slot

    def _forget(self, slot: Slot) -> None:
        if self._is_current(slot):
            del self._slots[slot.name]

    async def _take_worker(self) -> Worker:
        spare, self._spare = self._spare, None
        if spare and (worker := await spare):
            if worker.process.returncode is None:
                return worker
            await self._stop(worker)
        return await self._start_worker()

    async def _start_worker(self) -> Worker:
        if self._is_closed:
            raise ApiError(503, "The server is shutting down; send the request again.")
        self._workers.add(worker := await Worker.start(self._command))
        if self._is_closed:
            worker.dismiss()
        return worker

    async def _stop(self, worker: Worker) -> None:
        await worker.stop()
        self._workers.discard(worker)

    def _start_spare_soon(self) -> None:
        if self._spare_timer:
            self._spare_timer.cancel()
        self._spare_timer = asyncio.get_running_loop().call_later(_QUIET_SECONDS, self._start_spare)

    def _start_spare(self) -> None:
        if not (self._spare or self._is_closed or any(slot.requests for slot in (*self._slots.values(), *self.loaded))):
            self._spare = self._begin(self._start_worker())

    def _begin(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        """Run a task that no client's leaving can cancel. Its error matters only to whoever still waits for it."""
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda done: done.cancelled() or done.exception())
        return task
