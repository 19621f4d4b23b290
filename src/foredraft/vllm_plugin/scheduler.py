"""A vLLM scheduler that verifies one half of its requests while another process drafts for the other half.

In vLLM 0.32 and 0.33 it needs the V1 model runner, which re-adds a resting request in time proportional to its context.
"""

import logging
import time
from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput
from vllm.v1.request import Request

from foredraft.vllm_plugin.batch_split import split
from foredraft.vllm_plugin.drafter_client import DrafterClient, describe_target
from foredraft.vllm_plugin.planner import PLAIN, Planner
from foredraft.vllm_plugin.settings import read_settings
from foredraft.vllm_plugin.support import NO_TOKEN, check_minedraft

_log = logging.getLogger("vllm.foredraft")


class MineDraftScheduler(Scheduler):  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        check_minedraft(self.vllm_config)
        settings = read_settings(self.vllm_config.additional_config, needs_draft=True)
        self._planner = Planner(self.num_spec_tokens, adaptive=settings.adaptive, may_overlap=True)
        caching = self.cache_config.enable_prefix_caching
        self.drafter: DrafterClient[Request] = DrafterClient(
            describe_target(self.vllm_config, settings),
            self._planner,
            may_share=lambda request: caching and request.cache_salt is None,
        )
        self._rested: set[Request] = set()
        self._step_started = 0.0
        self.steps = 0
        self.overlapped_steps = 0
        """The number of steps during which the drafter was working on a job."""

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        self._sync_running()
        self._take_drafts()
        decoding = [request for request in self.running if not request.is_prefill_chunk]
        plan = self._planner.plan(len(decoding)) if self.drafter.ready else PLAIN
        overlapped = False
        if plan.overlap:
            _, resting = split(decoding, self._rested)
            # The base method increments current_step, and then skips requests that are not yet eligible.
            for request in resting:
                request.next_decode_eligible_step = self.current_step + 2
            overlapped = self._ask_for_drafts(resting, plan.length)
        elif self._ask_for_drafts(decoding, plan.length):
            self._take_drafts()

        self._step_started = time.perf_counter()
        output = super().schedule(*args, **kwargs)
        self._sync_running()  # The drafter can now prefill new prompts while the target does.
        self._rested = {request for request in decoding if request.request_id not in output.num_scheduled_tokens}
        if output.total_num_scheduled_tokens:
            self.steps += 1
            self.overlapped_steps += overlapped
        return output

    def update_from_output(self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput) -> Any:
        sampled = dict(zip(model_runner_output.req_ids, model_runner_output.sampled_token_ids or (), strict=False))
        outcomes = [
            (len(draft), len(sampled[request_id]) - 1)
            for request_id, draft in scheduler_output.scheduled_spec_decode_tokens.items()
            if draft[0] != NO_TOKEN
        ]
        outputs = super().update_from_output(scheduler_output, model_runner_output)
        if rows := scheduler_output.total_num_scheduled_tokens:
            self._planner.record_step(rows, time.perf_counter() - self._step_started)
            self._planner.record_acceptance(outcomes)
        return outputs

    def update_draft_token_ids(self, draft_token_ids: DraftTokenIds) -> None:
        """Ignores the worker's proposals, which would overwrite the drafter's."""

    def shutdown(self) -> None:
        _log.info("A draft was under way in %d of %d steps.", self.overlapped_steps, self.steps)
        self.drafter.close()
        super().shutdown()

    def _sync_running(self) -> None:
        self.drafter.sync({request: request.all_token_ids for request in self.running})

    def _ask_for_drafts(self, requests: list[Request], length: int) -> bool:
        """Submits a job. Drafts stop short of a request's last token, which the target produces anyway."""
        return self.drafter.submit(
            {
                request: min(length, request.max_tokens - request.num_output_tokens - 1)
                for request in requests
                if not request.spec_token_ids
            }
        )

    def _take_drafts(self) -> None:
        """Hands finished drafts to vLLM, whose base method trims each to what the request's grammar allows."""
        drafts = self.drafter.collect()
        super().update_draft_token_ids(DraftTokenIds([each.request_id for each in drafts], list(drafts.values())))
