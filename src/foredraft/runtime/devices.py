"""From the names of devices to back ends. `auto` takes a GPU only where it can run the model, and says why if not."""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from foredraft.errors import ForedraftError
from foredraft.ops.cores import usable_cores
from foredraft.ops.cpu.backend import CpuBackend
from foredraft.ops.protocol import Backend
from foredraft.ops.reference.backend import ReferenceBackend
from foredraft.params import check_int

_LEAST_CAPABILITY = (8, 0)  # for bf16 on the tensor cores


@dataclass(frozen=True)
class Hardware:
    target: Backend
    drafter: Backend
    draft_threads: int | None
    """The threads that are the drafter's alone. None lets each model have them all while the other rests."""

    @property
    def shares_cores(self) -> bool:
        return not (self.target.accelerated or self.drafter.accelerated)


@dataclass(frozen=True, kw_only=True)
class DeviceConfig:
    """`LLM`'s arguments about hardware."""

    device: str = "auto"
    draft_device: str | None = None
    threads: int | None = None
    draft_threads: int | None = None
    cuda_graphs: bool = False
    row_invariant: bool = False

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
        _check("device", self.device)
        if self.draft_device is not None:
            _check("draft_device", self.draft_device)
        if self.row_invariant and _kind(self.device) not in ("auto", "cpu", "cuda"):
            raise ForedraftError("The reference back end is not row-invariant; drop row_invariant or device.")


def choose_hardware(
    device_config: DeviceConfig, *, quantized: bool, check_room: Callable[[Hardware], object]
) -> Hardware:
    """`check_room` raises the error for a target that does not fit."""
    if quantized and _kind(device_config.device) not in ("auto", "cpu"):
        raise ForedraftError(
            f"device={device_config.device!r} has no quantised layers; use device='cpu', or a 16-bit model without quantize."
        )
    if device_config.device == "auto" and torch.cuda.is_available():
        try:
            if quantized:
                raise ForedraftError("Only the CPU runs quantised models; a GPU takes 16 bits, without quantize.")
            check_room(hardware := _place(replace(device_config, device="cuda")))
            return hardware
        except ForedraftError as error:
            logging.getLogger("foredraft").warning("Running on the CPU. %s", error)
    check_room(
        hardware := _place(replace(device_config, device="cpu") if device_config.device == "auto" else device_config)
    )
    return hardware


def _place(device_config: DeviceConfig) -> Hardware:
    names = [
        device_config.device,
        device_config.device if device_config.draft_device in (None, "auto") else str(device_config.draft_device),
    ]
    backends = {name: _backend(name, device_config) for name in dict.fromkeys(names)}
    return Hardware(backends[names[0]], backends[names[1]], device_config.draft_threads)


def _backend(name: str, device_config: DeviceConfig) -> Backend:
    assert device_config.threads
    match _kind(name):
        case "cpu":
            return CpuBackend(device_config.threads)
        case "reference":
            return ReferenceBackend()
        case "cuda":
            return _cuda(torch.device(name), device_config.threads, device_config)
    try:
        torch.ones(1, device=name).cpu()
    except Exception:  # each kind of device fails in its own way
        raise ForedraftError(f"This PyTorch cannot use the device {name!r}; use device='auto'.") from None
    return ReferenceBackend(device=torch.device(name))


def _cuda(device: torch.device, threads: int, device_config: DeviceConfig) -> Backend:
    device = torch.device("cpu") if os.environ.get("TRITON_INTERPRET") == "1" else _usable_gpu(device)
    try:
        from foredraft.ops.cuda.backend import CudaBackend
    except ImportError as error:
        raise ForedraftError(f"The CUDA back end needs Triton ({error}); install PyTorch's CUDA build.") from None
    backend = CudaBackend(device, threads, graphs=device_config.cuda_graphs, row_invariant=device_config.row_invariant)
    backend.try_out()
    return backend


def _usable_gpu(device: torch.device) -> torch.device:
    if not torch.cuda.is_available() or torch.version.hip:
        raise ForedraftError("PyTorch finds no NVIDIA GPU; install its CUDA build and a driver, or use device='cpu'.")
    index = torch.cuda.current_device() if device.index is None else device.index
    if index >= (count := torch.cuda.device_count()):
        raise ForedraftError(f"There is no GPU {index}; the last is cuda:{count - 1}.")
    if (capability := torch.cuda.get_device_capability(index)) < _LEAST_CAPABILITY:
        raise ForedraftError(
            f"The CUDA back end needs compute capability 8.0, and this GPU has {capability[0]}.{capability[1]}; use "
            "device='cpu'."
        )
    return torch.device("cuda", index)


def _kind(name: str) -> str:
    return name if name in ("auto", "reference") else torch.device(name).type


def _check(argument: str, name: object) -> None:
    try:
        known = isinstance(name, str) and _kind(name)
    except RuntimeError:
        known = False
    if not known:
        raise ForedraftError(
            f"There is no {argument} {name!r}; use auto, cpu, cuda, cuda:N, reference or another of PyTorch's devices."
        )
