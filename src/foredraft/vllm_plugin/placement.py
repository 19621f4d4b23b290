"""Decides, inside vLLM, on which device the drafter's process runs.

GPUs are numbered as PyTorch numbers them in the process that decides, so `cuda:1` is the second entry of
`CUDA_VISIBLE_DEVICES`. vLLM hides no GPU from its own processes. The drafter's process imports this module too, so
PyTorch and vLLM are imported on demand.
"""

import os
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Any

from foredraft.errors import ForedraftError
from foredraft.vllm_plugin.settings import PluginSettings

if TYPE_CHECKING:
    from vllm.config import VllmConfig


@dataclass(frozen=True)
class Placement:
    name: str = "cpu"
    """What the user calls the device, such as "cuda:4"."""
    gpu: str = ""
    """The process's `CUDA_VISIBLE_DEVICES`."""
    shared_bytes: int | None = None
    """The most memory that it may take, if the target is on the same GPU."""

    @property
    def device(self) -> str:
        """The engine's name for it in the drafter's process, which sees at most one GPU."""
        return "cuda" if self.gpu else "cpu"


def place(settings: PluginSettings, config: "VllmConfig") -> Placement:
    """Returns the placement that `draft_device` asks for, or refuses one that cannot work."""
    if (device := settings.device) == "cpu":
        return Placement()
    if not (visible := _visible_gpus()):
        raise ForedraftError(
            f"draft_device is {device}, and vLLM sees no NVIDIA GPU; check CUDA_VISIBLE_DEVICES and that PyTorch is "
            "built for CUDA, or use cpu."
        )
    taken = _target_gpus(config.parallel_config, len(visible))
    spare = (index for index in range(len(visible)) if index not in taken)
    index = next(spare, 0) if device == "cuda" else int(device.removeprefix("cuda:"))
    if index >= len(visible):
        raise ForedraftError(
            f"There is no draft_device {device}; the last is cuda:{len(visible) - 1}. The numbers count the entries of "
            "CUDA_VISIBLE_DEVICES, which must list the drafter's GPU as well as the target's."
        )
    shared_bytes = _bytes_left(config.cache_config, index) if index in taken else None
    return Placement(f"cuda:{index}", visible[index], shared_bytes)


def _visible_gpus() -> list[str]:
    """Returns the number on the machine, or the UUID, of each NVIDIA GPU. Counting them makes no CUDA context."""
    import torch

    count = torch.cuda.device_count() if torch.version.cuda else 0
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    return [each.strip() for each in listed.split(",")][:count] if listed else [*map(str, range(count))]


def _target_gpus(parallel: Any, count: int) -> list[int]:
    """The target takes the first of the visible GPUs, unless it has been assigned others."""
    platform, assigned = _platform(), parallel.assigned_physical_gpu_ids
    if not platform.is_cuda():
        return []
    if assigned is None:
        return [*range(parallel.local_world_size)]
    return [index for index in range(count) if platform.visible_device_id_to_physical_device_id(index) in assigned]


def _bytes_left(cache: Any, index: int) -> int:
    """Returns the most memory that vLLM leaves free on a GPU of the target's."""
    # A cache of a given size overrides the fraction. Recent versions take all the memory if neither is set.
    share_left = 1 if cache.kv_cache_memory_bytes else 1 - (cache.gpu_memory_utilization or 1)
    if not share_left:
        raise ForedraftError(
            f"The target takes all the memory of cuda:{index}; set gpu_memory_utilization (--gpu-memory-utilization) "
            "to leave some for the drafter, or choose another draft_device."
        )
    return int(share_left * _platform().get_device_total_memory())


def _platform() -> Any:
    return import_module("vllm.platforms").current_platform
