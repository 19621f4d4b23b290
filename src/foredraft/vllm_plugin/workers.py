"""Workers for vLLM 0.34 and later, whose model runner takes only the number of draft tokens from the scheduler."""

from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.platforms import current_platform
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import AsyncModelRunnerOutput, DraftTokenIds
from vllm.v1.worker.gpu.spec_decode.speculator import BaseSpeculator

from foredraft.errors import ForedraftError
from foredraft.vllm_plugin.drafter_client import describe_target
from foredraft.vllm_plugin.proposer_core import LookupCore, ProposerCore, SmallModelCore
from foredraft.vllm_plugin.request_tracker import TrackedRequest
from foredraft.vllm_plugin.support import NO_TOKEN, check_minedraft, checked_settings

if current_platform.is_cpu():
    from vllm.v1.worker.cpu_worker import CPUWorker as Worker
elif current_platform.is_cuda_alike():
    from vllm.v1.worker.gpu_worker import Worker
else:
    raise ForedraftError(f"The plugin does not run on {current_platform.device_type}; use CUDA, ROCm or a CPU.")


class _NullSpeculator(BaseSpeculator):  # type: ignore[misc]
    """Stands in for vLLM's own speculator, and proposes nothing."""

    def __init__(self, drafts: torch.Tensor) -> None:
        self._nothing = torch.full_like(drafts, NO_TOKEN)

    def init_cudagraph_manager(self, cudagraph_mode: object) -> None:
        """Does nothing, since there is no draft model to capture in a CUDA graph."""

    def capture(self) -> None:
        """Does nothing, since there is no draft model to capture in a CUDA graph."""

    def propose(self, input_batch: Any, *args: object, **kwargs: object) -> torch.Tensor:
        return self._nothing[: input_batch.num_reqs]


class _VerifyingWorker(Worker):  # type: ignore[misc]
    """Copies the scheduler's draft tokens into the buffer from which the model runner verifies its own."""

    _needs_draft = True

    def __init__(self, vllm_config: VllmConfig, *args: Any, **kwargs: Any) -> None:
        self._settings = checked_settings(vllm_config, needs_draft=self._needs_draft)
        super().__init__(vllm_config, *args, **kwargs)

    def init_device(self) -> None:
        """Removes vLLM's n-gram search. That method is configured only to switch verification on."""
        super().init_device()
        self.model_runner.speculator = _NullSpeculator(self.model_runner.req_states.draft_tokens)

    def execute_model(self, scheduler_output: SchedulerOutput) -> Any:
        if drafts := _real_drafts(scheduler_output):
            states = self.model_runner.req_states
            buffer = states.draft_tokens  # [request slots, longest draft], on the device
            slots = [states.req_id_to_index[request_id] for request_id in drafts]
            rows = [draft + [NO_TOKEN] * (buffer.shape[1] - len(draft)) for draft in drafts.values()]
            with torch.inference_mode():
                index = async_tensor_h2d(slots, device=buffer.device, dtype=torch.int64)
                buffer[index] = async_tensor_h2d(rows, device=buffer.device, dtype=buffer.dtype)
        return super().execute_model(scheduler_output)


class MineDraftWorker(_VerifyingWorker):
    """Verifies the drafts of MineDraftScheduler."""

    def __init__(self, vllm_config: VllmConfig, *args: Any, **kwargs: Any) -> None:
        check_minedraft(vllm_config)  # The scheduler's own check would come only after the target has loaded.
        super().__init__(vllm_config, *args, **kwargs)


class _DraftingWorker(_VerifyingWorker):
    """Hands drafts to vLLM's own scheduler, which trims them and sends them to every worker with the next step."""

    _core: ProposerCore | None = None

    def init_device(self) -> None:
        super().init_device()
        self._requests: dict[str, TrackedRequest] = {}
        self._sampled: dict[str, list[int]] = {}
        if self.rank == 0:  # vLLM takes drafts from this worker alone.
            self._core = self._make_core()

    def execute_model(self, scheduler_output: SchedulerOutput) -> Any:
        if self._core:
            self._track(scheduler_output)
        return super().execute_model(scheduler_output)

    def sample_tokens(self, *args: Any, **kwargs: Any) -> Any:
        output = super().sample_tokens(*args, **kwargs)
        if self._core and output is not None:
            if isinstance(output, AsyncModelRunnerOutput):  # The executor would wait for it next anyway.
                output = output.get_output()
            # The lists are copied, because the scheduler truncates them in place at a stop token.
            self._sampled = dict(zip(output.req_ids, map(list, output.sampled_token_ids), strict=True))
            for request_id, new in self._sampled.items():
                self._requests[request_id].tokens += new
        return output

    def take_draft_token_ids(self) -> DraftTokenIds | None:
        """Drafts for the last step's requests. vLLM calls this after each step, except during its warm-up."""
        if not self._core:
            return None
        sampled, self._sampled = self._sampled, {}
        drafts = self._core.propose({self._requests[request_id]: new for request_id, new in sampled.items()})
        return DraftTokenIds(list(sampled), drafts)

    def shutdown(self) -> None:
        if self._core:
            self._core.close()
        super().shutdown()

    def _track(self, step: SchedulerOutput) -> None:
        """Updates the tracked requests. A preempted request comes back as a new one, with all of its tokens."""
        for request_id in (*step.finished_req_ids, *(step.preempted_req_ids or ())):
            self._requests.pop(request_id, None)
        for request in step.scheduled_new_reqs:
            self._requests[request.req_id] = TrackedRequest(list(request.prefill_token_ids))
        drafts = _real_drafts(step)
        for request_id in step.scheduled_cached_reqs.req_ids:
            tracked = self._requests[request_id]
            tracked.draft, tracked.continued = drafts.get(request_id, []), True

    def _make_core(self) -> ProposerCore:
        raise NotImplementedError


class LookupWorker(_DraftingWorker):
    """Drafts by n-gram lookup in the request's own tokens."""

    _needs_draft = False

    def _make_core(self) -> ProposerCore:
        return LookupCore(self.vllm_config.speculative_config.num_speculative_tokens, adaptive=self._settings.adaptive)


class SmallModelWorker(_DraftingWorker):
    """Drafts with a small model while the target waits."""

    def _make_core(self) -> ProposerCore:
        return SmallModelCore(describe_target(self.vllm_config, self._settings))


def _real_drafts(step: SchedulerOutput) -> dict[str, list[int]]:
    """Returns the step's drafts by request id, without those that are only vLLM's filler."""
    scheduled = step.scheduled_spec_decode_tokens
    return {request_id: draft for request_id, draft in scheduled.items() if draft[0] != NO_TOKEN}
