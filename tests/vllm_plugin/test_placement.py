"""Where the drafter runs, on imitations of a machine with GPUs."""

from types import SimpleNamespace as Fields

import pytest
import torch

from foredraft import ForedraftError
from foredraft.vllm_plugin import placement
from foredraft.vllm_plugin.placement import Placement, place
from foredraft.vllm_plugin.settings import PluginSettings


@pytest.fixture
def placed(monkeypatch):
    def placed(device, *, gpus=5, listed=None, ranks=4, assigned=None, share=None, cache_bytes=None):
        """Each GPU has 1,000 bytes. With no ranks, the target is on the CPU."""
        platform = Fields(
            is_cuda=lambda: ranks > 0,
            get_device_total_memory=lambda: 1000,
            visible_device_id_to_physical_device_id=lambda index: int(listed.split(",")[index]) if listed else index,
        )
        monkeypatch.setattr(placement, "_platform", lambda: platform)
        monkeypatch.setattr(torch.version, "cuda", "13.0")
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        if listed is not None:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", listed)
        config = Fields(
            parallel_config=Fields(local_world_size=ranks, assigned_physical_gpu_ids=assigned),
            cache_config=Fields(gpu_memory_utilization=share, kv_cache_memory_bytes=cache_bytes),
        )
        return place(PluginSettings(device=device), config)

    return placed


@pytest.mark.parametrize(
    ("device", "machine", "expected"),
    [
        ("cuda:4", {}, ("cuda:4", "4")),
        ("cuda:4", {"listed": "7,6,5,4, 2"}, ("cuda:4", "2")),
        ("cuda", {"gpus": 2, "ranks": 1, "listed": "GPU-aa,GPU-bb"}, ("cuda:1", "GPU-bb")),
        ("cuda", {"gpus": 3, "ranks": 2, "listed": "5,6,7", "assigned": [5, 7]}, ("cuda:1", "6")),
        ("cuda", {"ranks": 0}, ("cuda:0", "0")),
        ("cuda", {"gpus": 4, "share": 0.75}, ("cuda:0", "0", 250)),
        ("cuda:3", {"cache_bytes": 100}, ("cuda:3", "3", 1000)),
        ("cuda", {"gpus": 8}, ("cuda:4", "4")),
        ("cpu", {}, ("cpu", "")),
    ],
)
def test_the_drafter_is_given_one_gpu_at_most(placed, device, machine, expected):
    assert placed(device, **machine) == Placement(*expected)


@pytest.mark.parametrize(
    ("device", "machine", "named"),
    [
        ("cuda", {"gpus": 0, "listed": ""}, "sees no NVIDIA GPU"),
        ("cuda:4", {"gpus": 4, "listed": "4,5,6,7"}, "the last is cuda:3.*CUDA_VISIBLE_DEVICES"),
        ("cuda:2", {}, "all the memory of cuda:2; set gpu_memory_utilization"),
    ],
)
def test_a_gpu_that_is_missing_or_full_is_refused(placed, device, machine, named):
    with pytest.raises(ForedraftError, match=named):
        placed(device, **machine)
