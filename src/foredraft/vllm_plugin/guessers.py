"""Drafting between the steps of vLLM's own scheduler. A proposer or a worker says which texts each step held."""

import time
from collections.abc import Mapping, Sequence
from weakref import WeakKeyDictionary

from foredraft.drafters.acceptance import Average
from foredraft.drafters.lookup import STRENGTHS, Match, NgramIndex
from foredraft.vllm_plugin.drafter import Drafter
from foredraft.vllm_plugin.messages import Start
from foredraft.vllm_plugin.pace import Pace
from foredraft.vllm_plugin.texts import Text

Step = Mapping[Text, list[int]]
"""The texts in a step, each with the tokens that it has just gained: none in the middle of a prefill."""


class Guesser:
    """Times the target's steps, and drafts while it waits."""

    def __init__(self, max_length: int, *, adaptive: bool) -> None:
        self._pace = Pace(max_length, adaptive=adaptive, may_overlap=False)
        self._step_started = 0.0

    def propose(self, step: Step) -> list[list[int]]:
        """A draft for each text, in order."""
        if step and all(text.continued and new for text, new in step.items()):  # no prefill, and no idle time
            self._pace.record_step(sum(1 + len(text.draft) for text in step), time.perf_counter() - self._step_started)
        drafts = self._draft(step, {text: new for text, new in step.items() if new})
        for text in step:
            text.draft = drafts.get(text, [])
        self._step_started = time.perf_counter()
        return [list(text.draft) for text in step]

    def close(self) -> None:
        """Ends any process that it started."""

    def _draft(self, step: Step, decoding: Step) -> dict[Text, list[int]]:
        """`decoding` is the part of the step that has just grown."""
        raise NotImplementedError


class SmallModelGuesser(Guesser):
    """Asks a small model in another process."""

    def __init__(self, max_length: int, start: Start) -> None:
        super().__init__(max_length, adaptive=start.settings.adaptive)
        # Only vLLM's scheduler is told a request's cache_salt, so no prefix is shared.
        self._drafter: Drafter[Text] = Drafter(start, self._pace, may_share=lambda text: False)

    def close(self) -> None:
        self._drafter.close()

    def _draft(self, step: Step, decoding: Step) -> dict[Text, list[int]]:
        self._pace.record_verdicts([(len(text.draft), len(new) - 1) for text, new in decoding.items() if text.draft])
        self._drafter.follow({text: text.tokens for text in step})
        self._drafter.submit(dict.fromkeys(decoding, self._pace.plan(len(decoding)).length))
        return self._drafter.collect()


class LookupGuesser(Guesser):
    """Guesses that a text goes on as it did when it last read like this, for as long as the guesses pay."""

    def __init__(self, max_length: int, *, adaptive: bool) -> None:
        super().__init__(max_length, adaptive=adaptive)
        self._indexes: WeakKeyDictionary[Text, NgramIndex] = WeakKeyDictionary()
        self._first_guesses: dict[Text, Match | None] = {}
        self._hit_rates = [Average((1 + rank) / (1 + STRENGTHS), weight=16, window=256) for rank in range(STRENGTHS)]

    def _draft(self, step: Step, decoding: Step) -> dict[Text, list[int]]:
        for text, new in decoding.items():
            if guess := self._first_guesses.get(text):  # whether or not it was verified
                self._hit_rates[guess.strength].add(guess.token == new[0])
        self._first_guesses = {text: self._find(text, ()) for text in decoding}
        bar = self._pace.bar(len(decoding))
        return {text: self._chain(text, bar) for text in decoding}

    def _chain(self, text: Text, bar: float) -> list[int]:
        chain: list[int] = []
        chance = 1.0
        while len(chain) < self._pace.max_length and (match := self._find(text, chain)):
            chance *= self._hit_rates[match.strength].value
            if chance < bar:
                break
            chain.append(match.token)
        return chain

    def _find(self, text: Text, path: Sequence[int]) -> Match | None:
        if text not in self._indexes:
            self._indexes[text] = NgramIndex(text.tokens)
        return self._indexes[text].find(path)
