"""The private parts of vLLM that the plugin depends on, by which a version that it has not been tested with is judged.

The table favours what would fail late or in silence: the methods that the plugin overrides, and the attributes that it
sets or first reads during a step. It cannot tell that a name has changed its meaning.
"""

import inspect
import pkgutil

_OF_SCHEDULER = {
    "vllm.v1.core.sched.scheduler:Scheduler": (
        "schedule update_from_output update_draft_token_ids shutdown running current_step num_spec_tokens"
    ),
    "vllm.v1.request:Request": (
        "next_decode_eligible_step spec_token_ids is_prefill_chunk all_token_ids num_output_tokens max_tokens "
        "cache_salt"
    ),
}
_OF_WORKER = {
    "vllm.v1.worker.gpu_worker:Worker": "init_device execute_model sample_tokens take_draft_token_ids shutdown",
    "vllm.v1.worker.gpu.model_runner:GPUModelRunner": "speculator req_states",
    "vllm.v1.worker.gpu.states:RequestState": "draft_tokens req_id_to_index",
    "vllm.v1.worker.gpu.spec_decode.speculator:BaseSpeculator": "propose",
    "vllm.v1.core.sched.output:NewRequestData": "req_id prefill_token_ids",
    "vllm.v1.outputs:AsyncModelRunnerOutput": "get_output",
    "vllm.utils.torch_utils": "async_tensor_h2d",
}
_OF_BOTH = {
    "vllm.v1.core.sched.output:SchedulerOutput": (
        "scheduled_spec_decode_tokens num_scheduled_tokens total_num_scheduled_tokens scheduled_new_reqs "
        "scheduled_cached_reqs finished_req_ids preempted_req_ids"
    ),
    "vllm.v1.outputs:ModelRunnerOutput": "req_ids sampled_token_ids",
    "vllm.v1.outputs:DraftTokenIds": "req_ids draft_token_ids",
}


def missing_interfaces(*, for_worker: bool) -> list[str]:
    """Returns the names that a worker, or else the scheduler, needs and that the installed vLLM lacks."""
    missing = []
    for path, names in (_OF_BOTH | (_OF_WORKER if for_worker else _OF_SCHEDULER)).items():
        try:
            members = _members(pkgutil.resolve_name(path))
        except (ImportError, AttributeError):
            missing.append(path)
        else:
            missing += (f"{path.rpartition(':')[2]}.{name}" for name in names.split() if name not in members)
    return missing


def _members(owner: object) -> set[str]:
    """Returns the names in a module or a class. Those of a class include all that its constructors mention."""
    names = set(dir(owner))
    for base in getattr(owner, "__mro__", ()):
        if code := getattr(inspect.unwrap(base.__init__), "__code__", None):
            names.update(code.co_names)
    return names
