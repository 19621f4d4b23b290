"""Plays conversations against a contender. Local methods and peers share this code, and so a clock."""

import random
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Protocol

from foredraft.data.prompts import Message, Prompt
from foredraft.engine.timeline import Span
from foredraft.errors import ForedraftError

clock = time.perf_counter


class RefusedError(ForedraftError):
    """A contender is in good order but will not take this request, usually for its length."""


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """Every other sampling setting is neutral, whatever a model or a server would default to."""

    max_tokens: int
    temperature: float
    seed: int


@dataclass(frozen=True, kw_only=True)
class Reply:
    """One request, as its sender saw it. Times are in seconds."""

    sent: float
    arrivals: list[float]
    """When each token came, the one that ended the reply included."""
    text: str
    prompt_tokens: int
    cached_tokens: int = 0
    steps: int | None = None
    """Target passes after the prompt. This and the draft counts are None if a peer does not tell."""
    drafted: int | None = None
    accepted: int | None = None
    drafted_by_position: list[int] = field(default_factory=list)
    accepted_by_position: list[int] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Memory:
    """Bytes, over the life of a contender's process so far."""

    peak: int
    weights: int
    cache: int


@dataclass(frozen=True)
class Attempt:
    """One contender's go at one group of prompts."""

    replies: list[list[Reply]]
    """By prompt, then by turn. Times count from the start of the attempt."""
    memory: Memory | None = None
    spans: list[Span] = field(default_factory=list)
    """A local method's timeline, if one was asked for. Times count from its first span."""


class Contender(Protocol):
    name: str
    description: dict[str, object]

    def refusals(self, prompts: Sequence[Prompt], max_tokens: int) -> dict[int, str]:
        """The prompts that it cannot take, by index, with the reasons."""

    def attempt(self, prompts: Sequence[Prompt], delays: Sequence[float], sampling: Sampling) -> Attempt:
        """Answers each prompt after its delay in seconds, with nothing cached from earlier attempts."""


Ask = Callable[[list[Message], Sampling, bool], Reply]
"""Sends a conversation. The flag says that it continues one sent before."""


def arrival_delays(count: int, rate: float | None, seed: int) -> list[float]:
    """A Poisson process with `rate` arrivals a second, from its first arrival. Without a rate all come together."""
    generator = random.Random(seed)
    return list(accumulate((generator.expovariate(rate) if rate else 0.0 for _ in range(count - 1)), initial=0.0))


def play(ask: Ask, prompts: Sequence[Prompt], delays: Sequence[float], sampling: Sampling) -> list[list[Reply]]:
    """Starts each prompt after its delay, with its own seed. A turn follows as soon as the last is answered."""
    conversations: list[list[Reply]] = [[] for _ in prompts]
    failures: list[Exception] = []
    gate, failed = threading.Barrier(len(prompts)), threading.Event()

    def converse(slot: int) -> None:
        replies, own = conversations[slot], replace(sampling, seed=sampling.seed + slot)
        gate.wait()
        if failed.wait(delays[slot]):
            return
        try:
            for _ in prompts[slot].turns:
                replies.append(ask(prompts[slot].conversation([reply.text for reply in replies]), own, bool(replies)))
        except Exception as error:
            failures.append(error)
            failed.set()

    # Daemons, unlike an executor's threads, do not make Ctrl-C wait for the replies.
    threads = [threading.Thread(target=converse, args=(slot,), daemon=True) for slot in range(len(prompts))]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    if failures:
        raise min(failures, key=lambda error: isinstance(error, RefusedError))  # A fault outranks a refusal.
    start = min(replies[0].sent for replies in conversations)
    return [[_since(start, reply) for reply in replies] for replies in conversations]


def _since(start: float, reply: Reply) -> Reply:
    arrivals = [round(arrival - start, 6) for arrival in reply.arrivals]
    return replace(reply, sent=round(reply.sent - start, 6), arrivals=arrivals)
