"""Chooses the prompts of a suite."""

import statistics
from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle, islice

from foredraft.data.prompts import Prompt, sample_prompts
from foredraft.text.tokenizer import Tokenizer

SHORT_CHARACTERS = 500
_SEED = 0
_LONG_ENDING = "\n\nAnswer each of the requests above in turn."


class TooLittleTextError(Exception):
    """The prompts cannot fill a long context without repeating, which would flatter lookup."""


def first_turns(prompts: Sequence[Prompt]) -> list[Prompt]:
    return [replace(prompt, turns=prompt.turns[:1]) for prompt in prompts]


def any_length(prompts: Sequence[Prompt], count: int) -> list[Prompt]:
    return sample_prompts(prompts, count, _SEED)


def short(prompts: Sequence[Prompt], count: int) -> list[Prompt]:
    """Only short prompts, unless there are none."""
    return any_length([prompt for prompt in prompts if _length(prompt) <= SHORT_CHARACTERS] or prompts, count)


def short_in_every_category(prompts: Sequence[Prompt], count: int) -> list[Prompt]:
    """As `short`, but a category without short prompts gives its shortest."""
    shortest = [min(group, key=_length) for group in _by_category(prompts)]
    return any_length([each for each in prompts if _length(each) <= SHORT_CHARACTERS or each in shortest], count)


def joined(prompts: Sequence[Prompt], count: int, tokens: int, tokenizer: Tokenizer) -> list[Prompt]:
    """Prompts of about `tokens` tokens, strung together in turn from the two categories with the longest ones."""
    groups = sorted(_by_category(prompts), key=lambda group: -statistics.mean(map(_length, group)))[:2]
    supplies = [(group[0].category, iter(group)) for group in groups]
    made = []
    for category, supply in islice(cycle(supplies), count):
        ids: list[int] = []
        while len(ids) < tokens:
            if (prompt := next(supply, None)) is None:
                raise TooLittleTextError(f"the prompts are too short to fill {count} contexts of {tokens:,} tokens")
            ids += tokenizer.encode(prompt.turns[0] + "\n\n")
        made.append(Prompt((tokenizer.decode(ids[:tokens]) + _LONG_ENDING,), category=category))
    return made


def _length(prompt: Prompt) -> int:
    return len(prompt.turns[0])


def _by_category(prompts: Sequence[Prompt]) -> list[list[Prompt]]:
    groups: dict[str | None, list[Prompt]] = {}
    for prompt in prompts:
        groups.setdefault(prompt.category, []).append(prompt)
    return list(groups.values())
