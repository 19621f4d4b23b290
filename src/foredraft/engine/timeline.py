"""Records when the target and the drafter were running, for the benchmark's timelines."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Literal, NamedTuple

from foredraft.engine.request import Request

ModelRole = Literal["target", "drafter"]
SpanName = Literal["verify", "prompt", "draft"]


class Span(NamedTuple):
    """One stretch of work by one model. Benchmark folders store these fields."""

    lane: ModelRole
    """The model that did the work."""
    name: SpanName
    """Work that includes any prefill is named "prompt"."""
    step: int
    requests: tuple[int, ...]
    """The serial numbers of the requests that took part."""
    start: float
    end: float


class Timeline:
    """Counts the steps. It records spans only after `start` has been called."""

    def __init__(self) -> None:
        self.step = 0
        self._spans: list[Span] | None = None

    def start(self) -> list[Span]:
        self._spans = []
        return self._spans

    @contextmanager
    def span(self, lane: ModelRole, name: SpanName, requests: Iterable[Request]) -> Iterator[None]:
        step, start = self.step, time.perf_counter()
        yield
        self.record(lane, name, step, requests, start)

    def record(self, lane: ModelRole, name: SpanName, step: int, requests: Iterable[Request], start: float) -> None:
        """Add a span that ends now."""
        if self._spans is not None:
            serials = tuple(request.serial for request in requests)
            self._spans.append(Span(lane, name, step, serials, start, time.perf_counter()))
