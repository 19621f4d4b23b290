"""What is refused at start, on vLLM's real configuration objects."""

from functools import reduce

import pytest
import torch
from vllm import EngineArgs
from vllm.platforms import current_platform
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request
from vllm_engines import COMMON, DRAFT, TARGET, minedraft, plugin

from foredraft import ForedraftError, vllm_plugin
from foredraft.vllm_plugin.support import check_minedraft, check_version, checked_settings, has_proposers


def configure(**arguments):
    return EngineArgs(TARGET, **(COMMON | minedraft() | arguments)).create_engine_config()


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"speculative_config": None}, "needs speculative_config"),
        (
            {"speculative_config": {"method": "draft_model", "model": DRAFT, "num_speculative_tokens": 2}},
            "needs speculative_config",
        ),
        ({"scheduler_cls": None}, "needs scheduler_cls"),
        ({"additional_config": {}}, "No drafter is named"),
        (minedraft(draft_device="cuda"), "sees no NVIDIA GPU"),
    ],
)
def test_missing_or_wrong_flags_are_named(arguments, named):
    config = configure(**arguments)
    with pytest.raises(ForedraftError, match=named):
        (vllm_plugin.NullProposer if has_proposers() else vllm_plugin.MineDraftWorker)(config)


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("scheduler_config.async_scheduling", True),
        ("parallel_config.pipeline_parallel_size", 2),
        ("parallel_config.data_parallel_size", 2),
        ("parallel_config.distributed_executor_backend", "external_launcher"),
        ("speculative_config.num_speculative_tokens_per_batch_size", [(1, 8, 2)]),
    ],
)
def test_an_unsupported_setting_is_named(path, value):
    """The values are set afterwards, since vLLM itself would change or refuse some of them on a CPU."""
    config = configure()
    check_minedraft(config)
    *owners, name = path.split(".")
    setattr(reduce(getattr, owners, config), name, value)
    with pytest.raises(ForedraftError, match=name):
        check_minedraft(config)


@pytest.mark.skipif(has_proposers(), reason="the worker is for vLLM 0.34 and later")
def test_the_worker_is_required():
    with pytest.raises(ForedraftError, match="needs worker_cls"):
        check_minedraft(configure(worker_cls="auto"))


@pytest.mark.skipif(has_proposers(), reason="the workers are for vLLM 0.34 and later")
@pytest.mark.parametrize(
    ("drafter", "arguments", "named"),
    [
        ("Lookup", {"speculative_config": None}, "LookupWorker needs speculative_config"),
        ("SmallModel", {"additional_config": {}}, "No drafter is named"),
    ],
)
def test_a_drafting_worker_names_what_it_lacks(drafter, arguments, named):
    config = configure(scheduler_cls=None, **(plugin(drafter) | arguments))
    with pytest.raises(ForedraftError, match=named):
        getattr(vllm_plugin, f"{drafter}Worker")(config)


@pytest.mark.skipif(not has_proposers(), reason="vLLM 0.34 has only the V2 runner")
def test_the_v2_runner_is_refused(monkeypatch):
    config = configure()
    monkeypatch.setattr(type(config), "use_v2_model_runner", True)
    with pytest.raises(ForedraftError, match="VLLM_USE_V2_MODEL_RUNNER"):
        check_minedraft(config)


def test_recurrent_layers_are_refused(monkeypatch):
    config = configure()
    monkeypatch.setattr(type(config.model_config), "is_hybrid", True)
    with pytest.raises(ForedraftError, match="recurrent layers"):
        check_minedraft(config)


def test_the_targets_gpus_and_memory_are_read_from_the_config(monkeypatch):
    config = configure(**minedraft(draft_device="cuda:1"))
    config.cache_config.gpu_memory_utilization, config.cache_config.kv_cache_memory_bytes = 1.0, None
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(type(current_platform), "is_cuda", lambda _: True)
    checked_settings(config, needs_draft=True)
    config.parallel_config.assigned_physical_gpu_ids = [1]
    with pytest.raises(ForedraftError, match="takes all the memory of cuda:1"):
        checked_settings(config, needs_draft=True)


@pytest.mark.skipif(has_proposers(), reason="the interfaces are those of the newest vLLM")
def test_a_newer_vllm_is_judged_by_its_interfaces(monkeypatch, log):
    for name in ("MineDraftScheduler", "MineDraftWorker"):
        check_version("9.0.0", name)
        assert f"{name} has not been tested with vLLM 9.0.0" in log.text
    monkeypatch.delattr(Scheduler, "update_draft_token_ids")
    monkeypatch.delattr(Scheduler.__base__, "update_draft_token_ids")
    monkeypatch.setattr(Request, "__init__", lambda self: None)
    with pytest.raises(ForedraftError, match=r"lacks Scheduler.update_draft_token_ids, Request.next_decode_eligible"):
        check_version("9.0.0", "MineDraftScheduler")
