"""Custom proposers for vLLM up to 0.33. Each vLLM worker builds one, and calls it after sampling."""

from weakref import finalize

import numpy as np
from numpy.typing import NDArray
from vllm.config import VllmConfig
from vllm.distributed import get_tensor_model_parallel_rank, get_tp_group

from foredraft.vllm_plugin.drafter_client import describe_target
from foredraft.vllm_plugin.proposer_core import LookupCore, ProposerCore, SmallModelCore
from foredraft.vllm_plugin.request_tracker import RequestTracker
from foredraft.vllm_plugin.sampling_repair import repair_cpu_sampling
from foredraft.vllm_plugin.support import check_minedraft, checked_settings

Ints = NDArray[np.int32]


class _Proposer:
    _needs_draft = True

    def __init__(self, config: VllmConfig) -> None:
        self._settings = checked_settings(config, needs_draft=self._needs_draft)
        if config.device_config.device_type == "cpu":
            repair_cpu_sampling()
        self._tracker = RequestTracker()
        self._core = None
        if get_tensor_model_parallel_rank() == 0:  # vLLM takes drafts from this worker alone.
            self._core = self._make_core(config)
        if self._core:  # vLLM does not tell a proposer of a shutdown, but it does drop its process groups.
            finalize(get_tp_group(), self._core.close)

    def load_model(self, *args: object, **kwargs: object) -> None:
        """Does nothing. vLLM's CPU model runner calls this on every proposer."""

    def propose(self, sampled: list[list[int]], lengths: Ints, tokens: Ints, **kwargs: object) -> list[list[int]]:
        """Returns a draft for each row. A row's tokens are `tokens[row, : lengths[row]]`, ending in `sampled[row]`."""
        if not self._core:
            return [[] for _ in sampled]
        requests = self._tracker.identify([tokens[row, : lengths[row]] for row in range(len(sampled))], sampled)
        return self._core.propose(dict(zip(requests, sampled, strict=True)))

    def _make_core(self, config: VllmConfig) -> ProposerCore | None:
        return None


class NullProposer(_Proposer):
    """Drafts nothing, but makes vLLM verify the drafts that `MineDraftScheduler` supplies."""

    def __init__(self, config: VllmConfig) -> None:
        check_minedraft(config)  # The scheduler's own check would come only after the target has loaded.
        super().__init__(config)


class LookupProposer(_Proposer):
    """Drafts by n-gram lookup in the request's own tokens."""

    _needs_draft = False

    def _make_core(self, config: VllmConfig) -> ProposerCore:
        return LookupCore(config.speculative_config.num_speculative_tokens, adaptive=self._settings.adaptive)


class SmallModelProposer(_Proposer):
    """Drafts with a small model while the target waits."""

    def _make_core(self, config: VllmConfig) -> ProposerCore:
        return SmallModelCore(describe_target(config, self._settings))
