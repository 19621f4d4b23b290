"""A contender that is one of foredraft's own methods. The benchmark runs each in a `Worker`."""

import re
import resource
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from foredraft.bench.contender import Attempt, Memory, RefusedError, Reply, Sampling, clock, play
from foredraft.bench.settings import NEUTRAL_SAMPLING, MethodSpec
from foredraft.data.prompts import Message, Prompt
from foredraft.drafters.loading.kinds import open_drafter
from foredraft.drafters.loading.protocol import Target
from foredraft.errors import ForedraftError
from foredraft.methods import METHODS, find_method
from foredraft.models.partners import find_partner
from foredraft.models.source import ModelSource
from foredraft.ops.cpu.backend import CpuBackend
from foredraft.params import DEFAULT_MAX_BATCH, LARGEST_MAX_BATCH, SamplingParams, check_quantize
from foredraft.runtime.config import RuntimeConfig
from foredraft.runtime.core import Runtime
from foredraft.runtime.devices import has_nvidia_driver
from foredraft.runtime.identity import Identity, file_digest, identify, model_digest
from foredraft.runtime.memory import available_bytes

_PROCESS_BYTES = 500e6  # An allowance for all but the weights: Python, its libraries, a tokenizer and a KV cache.
_DESCRIBED = ("model", "method", "draft", "overlap", "backend", "draft_device", "threads", "draft_threads", "max_batch")


class LocalMethod:
    """Loads the model of one method, and answers the calls of `Contender` with it."""

    def __init__(self, spec: MethodSpec, concurrency: int, timeline: bool) -> None:
        options = {"max_batch": min(max(concurrency, DEFAULT_MAX_BATCH), LARGEST_MAX_BATCH), **spec.llm_arguments()}
        self._runtime, self._smc, self._timeline = Runtime(RuntimeConfig(**options)), spec.smc(), timeline
        facts = options | self._runtime.describe()
        self.description = {key: facts[key] for key in _DESCRIBED if key in facts}
        self.description["pass_bytes"] = self._runtime.engine.target.weights.pass_bytes

    def refusals(self, prompts: Sequence[Prompt], max_tokens: int) -> dict[int, str]:
        refused = {}
        for index, prompt in enumerate(prompts):
            earlier = len(prompt.turns) - 1
            try:
                ids = self._runtime.encode(prompt.conversation([""] * earlier))
                self._runtime.encode(ids + ids[-1:] * earlier * max_tokens)  # The earlier replies must fit too.
            except ForedraftError as error:
                refused[index] = str(error)
        return refused

    def attempt(self, prompts: Sequence[Prompt], delays: Sequence[float], sampling: Sampling) -> Attempt:
        self._runtime.reset_prefix_cache()
        spans = self._runtime.start_timeline() if self._timeline else []
        replies = play(self._ask, prompts, delays, sampling)
        sizes = self._runtime.describe()
        zero = min((span.start for span in spans), default=0.0)
        spans = [span._replace(start=round(span.start - zero, 6), end=round(span.end - zero, 6)) for span in spans]
        memory = Memory(peak=_peak(), weights=sizes["weight_bytes"], cache=sizes["cache_bytes"])
        return Attempt(replies, memory, spans, self._runtime.engine.drafting.failures.first)

    def _ask(self, messages: list[Message], sampling: Sampling, later_turn: bool) -> Reply:
        params = SamplingParams(**vars(sampling), **NEUTRAL_SAMPLING, smc=self._smc)
        arrivals: list[float] = []
        sent = clock()
        try:
            prompt = self._runtime.encode(messages)
            pieces = self._runtime.stream_tokens(prompt, params, continues=False, reuses_prefix=later_turn)
        except ForedraftError as error:
            raise RefusedError(str(error)) from None
        for piece in pieces:
            arrivals += [clock()] * len(piece.token_ids)
        assert piece.result
        counts = {name: value for name, value in asdict(piece.result.stats).items() if name in Reply.__annotations__}
        return Reply(sent=sent, arrivals=arrivals, text=piece.result.text, **counts)


def identify_contender(spec: MethodSpec, device: str) -> Identity:
    """Add to a run's identity the drafters that the contender names, which decide its speed."""
    identity = identify(RuntimeConfig(**spec.llm_arguments()), spec.smc(), device)
    identity |= {key: model_digest(spec.options[key]) for key in ("draft", "second") if key in spec.options}
    if (code := Path(spec.method.rpartition(":")[0]).expanduser()).suffix == ".py" and code.is_file():
        identity["code"] = file_digest(code)
    return identity


def _peak() -> int:
    """Return the most bytes that this process has had resident. On Linux, `ru_maxrss` would include the parent's."""
    status = Path("/proc/self/status")
    if status.exists() and (peak := re.search(r"VmHWM:\s*(\d+)", status.read_text())):
        return int(peak[1]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def check_memory(specs: Sequence[MethodSpec]) -> None:
    """Refuse methods that do not fit in memory together, before any weights are downloaded or read."""
    needed, free = sum(_bytes_needed(spec) for spec in specs), available_bytes()
    if needed > free:
        raise ForedraftError(
            f"each method loads its own copy of the model, and {len(specs)} need about {needed / 1e9:.1f} GB where "
            f"{free / 1e9:.1f} GB are free; compare fewer at a time, or use --quantize int8"
        )


def _bytes_needed(spec: MethodSpec) -> float:
    target, device = ModelSource(spec.options["model"]), spec.options.get("device", "auto")
    if has_nvidia_driver() and device.startswith(("auto", "cuda")):
        return _PROCESS_BYTES  # The GPU's memory is checked as each method loads.
    needed = _PROCESS_BYTES + target.weight_bytes(CpuBackend(1), check_quantize(spec.options.get("quantize")))
    if draft := spec.options.get("draft") or (find_method(spec.method).uses("small_model") and find_partner(target)):
        needed += open_drafter(draft).needs(Target(target), CpuBackend(1), METHODS["auto"]).weight_bytes
    return needed
