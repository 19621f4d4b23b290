"""Has the engine step while any request is open, and hands its output to the event loop."""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from foredraft.engine.driver import Driver
from foredraft.engine.request import Request
from foredraft.results import Piece
from foredraft.server import settings as limits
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
        if delivery:
            with suppress(RuntimeError):  # The event loop has closed.
                self._loop.call_soon_threadsafe(self._deliveries.put_nowait, delivery)

    def hand_over(self) -> bool:
        """Deliver what the last step made, and return whether every sample has ended."""
        has_ended = all(request.done for request in self.requests)
        self.deliver(_collect(self.requests))
        return has_ended


class Runner:
    """The open jobs. None of its methods waits for the engine, so one that is stuck cannot hold up the event loop."""

    def __init__(self, driver: Driver) -> None:
        self.failure: ApiError | None = None
        """The error that every request gets once the engine has died or has been closed."""
        self._driver = driver
        self._jobs: set[Job] = set()

    def trouble(self, patience: float = 1) -> ApiError | None:
        """The engine's failure, or an error if it has finished no pass in `patience` times `STUCK_SECONDS`."""
        if not self.failure and (seconds := self._driver.stalled_seconds) > patience * limits.STUCK_SECONDS:
            return ApiError(503, f"The engine has made no progress for {seconds:.0f} s; restart the server.")
        return self.failure

    def submit(self, job: Job) -> None:
        self._jobs.add(job)  # This comes first, so that a failure on the engine's thread cannot miss the job.
        if self.failure:
            self._jobs.discard(job)
            raise self.failure.with_traceback(None)
        self._driver.submit(job.requests)
        self._driver.drive(job.hand_over, partial(self._end, job))

    def cancel(self, job: Job) -> None:
        """End a job's requests. The engine frees their pages by the end of its step."""
        self._driver.cancel(job.requests)

    def close(self) -> None:
        self._fail(ApiError(503, "The server is shutting down; send the request again."))

    def _end(self, job: Job, error: BaseException | None) -> None:
        if error and not self.failure:
            logging.getLogger("uvicorn.error").error("The engine has died", exc_info=error)
            self._fail(ApiError(503, "The engine has died, and the server must be restarted; its log says why."))
        self._jobs.discard(job)

    def _fail(self, failure: ApiError) -> None:
        self.failure = self.failure or failure
        for job in self._jobs.copy():
            self.cancel(job)
            job.deliver([(0, failure)])


def _collect(requests: Sequence[Request]) -> Delivery:
    delivery: Delivery = []
    for index, request in enumerate(requests):
        while request.outbox:
            delivery.append((index, request.outbox.popleft()))
    return delivery
