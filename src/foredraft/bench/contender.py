"""What a contender does, and the load generator that times local methods and peers alike."""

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
    """A working contender will not take this request, usually because it is too long."""


@dataclass(frozen=True)
class Sampling:
    """The sampling settings of a request. All others are neutral, whatever a model or a server defaults to."""

    max_tokens: int
    temperature: float
    seed: int


@dataclass(frozen=True, kw_only=True)
class Reply:
    """The timings and counts of one request, as its sender saw them. Times are in seconds."""

    sent: float
    arrivals: list[float]
    """The time at which each token arrived, including the token that ended the reply."""
    text: str
    prompt_tokens: int
    cached_tokens: int = 0
    steps: int | None = None
    """The target's forward passes after prefill. This and the draft counts are None if a peer does not report them."""
    drafted: int | None = None
    accepted: int | None = None
    drafted_by_position: list[int] = field(default_factory=list)
    accepted_by_position: list[int] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Memory:
    """A contender's peak resident memory, its weights and its largest KV cache so far, in bytes."""

    peak: int
    weights: int
    cache: int


@dataclass(frozen=True)
class Attempt:
    """One contender's replies to one group of prompts."""

    replies: list[list[Reply]]
    """Indexed by prompt and then by turn. Times count from the start of the attempt."""
    memory: Memory | None = None
    spans: list[Span] = field(default_factory=list)
    """A local method's timeline, if one was asked for. Times count from its first span."""
    failure: str | None = None
    """How a local method's drafter has failed, if it has."""


class Contender(Protocol):
    """A method or a server that the benchmark can time."""

    name: str
    description: dict[str, object]

    def refusals(self, prompts: Sequence[Prompt], max_tokens: int) -> dict[int, str]:
        """Return the index of each prompt that this contender cannot take, with the reason."""

    def attempt(self, prompts: Sequence[Prompt], delays: Sequence[float], sampling: Sampling) -> Attempt:
        """Answer each prompt after its delay in seconds, with nothing cached from earlier attempts."""


Ask = Callable[[list[Message], Sampling, bool], Reply]
"""Sends a conversation and waits for the reply. The flag is true for a later turn, which may use the prefix cache."""


def arrival_delays(count: int, rate: float | None, seed: int) -> list[float]:
    """Return the times of a Poisson process with `rate` arrivals a second, the first at 0. Without a rate all are 0."""
    generator = random.Random(seed)
    return list(accumulate((generator.expovariate(rate) if rate else 0.0 for _ in range(count - 1)), initial=0.0))


def play(ask: Ask, prompts: Sequence[Prompt], delays: Sequence[float], sampling: Sampling) -> list[list[Reply]]:
    """Send each prompt after its delay, with its own seed. A later turn is sent when the one before is answered."""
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

    # Daemon threads, unlike an executor's threads, do not make Ctrl-C wait for the replies.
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
