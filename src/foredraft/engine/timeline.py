"""When the target and the drafter were at work."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Literal, NamedTuple

from foredraft.engine.request import Request

LaneName = Literal["target", "drafter"]
SpanName = Literal["verify", "prompt", "draft"]


class Span(NamedTuple):
    lane: LaneName
    name: SpanName
    """Work that read any part of a prompt is named for that."""
    step: int
    requests: tuple[int, ...]
    """Their serial numbers."""
    start: float
    end: float


class Timeline:
    """Keeps nothing until it is started."""

    def __init__(self) -> None:
        self.step = 0
        self._spans: list[Span] | None = None

    def start(self) -> list[Span]:
        self._spans = []
        return self._spans

    @contextmanager
    def span(self, lane: LaneName, name: SpanName, requests: Iterable[Request]) -> Iterator[None]:
        step, start = self.step, time.perf_counter()
        yield
        if self._spans is not None:
            serials = tuple(request.serial for request in requests)
            self._spans.append(Span(lane, name, step, serials, start, time.perf_counter()))
