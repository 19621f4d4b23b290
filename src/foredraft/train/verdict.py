"""Tells whether a drafter is worth having: before training from the time allowed, and afterwards by timing it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product

from foredraft.drafters.loading.registered import register, unregister
from foredraft.params import SamplingParams
from foredraft.runtime.config import RuntimeConfig
from foredraft.runtime.core import Runtime
from foredraft.train.data.corpus import Corpus
from foredraft.train.settings import TrainSettings

_FEWEST_BLOCKS = 200_000  # After fewer, a new drafter has been about as good as lookup, which needs no training.
_PROMPTS, _MAX_TOKENS = 6, 64
_MARGIN = 1.05  # A smaller gain could be noise.


def time_warning(seconds: float, blocks: float) -> str | None:
    """A warning if a new drafter cannot become useful in these seconds, which allow training on so many blocks."""
    if blocks >= _FEWEST_BLOCKS:
        return None
    needed = seconds * _FEWEST_BLOCKS / blocks
    return (
        f"This run is probably too short to help: on this machine a new drafter for this model needs about "
        f"--time {math.ceil(needed / 60)}m before it beats lookup, and hours to beat a small model."
    )


@dataclass(frozen=True)
class Timing:
    speedup: float
    """How many times as fast as plain decoding `auto` is."""
    drafter: str | None
    """The draft model that `auto` used beside lookup, if any."""
    backend: str


@dataclass(frozen=True, kw_only=True)
class Verdict:
    before: Timing
    """What `auto` does without the new drafter."""
    after: Timing
    replies: int
    max_tokens: int
    quantize: str | None
    registered: bool = False
    """Whether `auto` now finds the drafter by itself."""

    @property
    def helps(self) -> bool:
        return self.after.speedup >= _MARGIN * self.before.speedup

    def describe(self) -> str:
        """Says what was compared, and on what."""
        rival = f"its default drafter, {self.before.drafter}" if self.before.drafter else "lookup alone"
        precision = f", with the model in {self.quantize}" if self.quantize else ""
        return (
            f"auto decodes at {self.after.speedup:.2f}x plain's speed with this drafter, and at "
            f"{self.before.speedup:.2f}x with {rival}. That is for {self.replies} held-out "
            f"{'reply' if self.replies == 1 else 'replies'} of up to {self.max_tokens} tokens, one at a time, on "
            f"{self.after.backend}{precision}."
        )


def judge(settings: TrainSettings, quantize: str | None) -> Verdict:
    """Times `auto` with and without the drafter on held-out prompts, and makes it the model's default if it helps."""
    _, held_out = Corpus(settings.data_folder).split()
    prompts = [entry.tokens()[: entry.reply_start].tolist() for entry in held_out[:_PROMPTS]]
    max_tokens = min(_MAX_TOKENS, settings.generation.max_tokens)
    config = RuntimeConfig(
        model=settings.model, quantize=quantize, max_batch=1, threads=settings.threads, device=settings.device
    )
    unregister(settings.out)
    before, after = (_time(replace(config, draft=draft), prompts, max_tokens) for draft in (None, settings.out))
    verdict = Verdict(before=before, after=after, replies=len(prompts), max_tokens=max_tokens, quantize=quantize)
    return replace(verdict, registered=verdict.helps and register(settings.out))


def _time(config: RuntimeConfig, prompts: Sequence[list[int]], max_tokens: int) -> Timing:
    """`auto` and plain decoding take turns, so a drift in the machine's speed cancels.

    A GPU first compiles kernels and captures graphs, so there only a second round counts.
    """
    params = SamplingParams(temperature=0, max_tokens=max_tokens)
    with Runtime(config) as runtime:
        for _ in range(1 + runtime.engine.target.backend.accelerated):
            seconds = {False: 0.0, True: 0.0}
            for prompt, speculate in product(prompts, seconds):
                [result] = runtime.generate([prompt], replace(params, speculate=speculate))
                seconds[speculate] += result.stats.decode_seconds
        facts = runtime.describe()
    return Timing(seconds[False] / seconds[True] if seconds[True] else 1.0, facts["draft"], facts["backend"])
