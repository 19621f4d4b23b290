"""Chooses the prompts of a suite."""

import statistics
from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle, islice

from benchmarks.results.suites import Suite, model_name
from foredraft.data.prompts import Prompt, by_category, sample_prompts
from foredraft.errors import ForedraftError
from foredraft.models.source import ModelSource
from foredraft.text.tokenizer import Tokenizer

_SHORT_CHARACTERS = 500
_TEMPLATE_TOKENS = 320  # A long context leaves this much room for the chat template and the closing request.
_LONG_ENDING = "\n\nAnswer each of the requests above in turn."


class TooLittleTextError(ForedraftError):
    """The prompts cannot fill a long context without repeating, which would flatter lookup."""


def first_turns(prompts: Sequence[Prompt]) -> list[Prompt]:
    return [replace(prompt, turns=prompt.turns[:1]) for prompt in prompts]


def choose(prompts: Sequence[Prompt], suite: Suite, concurrency: int) -> list[Prompt]:
    """Sample the prompts of one run. At concurrency 1, a category without short prompts gives its shortest."""
    count = suite.prompts[concurrency]
    if suite.is_long:
        source, tokens = ModelSource(model_name(suite.size)), suite.context - suite.max_tokens - _TEMPLATE_TOKENS
        return joined(prompts, count, tokens, Tokenizer(source.vocabulary, source.name))
    if suite.lengths == "short":
        shortest = [min(group, key=_length) for group in by_category(prompts) if concurrency == 1]
        prompts = [each for each in prompts if _length(each) <= _SHORT_CHARACTERS or each in shortest] or prompts
    return sample_prompts(prompts, count, seed=0)


def joined(prompts: Sequence[Prompt], count: int, tokens: int, tokenizer: Tokenizer) -> list[Prompt]:
    """Make prompts of about `tokens` tokens, by joining those of the two longest categories in turn."""
    groups = sorted(by_category(prompts), key=lambda group: -statistics.mean(map(_length, group)))[:2]
    made = []
    for category, supply in islice(cycle([(group[0].category, iter(group)) for group in groups]), count):
        ids: list[int] = []
        while len(ids) < tokens:
            if (prompt := next(supply, None)) is None:
                raise TooLittleTextError(f"the prompts are too short to fill {count} contexts of {tokens:,} tokens")
            ids += tokenizer.encode(prompt.turns[0] + "\n\n")
        made.append(Prompt((tokenizer.decode(ids[:tokens]) + _LONG_ENDING,), category=category))
    return made


def _length(prompt: Prompt) -> int:
    return len(prompt.turns[0])
