"""Custom proposers. Each of vLLM's workers builds one, and calls it after sampling."""

import time
from collections.abc import Sequence
from weakref import WeakKeyDictionary, finalize

import numpy as np
from numpy.typing import NDArray
from vllm.config import VllmConfig
from vllm.distributed import get_tensor_model_parallel_rank, get_tp_group

from foredraft.drafters.hit_rates import Average
from foredraft.drafters.lookup import STRENGTHS, Match, NgramIndex
from foredraft.vllm_plugin.drafter import Drafter, describe_target
from foredraft.vllm_plugin.pace import Pace
from foredraft.vllm_plugin.sampling_repair import repair_cpu_sampling
from foredraft.vllm_plugin.settings import read_settings
from foredraft.vllm_plugin.support import check_engine, check_minedraft
from foredraft.vllm_plugin.texts import Text, Texts

Ints = NDArray[np.int32]


class _Proposer:
    """Proposes nothing."""

    _needs_draft = True

    def __init__(self, config: VllmConfig) -> None:
        check_engine(config)
        self._settings = read_settings(config.additional_config, needs_draft=self._needs_draft)
        if config.device_config.device_type == "cpu":
            repair_cpu_sampling()

    def load_model(self, *args: object, **kwargs: object) -> None:
        """vLLM's CPU runner calls this on any proposer."""

    def propose(self, sampled: list[list[int]], lengths: Ints, tokens: Ints, **kwargs: object) -> list[list[int]]:
        """A draft for each row, whose text is `tokens[row, : lengths[row]]` and ends with `sampled[row]`."""
        return [[] for _ in sampled]


class NullProposer(_Proposer):
    """Makes vLLM verify the drafts of MineDraftScheduler, with the model runner that takes them from a scheduler."""

    def __init__(self, config: VllmConfig) -> None:
        check_minedraft(config)  # the scheduler would check only after the target has loaded
        super().__init__(config)


class _PacedProposer(_Proposer):
    """Follows texts from step to step, and times the steps."""

    def __init__(self, config: VllmConfig) -> None:
        super().__init__(config)
        length = config.speculative_config.num_speculative_tokens
        self._pace = Pace(length, adaptive=self._settings.adaptive, may_overlap=False)
        self._heard = get_tensor_model_parallel_rank() == 0  # vLLM takes drafts from this worker alone
        self._texts = Texts()
        self._step_started = 0.0

    def propose(self, sampled: list[list[int]], lengths: Ints, tokens: Ints, **kwargs: object) -> list[list[int]]:
        if not self._heard:
            return super().propose(sampled, lengths, tokens)
        seconds = time.perf_counter() - self._step_started
        texts = self._texts.identify([tokens[row, : lengths[row]] for row in range(len(sampled))], sampled)
        decoding = {text: new for text, new in zip(texts, sampled, strict=True) if new}
        if texts and all(text.continued and text in decoding for text in texts):  # no prefill, and no idle time
            self._pace.record_step(sum(1 + len(text.draft) for text in texts), seconds)
        drafts = self._draft(texts, decoding)
        for text in texts:
            text.draft = drafts.get(text, [])
        self._step_started = time.perf_counter()
        return [list(text.draft) for text in texts]

    def _draft(self, texts: list[Text], decoding: dict[Text, list[int]]) -> dict[Text, list[int]]:
        """`decoding` holds the texts that have just grown, with their new tokens."""
        raise NotImplementedError


class SmallModelProposer(_PacedProposer):
    """Drafts with a small model while the target waits."""

    def __init__(self, config: VllmConfig) -> None:
        super().__init__(config)
        if self._heard:  # A proposer is not told a request's cache_salt, so no prefix is shared.
            start = describe_target(config, self._settings)
            self.drafter: Drafter[Text] = Drafter(start, self._pace, may_share=lambda text: False)
            finalize(get_tp_group(), self.drafter.close)  # vLLM tells no proposer of a shutdown, but drops its groups

    def _draft(self, texts: list[Text], decoding: dict[Text, list[int]]) -> dict[Text, list[int]]:
        self._pace.record_verdicts([(len(text.draft), len(new) - 1) for text, new in decoding.items() if text.draft])
        self.drafter.follow({text: text.tokens for text in texts})
        self.drafter.submit(dict.fromkeys(decoding, self._pace.plan(len(decoding)).length))
        return self.drafter.collect()


class LookupProposer(_PacedProposer):
    """Guesses that a text goes on as it did when it last read like this, for as long as the guesses pay."""

    _needs_draft = False

    def __init__(self, config: VllmConfig) -> None:
        super().__init__(config)
        self._indexes: WeakKeyDictionary[Text, NgramIndex] = WeakKeyDictionary()
        self._first_guesses: dict[Text, Match | None] = {}
        self._hit_rates = [Average((1 + rank) / (1 + STRENGTHS), weight=16, window=256) for rank in range(STRENGTHS)]

    def _draft(self, texts: list[Text], decoding: dict[Text, list[int]]) -> dict[Text, list[int]]:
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
