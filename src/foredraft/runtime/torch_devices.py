"""The devices that need PyTorch: NVIDIA GPUs, and the reference back end. CPU inference never imports this module."""

import os

from foredraft.errors import ForedraftError, needing_extra
from foredraft.ops.protocol import Backend
from foredraft.params import KVCacheDType

with needing_extra("gpu", "A GPU"):
    import torch

from foredraft.ops.reference.backend import ReferenceBackend

_LEAST_CAPABILITY = (8, 0)  # The kernels use bf16 on the tensor cores.


def is_device_name(name: str) -> bool:
    try:
        torch.device(name)
    except RuntimeError:
        return False
    return True


def free_bytes(device: str) -> int:
    """A GPU's free memory, including what PyTorch still holds from models that have been closed."""
    from foredraft.ops.cuda.stream import release_memory

    release_memory()
    return torch.cuda.mem_get_info(device)[0]


def reference_backend(name: str, kv_cache_dtype: KVCacheDType) -> Backend:
    """The reference back end, on the CPU if `name` is "reference", and otherwise on that device of PyTorch's."""
    if name == "reference":
        return ReferenceBackend(kv_cache_dtype=kv_cache_dtype)
    try:
        torch.ones(1, device=name).cpu()
    except Exception:  # Each type of device fails in its own way.
        raise ForedraftError(f"This PyTorch cannot use the device {name!r}; use device='auto'.") from None
    return ReferenceBackend(device=torch.device(name), kv_cache_dtype=kv_cache_dtype)


def cuda_backend(
    name: str, threads: int, *, graphs: bool, row_invariant: bool, kv_cache_dtype: KVCacheDType
) -> Backend:
    """The CUDA back end, once it has run a kernel. Under Triton's interpreter it runs on the CPU, for tests."""
    device = torch.device("cpu") if os.environ.get("TRITON_INTERPRET") == "1" else _usable_gpu(torch.device(name))
    try:
        from foredraft.ops.cuda.backend import CudaBackend
    except ImportError as error:
        raise ForedraftError(f"The CUDA back end needs Triton ({error}); install PyTorch's CUDA build.") from None
    backend = CudaBackend(device, threads, graphs=graphs, row_invariant=row_invariant, kv_cache_dtype=kv_cache_dtype)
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
