"""Runs the engine on a thread of its own while any request is open, and hands its output to the event loop."""

import asyncio
import logging
import threading
from collections.abc import Sequence
from contextlib import suppress

from foredraft.engine.driver import Driver
from foredraft.engine.request import Request
from foredraft.results import Piece
from foredraft.server.errors import ApiError

Delivery = list[tuple[int, Piece | BaseException]]
"""The pieces or errors from one step, each with the index of its sample within the job."""


class Job:
    """The samples of one HTTP request. The engine never waits for its reader: pieces pile up here instead."""

    def __init__(self, requests: Sequence[Request]) -> None:
        self.requests = requests
        self._loop = asyncio.get_running_loop()
        self._deliveries: asyncio.Queue[Delivery] = asyncio.Queue()

    async def next(self, seconds: float) -> Delivery:
        """Wait at most this long for a piece, and return all that have arrived since the last call."""
        delivery: Delivery = []
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                delivery = await self._deliveries.get()
        while not self._deliveries.empty():
            delivery += self._deliveries.get_nowait()
        return delivery

    def deliver(self, delivery: Delivery) -> None:
        if delivery and not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._deliveries.put_nowait, delivery)


class Runner:
    """Owns the engine's thread. Its methods are called from the event loop."""

    def __init__(self, driver: Driver) -> None:
        self.failure: ApiError | None = None
        """The error that every request gets once the engine has died or has been closed."""
        self._driver = driver
        self._jobs: list[Job] = []
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._run, name="foredraft-engine", daemon=True)
        self._thread.start()

    def submit(self, job: Job) -> None:
        with self._changed:
            if self.failure:
                raise self.failure.with_traceback(None)
            self._jobs.append(job)
            self._driver.submit(job.requests)
            self._changed.notify()

    def cancel(self, job: Job) -> None:
        """End a job's requests. The engine's thread frees their pages by the end of its next step."""
        for request in job.requests:
            request.done = True

    def close(self) -> None:
        self._fail(ApiError(503, "The server is shutting down; send the request again."))
        self._thread.join()

    def _run(self) -> None:
        try:
            while jobs := self._wait():
                ended = {job for job in jobs if all(request.done for request in job.requests)}
                self._driver.step()
                for job in jobs:
                    job.deliver(_collect(job.requests))
                with self._changed:
                    self._jobs = [job for job in self._jobs if job not in ended]
        except BaseException:
            logging.getLogger("uvicorn.error").exception("The engine has died")
            self._fail(ApiError(503, "The engine has died, and the server must be restarted; its log says why."))

    def _wait(self) -> list[Job]:
        with self._changed:
            self._changed.wait_for(lambda: self._jobs or self.failure)
            return [] if self.failure else list(self._jobs)

    def _fail(self, failure: ApiError) -> None:
        with self._changed:
            self.failure = self.failure or failure
            jobs, self._jobs = self._jobs, []
            self._changed.notify()
        for job in jobs:
            job.deliver([(0, failure)])


def _collect(requests: Sequence[Request]) -> Delivery:
    delivery: Delivery = []
    for index, request in enumerate(requests):
        while request.outbox:
            delivery.append((index, request.outbox.popleft()))
    return delivery
