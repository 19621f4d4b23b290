"""The worker for vLLM 0.34 and later, whose model runner takes only the number of drafts from the scheduler."""

from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.platforms import current_platform
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.gpu.spec_decode.speculator import BaseSpeculator

from foredraft.errors import ForedraftError
from foredraft.vllm_plugin.settings import read_settings
from foredraft.vllm_plugin.support import NO_TOKEN, check_minedraft

if current_platform.is_cpu():
    from vllm.v1.worker.cpu_worker import CPUWorker as Worker
elif current_platform.is_cuda_alike():
    from vllm.v1.worker.gpu_worker import Worker
else:
    raise ForedraftError(f"MineDraftWorker does not run on {current_platform.device_type}; use CUDA, ROCm or a CPU.")


class _NullSpeculator(BaseSpeculator):  # type: ignore[misc]
    def __init__(self, drafts: torch.Tensor) -> None:
        self._nothing = torch.full_like(drafts, NO_TOKEN)

    def init_cudagraph_manager(self, cudagraph_mode: object) -> None:
        """It has no graphs."""

    def capture(self) -> None:
        """It has no graphs."""

    def propose(self, input_batch: Any, *args: object, **kwargs: object) -> torch.Tensor:
        return self._nothing[: input_batch.num_reqs]


class MineDraftWorker(Worker):  # type: ignore[misc]
    """Puts the scheduler's drafts where the model runner looks for its own."""

    def __init__(self, vllm_config: VllmConfig, *args: Any, **kwargs: Any) -> None:
        check_minedraft(vllm_config)  # the scheduler would check only after the target has loaded
        read_settings(vllm_config.additional_config, needs_draft=True)
        super().__init__(vllm_config, *args, **kwargs)

    def init_device(self) -> None:
        """vLLM's n-gram method is configured only to switch verification on, so its search is taken out."""
        super().init_device()
        self.model_runner.speculator = _NullSpeculator(self.model_runner.req_states.draft_tokens)

    def execute_model(self, scheduler_output: SchedulerOutput) -> Any:
        scheduled = scheduler_output.scheduled_spec_decode_tokens
        if drafts := {request_id: draft for request_id, draft in scheduled.items() if draft[0] != NO_TOKEN}:
            states = self.model_runner.req_states
            buffer = states.draft_tokens  # [request slots, longest draft], on the device
            slots = [states.req_id_to_index[request_id] for request_id in drafts]
            rows = [draft + [NO_TOKEN] * (buffer.shape[1] - len(draft)) for draft in drafts.values()]
            with torch.inference_mode():
                index = async_tensor_h2d(slots, device=buffer.device, dtype=torch.int64)
                buffer[index] = async_tensor_h2d(rows, device=buffer.device, dtype=buffer.dtype)
        return super().execute_model(scheduler_output)
