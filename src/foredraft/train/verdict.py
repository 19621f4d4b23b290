"""Tells whether a drafter is worth having: before training from the time allowed, and afterwards by timing it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from foredraft.drafters.loading.registered import register, unregister
from foredraft.params import SamplingParams
from foredraft.runtime.config import RuntimeConfig
from foredraft.runtime.core import Runtime
from foredraft.train.data.corpus import Corpus
from foredraft.train.settings import TrainSettings

_FEWEST_BLOCKS = 200_000  # After fewer, a new drafter has been about as good as lookup, which needs no training.
_FLOPS_PER_WEIGHT = 50  # Training on one block takes about this many operations for each of the drafter's weights.
_TRAINING_SHARE = 0.75  # The rest of --time goes to the data.
_PROMPTS, _MAX_TOKENS = 6, 64
_MARGIN = 1.05  # A smaller gain could be noise.


def time_warning(seconds: float, parameters: int, flops: float) -> str | None:
    """A warning if a new drafter of so many weights cannot become useful in these seconds, at `flops` a second."""
    needed = _FEWEST_BLOCKS * _FLOPS_PER_WEIGHT * parameters / flops / _TRAINING_SHARE
    if seconds >= needed:
        return None
    return (
        f"This run is probably too short to help: on this machine a new drafter for this model needs about "
        f"--time {math.ceil(needed / 60)}m before it beats lookup, and hours to beat a small model."
    )


@dataclass(frozen=True)
class Verdict:
    before: float
    """How many times as fast as plain decoding `auto` is without the new drafter."""
    after: float
    """The same with it."""
    registered: bool = False
    """Whether `auto` now finds the drafter by itself."""

    @property
    def helps(self) -> bool:
        return self.after >= _MARGIN * self.before


def judge(settings: TrainSettings) -> Verdict:
    """Times `auto` with and without the drafter on held-out prompts, and makes it the model's default if it helps."""
    _, held_out = Corpus(settings.data_folder).split()
    prompts = [entry.tokens()[: entry.reply_start].tolist() for entry in held_out[:_PROMPTS]]
    unregister(settings.out)
    verdict = Verdict(before=_speedup(settings, None, prompts), after=_speedup(settings, settings.out, prompts))
    return replace(verdict, registered=verdict.helps and register(settings.out))


def _speedup(settings: TrainSettings, draft: Path | None, prompts: Sequence[list[int]]) -> float:
    """`auto`'s decoding speed over plain decoding's. The two take turns, so a drift in the machine's speed cancels."""
    generation, seconds = settings.generation, {False: 0.0, True: 0.0}
    config = RuntimeConfig(
        model=settings.model,
        draft=draft,
        quantize=generation.quantize,
        max_batch=1,
        threads=settings.threads,
        device=settings.device,
    )
    params = SamplingParams(temperature=0, max_tokens=min(_MAX_TOKENS, generation.max_tokens))
    with Runtime(config) as runtime:
        for prompt in prompts:
            for speculate in seconds:
                [result] = runtime.generate([prompt], replace(params, speculate=speculate))
                seconds[speculate] += result.stats.decode_seconds
    return seconds[False] / seconds[True] if seconds[True] else 1.0
