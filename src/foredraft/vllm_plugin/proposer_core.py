"""Drafting between the steps of vLLM's own scheduler. The proposer and worker classes both delegate to this."""

import time
from collections.abc import Mapping, Sequence
from weakref import WeakKeyDictionary

from foredraft.drafters.acceptance import Average
from foredraft.drafters.lookup.ngrams import STRENGTHS, Match, NgramIndex
from foredraft.vllm_plugin.drafter_client import DrafterClient
from foredraft.vllm_plugin.messages import Start
from foredraft.vllm_plugin.planner import Planner
from foredraft.vllm_plugin.request_tracker import TrackedRequest

Step = Mapping[TrackedRequest, list[int]]
"""The requests in a step, each with the tokens just sampled for it. A request still in prefill has none."""


class ProposerCore:
    """Times the target's steps, and drafts between them while the target waits."""

    def __init__(self, max_length: int, *, adaptive: bool) -> None:
        self._planner = Planner(max_length, adaptive=adaptive, may_overlap=False)
        self._step_started = 0.0

    def propose(self, step: Step) -> list[list[int]]:
        """Returns a draft for each request of the step, in order."""
        # Only pure decoding steps are timed. A step with a new request would include prefill or idle time.
        if step and all(request.continued and new for request, new in step.items()):
            rows = sum(1 + len(request.draft) for request in step)
            self._planner.record_step(rows, time.perf_counter() - self._step_started)
        drafts = self._draft(step, {request: new for request, new in step.items() if new})
        for request in step:
            request.draft = drafts.get(request, [])
        self._step_started = time.perf_counter()
        return [list(request.draft) for request in step]

    def close(self) -> None:
        """Ends the drafter's process, if there is one."""

    def _draft(self, step: Step, decoding: Step) -> dict[TrackedRequest, list[int]]:
        """Returns the drafts by request. `decoding` is the part of `step` that has just gained tokens."""
        raise NotImplementedError


class SmallModelCore(ProposerCore):
    """Drafts with a small model that runs in another process."""

    def __init__(self, start: Start) -> None:
        super().__init__(start.max_draft_tokens, adaptive=start.settings.adaptive)
        # Only vLLM's scheduler knows a request's cache_salt, so it is not safe to share any prefix here.
        self._drafter: DrafterClient[TrackedRequest] = DrafterClient(start, self._planner, may_share=lambda _: False)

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
    """Drafts by n-gram lookup in the request's own tokens.

    A chain ends where the probability that all its tokens are accepted falls below the cost of verifying one more.
    """

    def __init__(self, max_length: int, *, adaptive: bool) -> None:
        super().__init__(max_length, adaptive=adaptive)
        self._indexes: WeakKeyDictionary[TrackedRequest, NgramIndex] = WeakKeyDictionary()
        self._first_matches: dict[TrackedRequest, Match | None] = {}
        self._acceptance_rates = [
            Average((1 + rank) / (1 + STRENGTHS), weight=16, window=256) for rank in range(STRENGTHS)
        ]

    def _draft(self, step: Step, decoding: Step) -> dict[TrackedRequest, list[int]]:
        for request, new in decoding.items():
            if match := self._first_matches.get(request):  # The outcome is known even if it was not verified.
                self._acceptance_rates[match.strength].add(match.token == new[0])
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
