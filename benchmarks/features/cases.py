"""What a case is, what all cases share, and how a case is timed."""

import resource
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

from foredraft import LLM


class Timing(NamedTuple):
    """Seconds, or ratios of them. A case may lack either."""

    first_token: float | None = None
    per_token: float | None = None


@dataclass(frozen=True)
class Case:
    feature: str
    size: str
    interface: str
    measure: Callable[[], tuple[Timing, Timing]]
    """Times the feature, and then its baseline."""
    warms_up: bool = True
    """Whether it needs a first round that is not counted."""

    @property
    def name(self) -> str:
        return f"{self.feature}/{self.size}/{self.interface}"


class Measured(NamedTuple):
    case: Case
    seconds: Timing
    ratios: Timing

    @property
    def worst(self) -> float:
        return max(ratio for ratio in self.ratios if ratio is not None)


@dataclass
class Setup:
    """The inputs of a sweep. Models and servers are started when a case first needs them."""

    settings: dict[str, Any]
    """The arguments of `LLM`."""
    texts: Sequence[str]
    scale: float
    clock: Callable[[], float]
    folder: Path
    stack: ExitStack

    @cached_property
    def llm(self) -> LLM:
        return self.stack.enter_context(LLM(**self.settings))

    @cached_property
    def _words(self) -> list[str]:
        return " ".join(self.texts).split()

    def scaled(self, count: int) -> int:
        return max(2, round(count * self.scale))

    def text(self, words: int, start: int = 0) -> str:
        """So many words of the prompts."""
        start %= len(self._words)
        return " ".join(islice(cycle(self._words), start, start + words))

    def seconds(self, work: Callable[[], object]) -> float:
        started = self.clock()
        work()
        return self.clock() - started

    def time_reply(self, reply: Callable[[int], int], tokens: int) -> Timing:
        """`reply(max_tokens)` returns how many tokens it made. A reply of one token gives the time to the first."""
        counts: list[int] = []
        first, whole = (self.seconds(lambda most=most: counts.append(reply(most))) for most in (1, tokens))
        return Timing(first, (whole - first) / (counts[1] - counts[0]) if counts[1] > counts[0] else None)


def cpu_time() -> float:
    """The processor time of this process, and of its children that have ended."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def run(case: Case, seconds: float) -> Measured:
    """The feature and its baseline take turns for so many seconds, or once. Each figure is a median over the rounds."""
    if case.warms_up:
        case.measure()
    pairs, deadline = [], time.monotonic() + seconds
    while not pairs or time.monotonic() < deadline:
        pairs.append(case.measure())
    ratios = [[own and plain and own / plain for own, plain in zip(*pair, strict=True)] for pair in pairs]
    return Measured(case, _medians([own for own, _ in pairs]), _medians(ratios))


def _medians(timings: Sequence[Sequence[float | None]]) -> Timing:
    columns = ([value for value in column if value is not None] for column in zip(*timings, strict=True))
    return Timing(*(statistics.median(column) if column else None for column in columns))
