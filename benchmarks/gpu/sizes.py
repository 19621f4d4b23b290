"""How large the models and the workloads are, in a real run and in a rehearsal."""

from dataclasses import dataclass
from typing import NamedTuple

from benchmarks import random_gguf
from benchmarks.random_gguf import Model, gemma4, qwen3, qwen3_5


class Workload(NamedTuple):
    """So many requests arrive together, each with a prompt and a reply of so many tokens."""

    requests: int
    prompt: int
    reply: int

    @property
    def tokens(self) -> int:
        return self.requests * (self.prompt + self.reply)


@dataclass(frozen=True, kw_only=True)
class Sizes:
    models: dict[str, Model]
    runs: int
    """Each figure is the best of this many runs. The first also compiles kernels and captures graphs."""
    pass_runs: int
    """A single pass is so short that it gets more runs."""
    short: Workload
    long: Workload
    serving: Workload
    chats: int
    chat_reply: int
    batches: tuple[int, ...]
    """A step is timed for each of these numbers of requests. Only the cheapest methods go up to the last."""
    step_prompt: int
    step_reply: int
    sweep_seconds: float


FULL = Sizes(
    models=random_gguf.MODELS,
    runs=3,
    pass_runs=10,
    short=Workload(1, 512, 64),
    long=Workload(1, 16_000, 32),
    serving=Workload(64, 512, 128),
    chats=16,
    chat_reply=128,
    batches=(1, 8, 32, 256),
    step_prompt=16,
    step_reply=48,
    sweep_seconds=60,
)

_NARROW = {"hidden": 256, "inner": 256, "heads": 2, "vocabulary": 1024}
TINY = Sizes(
    models={
        "qwen3-0.6b": qwen3(layers=1, kv_heads=1, **_NARROW),
        "qwen3-8b": qwen3(layers=4, kv_heads=1, **_NARROW),
        "qwen3-30b-a3b": qwen3(layers=1, kv_heads=1, experts=16, **_NARROW),
        "qwen3.5-4b": qwen3_5(layers=4, kv_heads=1, **_NARROW),
        "gemma-4-e2b": gemma4(layers=4, shared=2, period=2, **_NARROW),
    },
    runs=1,
    pass_runs=1,
    short=Workload(1, 8, 2),
    long=Workload(1, 300, 4),
    serving=Workload(4, 32, 8),
    chats=2,
    chat_reply=6,
    batches=(1, 2, 8, 16),
    step_prompt=4,
    step_reply=64,
    sweep_seconds=10,
)
