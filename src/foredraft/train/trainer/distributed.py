"""The processes of a data-parallel run, and the display on which the main process reports progress."""

import os
import time
from datetime import timedelta
from typing import Any, Protocol

import torch

from foredraft.errors import ForedraftError
from foredraft.ops.cores import usable_cores

_PATIENCE = timedelta(hours=6)  # A process waits this long at a barrier for the others.
_PROBE_SIZE = 384
_CPU_EFFICIENCY = 0.4  # Training reaches about this share of the speed of one matrix product.
_GPU_FLOPS = 2e13  # This is an assumption, as no real run has been timed on a GPU.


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
        try:
            from accelerate import Accelerator, InitProcessGroupKwargs
        except ImportError:
            raise ForedraftError("Training needs Accelerate; run `pip install 'foredraft[train]'`.") from None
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
        narrow, wide = self.mean(_product_seconds(torch.bfloat16), _product_seconds(torch.float32))
        return torch.bfloat16 if narrow < wide else torch.float32

    def flops(self) -> float:
        """Returns roughly how many floating-point operations a second all the processes reach in training."""
        if self.device.type != "cpu":
            return self.size * _GPU_FLOPS
        seconds = min(_product_seconds(torch.bfloat16), _product_seconds(torch.float32))
        return self.size * _CPU_EFFICIENCY * 2 * _PROBE_SIZE**3 / seconds


def _product_seconds(dtype: torch.dtype) -> float:
    matrix, times = torch.ones(_PROBE_SIZE, _PROBE_SIZE, dtype=dtype), []
    for _ in range(5):
        started = time.perf_counter()
        torch.mm(matrix, matrix.T)
        times.append(time.perf_counter() - started)
    return min(times)
