"""The process that holds one local contender. `foredraft.bench.local` is the other end."""

import json
import os
import queue
import resource
import sys
import threading
from pathlib import Path
from typing import Any

import foredraft
from foredraft.bench.codec import from_json, to_json
from foredraft.bench.contender import Attempt, Memory, RefusedError, Reply, Sampling, clock, play
from foredraft.bench.settings import NEUTRAL_SAMPLING, MethodSpec
from foredraft.data.prompts import Message, Prompt
from foredraft.engine.timeline import Span
from foredraft.errors import ForedraftError
from foredraft.params import DEFAULT_MAX_BATCH, LARGEST_MAX_BATCH
from foredraft.runtime.core import Runtime, RuntimeConfig

_DESCRIPTION = (
    "model",
    "method",
    "draft",
    "overlap",
    "backend",
    "draft_device",
    "threads",
    "draft_threads",
    "max_batch",
)


class _Worker:
    """Each public method is a call that the parent can make, and takes parsed JSON."""

    def load(self, spec_json: Any, concurrency: int, timeline: bool) -> dict[str, object]:
        spec = from_json(MethodSpec, spec_json)
        options = {"max_batch": min(max(concurrency, DEFAULT_MAX_BATCH), LARGEST_MAX_BATCH), **spec.llm_arguments()}
        self._runtime, self._smc = Runtime(RuntimeConfig(**options)), spec.smc()
        self._timeline = timeline
        facts = options | self._runtime.describe()
        pass_bytes = self._runtime.engine.target.weights.pass_bytes
        return {key: facts[key] for key in _DESCRIPTION if key in facts} | {"pass_bytes": pass_bytes}

    def refusals(self, prompts: Any, max_tokens: int) -> list[tuple[int, str]]:
        refused = []
        for index, prompt in enumerate(from_json(list[Prompt], prompts)):
            earlier = len(prompt.turns) - 1
            try:
                ids = self._runtime.encode(prompt.conversation([""] * earlier))
                self._runtime.encode(ids + ids[-1:] * earlier * max_tokens)  # with room for the earlier replies
            except ForedraftError as error:
                refused.append((index, str(error)))
        return refused

    def attempt(self, prompts: Any, delays: list[float], sampling: Any) -> Attempt:
        self._runtime.reset_prefix_cache()
        spans = self._runtime.start_timeline() if self._timeline else []
        replies = play(self._ask, from_json(list[Prompt], prompts), delays, from_json(Sampling, sampling))
        sizes = self._runtime.describe()
        memory = Memory(peak=_peak_bytes(), weights=sizes["weight_bytes"], cache=sizes["cache_bytes"])
        return Attempt(replies, memory, _from_zero(spans))

    def _ask(self, messages: list[Message], sampling: Sampling, continues: bool) -> Reply:
        params = foredraft.SamplingParams(**vars(sampling), **NEUTRAL_SAMPLING, smc=self._smc)
        arrivals: list[float] = []
        sent = clock()
        try:
            pieces = self._runtime.stream_tokens(
                self._runtime.encode(messages), params, continues=False, reuses_prefix=continues
            )
        except ForedraftError as error:
            raise RefusedError(str(error)) from None
        for piece in pieces:
            arrivals += [clock()] * len(piece.token_ids)
        assert piece.result
        stats = piece.result.stats
        return Reply(
            sent=sent,
            arrivals=arrivals,
            text=piece.result.text,
            prompt_tokens=stats.prompt_tokens,
            cached_tokens=stats.cached_tokens,
            steps=stats.steps,
            drafted=stats.drafted,
            accepted=stats.accepted,
            drafted_by_position=stats.drafted_by_position,
            accepted_by_position=stats.accepted_by_position,
        )


def _from_zero(spans: list[Span]) -> list[Span]:
    zero = min((span.start for span in spans), default=0.0)
    return [span._replace(start=round(span.start - zero, 6), end=round(span.end - zero, 6)) for span in spans]


def _peak_bytes() -> int:
    """The most memory that this process has had resident. Linux's `ru_maxrss` would count the parent's too."""
    status = Path("/proc/self/status")
    for line in status.read_text().splitlines() if status.exists() else ():
        if line.startswith("VmHWM:"):
            return int(line.split()[1]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _listen(calls: queue.SimpleQueue[bytes]) -> None:
    """The input closes when the parent ends, however it ends, and this process follows whatever it is doing."""
    with open(os.dup(sys.stdin.fileno()), "rb") as source:
        for line in source:
            calls.put(line)
    os._exit(0)


def _serve() -> None:
    calls: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(calls,), daemon=True).start()
    worker = _Worker()
    with open(os.dup(sys.stdout.fileno()), "w", encoding="ascii") as answers:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # What a library prints must not pass for an answer.
        while True:
            name, *arguments = json.loads(calls.get())
            try:
                answer = {"value": getattr(worker, name)(*arguments)}
            except ForedraftError as error:
                answer = {"error": str(error), "refused": isinstance(error, RefusedError)}
            print(to_json(answer), file=answers, flush=True)


if __name__ == "__main__":
    _serve()
