"""The processes of a data-parallel run, and the display on which the main process reports progress."""

import os
import time
from datetime import timedelta
from functools import cache
from typing import Any, Protocol

import torch

from foredraft.errors import needing_extra
from foredraft.ops.cores import usable_cores

_PATIENCE = timedelta(hours=6)  # A process waits this long at a barrier for the others.
_PROBE_SIZE, _GPU_PROBE_SIZE = 384, 4096
_EFFICIENCY = 0.4  # Training reaches about this share of the speed of one matrix product.


class Display(Protocol):
    def note(self, text: str) -> None: ...

    def progress(self, title: str, fraction: float, detail: str) -> None: ...


class _Silent:
    def note(self, text: str) -> None:
        pass

    def progress(self, title: str, fraction: float, detail: str) -> None:
        pass


class Processes:
    """This process's view of a run: either it is alone, or `accelerate launch` started several.

    All the processes must see the same folders.
    """

    def __init__(self, device: str, threads: int | None, display: Display) -> None:
        with needing_extra("train", "Training"):
            from accelerate import Accelerator, InitProcessGroupKwargs
            from accelerate.state import AcceleratorState
        # Accelerate would keep the device of the process's first run. A process group that exists is used again.
        AcceleratorState._reset_state(reset_partial_state=True)
        cpu = device == "cpu" or not torch.cuda.is_available()
        group = InitProcessGroupKwargs(backend=None, timeout=_PATIENCE)
        self.accelerator: Any = Accelerator(cpu=cpu, mixed_precision="no", kwargs_handlers=[group])
        self.size: int = self.accelerator.num_processes
        self.index: int = self.accelerator.process_index
        self.is_main = self.index == 0
        self.device: torch.device = self.accelerator.device
        self.display: Display = display if self.is_main else _Silent()
        self.threads = threads or max(1, usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
        torch.set_num_threads(self.threads)

    def barrier(self) -> None:
        self.accelerator.wait_for_everyone()

    def mean(self, *values: float) -> list[float]:
        """Averages each value over all processes, so that they all take the same decisions."""
        total = self.accelerator.reduce(torch.tensor(values, dtype=torch.float64, device=self.device), "sum")
        return [value / self.size for value in total.tolist()]

    def product_dtype(self) -> torch.dtype:
        """Returns the type for matrix products: bf16 if the hardware supports it, and otherwise float32.

        A CPU without bf16 instructions emulates them many times more slowly, so on a CPU both types are timed.
        """
        if self.device.type != "cpu":
            return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float32
        narrow, wide = self.mean(*(_product_flops(dtype, self.device) for dtype in (torch.bfloat16, torch.float32)))
        return torch.bfloat16 if narrow > wide else torch.float32

    def flops(self) -> float:
        """Returns roughly how many floating-point operations a second each process reaches in training."""
        return _EFFICIENCY * self.mean(_product_flops(self.product_dtype(), self.device))[0]

    def gpu_bytes(self) -> int | None:
        """Returns the least free memory of any process's GPU, or None on a CPU."""
        if self.device.type == "cpu":
            return None
        torch.cuda.empty_cache()
        free, _ = torch.cuda.mem_get_info(self.device)
        return int(self.accelerator.gather(torch.tensor([free], device=self.device)).min())


@cache
def _product_flops(dtype: torch.dtype, device: torch.device) -> float:
    """Times a product of two square matrices. Reading one of its values makes the host wait for a GPU."""
    size = _PROBE_SIZE if device.type == "cpu" else _GPU_PROBE_SIZE
    matrix, times = torch.ones(size, size, dtype=dtype, device=device), []
    for _ in range(5):
        started = time.perf_counter()
        torch.mm(matrix, matrix.T)[0, 0].item()
        times.append(time.perf_counter() - started)
    return 2 * size**3 / min(times)
