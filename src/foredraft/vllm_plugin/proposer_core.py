"""Drafting between the steps of vLLM's own scheduler. A proposer or a worker says which texts each step held."""

import time
from collections.abc import Mapping, Sequence
from weakref import WeakKeyDictionary

from foredraft.drafters.acceptance import Average
from foredraft.drafters.lookup import STRENGTHS, Match, NgramIndex
from foredraft.vllm_plugin.drafter_client import DrafterClient
from foredraft.vllm_plugin.messages import Start
from foredraft.vllm_plugin.planner import Planner
from foredraft.vllm_plugin.request_tracker import TrackedRequest

Step = Mapping[TrackedRequest, list[int]]
"""The texts in a step, each with the tokens that it has just gained: none in the middle of a prefill."""


class ProposerCore:
    """Times the target's steps, and drafts while it waits."""

    def __init__(self, max_length: int, *, adaptive: bool) -> None:
        self._planner = Planner(max_length, adaptive=adaptive, may_overlap=False)
        self._step_started = 0.0

    def propose(self, step: Step) -> list[list[int]]:
        """A draft for each text, in order."""
        if step and all(request.continued and new for request, new in step.items()):  # no prefill, and no idle time
            self._planner.record_step(
                sum(1 + len(request.draft) for request in step), time.perf_counter() - self._step_started
            )
        drafts = self._draft(step, {request: new for request, new in step.items() if new})
        for request in step:
            request.draft = drafts.get(request, [])
        self._step_started = time.perf_counter()
        return [list(request.draft) for request in step]

    def close(self) -> None:
        """Ends any process that it started."""

    def _draft(self, step: Step, decoding: Step) -> dict[TrackedRequest, list[int]]:
        """`decoding` is the part of the step that has just grown."""
        raise NotImplementedError


class SmallModelCore(ProposerCore):
    """Asks a small model in another process."""

    def __init__(self, max_length: int, start: Start) -> None:
        super().__init__(max_length, adaptive=start.settings.adaptive)
        # Only vLLM's scheduler is told a request's cache_salt, so no prefix is shared.
        self._drafter: DrafterClient[TrackedRequest] = DrafterClient(
            start, self._planner, may_share=lambda request: False
        )

    def close(self) -> None:
        self._drafter.close()

    def _draft(self, step: Step, decoding: Step) -> dict[TrackedRequest, list[int]]:
        self._planner.record_acceptance(
            [(len(request.draft), len(new) - 1) for request, new in decoding.items() if request.draft]
        )
        self._drafter.sync({request: request.tokens for request in step})
        self._drafter.submit(dict.fromkeys(decoding, self._planner.plan(len(decoding)).length))
        return self._drafter.collect()


class LookupCore(ProposerCore):
    """Guesses that a text goes on as it did when it last read like this, for as long as the guesses pay."""

    def __init__(self, max_length: int, *, adaptive: bool) -> None:
        super().__init__(max_length, adaptive=adaptive)
        self._indexes: WeakKeyDictionary[TrackedRequest, NgramIndex] = WeakKeyDictionary()
        self._first_matches: dict[TrackedRequest, Match | None] = {}
        self._acceptance_rates = [
            Average((1 + rank) / (1 + STRENGTHS), weight=16, window=256) for rank in range(STRENGTHS)
        ]

    def _draft(self, step: Step, decoding: Step) -> dict[TrackedRequest, list[int]]:
        for request, new in decoding.items():
            if drafted := self._first_matches.get(request):  # whether or not it was verified
                self._acceptance_rates[drafted.strength].add(drafted.token == new[0])
        self._first_matches = {request: self._find(request, ()) for request in decoding}
        min_path_prob = self._planner.min_path_prob(len(decoding))
        return {request: self._chain(request, min_path_prob) for request in decoding}

    def _chain(self, request: TrackedRequest, min_path_prob: float) -> list[int]:
        chain: list[int] = []
        path_prob = 1.0
        while len(chain) < self._planner.max_length and (match := self._find(request, chain)):
            path_prob *= self._acceptance_rates[match.strength].value
            if path_prob < min_path_prob:
                break
            chain.append(match.token)
        return chain

    def _find(self, request: TrackedRequest, path: Sequence[int]) -> Match | None:
        if request not in self._indexes:
            self._indexes[request] = NgramIndex(request.tokens)
        return self._indexes[request].find(path)
