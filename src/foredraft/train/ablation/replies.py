"""The target's replies to a sample of prompts, which are generated once and then replayed to each drafter."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import torch

from foredraft.data.prompts import Prompt
from foredraft.drafters.grow.drafter import ModelDrafter
from foredraft.methods import Method
from foredraft.models.source import ModelSource
from foredraft.ops.cores import usable_cores
from foredraft.ops.cpu.backend import CpuBackend
from foredraft.runtime.footprint import Limits, Planned
from foredraft.runtime.plan import plan_memory
from foredraft.text.tokenizer import Tokenizer
from foredraft.train.data.examples import Encoder, Example
from foredraft.train.data.generate import CPU_BATCH, generate_replies, recording_engine
from foredraft.train.replay import StepCounts, pages_needed, replay, total

CountsBySample = dict[int, StepCounts]


class Replies:
    """Holds the replies and their hidden states in memory. Replies that fell into a loop are left out."""

    def __init__(
        self,
        target: ModelSource,
        tokenizer: Tokenizer,
        prompts: Sequence[Prompt],
        *,
        aux_hidden_layers: Sequence[int],
        max_tokens: int,
        temperature: float,
    ) -> None:
        self.target, self.backend = target, CpuBackend(usable_cores())
        self._layers, self._temperature = list(aux_hidden_layers), temperature
        planned = Planned(target, self.backend, quantize=None)
        memory = plan_memory(planned, Limits(max_batch=CPU_BATCH, max_context=None, cache_tokens=None))
        encode = Encoder(tokenizer=tokenizer, max_tokens=max_tokens, max_context=memory.max_context)
        encoded = filter(None, (encode(number, Example(each.opening(), None)) for number, each in enumerate(prompts)))
        engine = recording_engine(planned, memory, aux_hidden_layers)
        replies = generate_replies(engine, tokenizer, encoded, temperature=temperature)
        self._samples = sorted((sample for sample in replies if not sample.looped), key=lambda sample: sample.number)
        self.pages = pages_needed(max((len(sample.tokens) for sample in self._samples), default=0))
        self._categories = defaultdict(list)
        for sample in self._samples:
            self._categories[prompts[sample.number].category or "other"].append(sample.number)
        print(f"{len(self._samples)} of {len(prompts)} replies do not loop.")

    def play(self, drafter: ModelDrafter, method: Method, aux_hidden_layers: Sequence[int]) -> CountsBySample:
        """Replays every reply to a drafter that reads the hidden states of `aux_hidden_layers`."""

        def select_layers(states: torch.Tensor) -> torch.Tensor:
            return torch.cat(
                [states.chunk(len(self._layers), 1)[self._layers.index(layer)] for layer in aux_hidden_layers], 1
            )

        samples = (replace(sample, states=select_layers(sample.states)) for sample in self._samples)
        return replay(drafter, method, samples, self.backend, self.pages, self._temperature)

    def print_categories(self, names: tuple[str, str], both: tuple[CountsBySample, CountsBySample]) -> None:
        print(f"\n| Category | Replies | {' | '.join(names)} | Ratio |\n|---|---|---|---|---|")
        for name, numbers in (*sorted(self._categories.items()), ("All", list(both[0]))):
            one, two = (sum((counts[number] for number in numbers), StepCounts()).tokens_per_step for counts in both)
            print(f"| {name!r:.40} | {len(numbers)} | {one:.2f} | {two:.2f} | {two / one:.2f}x |".replace("'", ""))


def print_totals(title: str, variants: dict[str, CountsBySample]) -> None:
    print(f"\n| {title} | Tokens a step | Draft tokens a step |\n|---|---|---|")
    for name, counts in variants.items():
        count = total(counts)
        print(f"| {name} | {count.tokens_per_step:.2f} | {count.drafted / max(1, count.steps):.1f} |")
