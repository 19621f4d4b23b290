"""Turns the names of devices into back ends. `auto` takes a GPU only if it can run the model, and says why if not.

PyTorch takes about a second to import, so everything that needs it is in `torch_devices`, which is imported on demand.
"""

import ctypes
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass, replace

from foredraft.errors import ForedraftError
from foredraft.ops.cores import usable_cores
from foredraft.ops.cpu.backend import CpuBackend
from foredraft.ops.protocol import Backend
from foredraft.params import KVCacheDType, check_int


@dataclass(frozen=True)
class Hardware:
    """The back ends of the two models. They are the same object if the models share a device."""

    target: Backend
    drafter: Backend
    draft_threads: int | None
    """The threads that only the drafter uses. With None, each model has all the threads while the other is idle."""

    @property
    def shares_cores(self) -> bool:
        return not (self.target.accelerated or self.drafter.accelerated)


@dataclass(frozen=True, kw_only=True)
class DeviceConfig:
    """The arguments of `LLM` that concern hardware. They are checked, and `threads` is filled in, on construction."""

    device: str = "auto"
    draft_device: str | None = None
    threads: int | None = None
    draft_threads: int | None = None
    cuda_graphs: bool = True
    row_invariant: bool = True
    kv_cache_dtype: KVCacheDType | None = None

    def __post_init__(self) -> None:
        threads = usable_cores() if self.threads is None else check_int("threads", self.threads, 1, 1024)
        object.__setattr__(self, "threads", threads)
        if self.draft_threads is not None and check_int("draft_threads", self.draft_threads, 1) >= threads:
            raise ForedraftError(
                f"draft_threads leaves the target none of the {threads} threads; lower it or raise threads."
            )
        for name in ("cuda_graphs", "row_invariant"):
            if not isinstance(value := getattr(self, name), bool):
                raise ForedraftError(f"{name} must be True or False, not {value!r}.")
        _check_name("device", self.device)
        if self.draft_device is not None:
            _check_name("draft_device", self.draft_device)


def choose_hardware(
    config: DeviceConfig,
    *,
    check_room: Callable[[Hardware], object],
    default_cache: Callable[[str], KVCacheDType | None] = lambda device: None,
) -> Hardware:
    """Make the back ends. `check_room` raises a `ForedraftError` if the target does not fit on them.

    If `config` has no type for the KV cache, it is `default_cache` of the target's device, or else fp16.
    """

    def on(device: str) -> Hardware:
        dtype = config.kv_cache_dtype or default_cache(device)
        check_room(hardware := _place(replace(config, device=device, kv_cache_dtype=dtype)))
        return hardware

    if config.device != "auto":
        return on(config.device)
    if not has_nvidia_driver():
        return on("cpu")
    try:
        return on("cuda")
    except ForedraftError as error:
        reason = str(error)
    try:
        hardware = on("cpu")
    except ForedraftError as error:
        raise ForedraftError(reason if str(error) == reason else f"{reason} The CPU cannot run it: {error}") from None
    logging.getLogger("foredraft").warning("Running on the CPU. %s", reason)
    return hardware


def with_int8_cache(backend: Backend) -> Backend:
    """A back end on the same device whose KV cache takes 8 bits, to plan with."""
    return _backend(backend.device, DeviceConfig(threads=1, kv_cache_dtype="int8"))


def has_nvidia_driver() -> bool:
    """Whether an NVIDIA GPU may be usable. Without the driver's library, which PyTorch also loads, none is."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def is_cuda(backend: Backend) -> bool:
    return _type(backend.device) == "cuda"


def _place(config: DeviceConfig) -> Hardware:
    target = _backend(config.device, config)
    if config.draft_device is None or config.draft_device in ("auto", config.device):
        return Hardware(target, target, config.draft_threads)
    return Hardware(target, _backend(config.draft_device, config), config.draft_threads)


def _backend(name: str, config: DeviceConfig) -> Backend:
    assert config.threads
    dtype = config.kv_cache_dtype or "fp16"
    if _type(name) == "cpu":
        return CpuBackend(config.threads, kv_cache_dtype=dtype)
    from foredraft.runtime import torch_devices

    if _type(name) == "cuda":
        return torch_devices.cuda_backend(
            name, config.threads, graphs=config.cuda_graphs, row_invariant=config.row_invariant, kv_cache_dtype=dtype
        )
    return torch_devices.reference_backend(name, dtype)


def _type(name: str) -> str:
    """The name without its index: "cuda" for "cuda:1"."""
    return name.partition(":")[0]


def _check_name(argument: str, name: object) -> None:
    if name in ("auto", "cpu", "reference"):
        return
    from foredraft.runtime import torch_devices

    if not (isinstance(name, str) and torch_devices.is_device_name(name)):
        raise ForedraftError(
            f"There is no {argument} {name!r}; use auto, cpu, cuda, cuda:N, reference or another of PyTorch's devices."
        )
