"""A model's line of work on its GPU. Each model has its own, so a drafter runs beside its target."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import numpy as np
import torch
from numpy.typing import NDArray

from foredraft.errors import ForedraftError

Work = Callable[[], list[torch.Tensor]]

_ALONE = threading.RLock()  # one capture at a time in a process, and one kernel at a time in Triton's interpreter


class Stream:
    """On a `device` that is no GPU, as under Triton's interpreter, work is done as it is given."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._lock = threading.RLock() if self._stream else _ALONE
        self._graph_memory: torch.cuda._POOL_HANDLE | None = None

    @contextmanager
    def use(self) -> Iterator[None]:
        """Whatever else is done to the model's tensors, outside this, must have ended."""
        on_device = torch.cuda.device(self.device) if self._stream else nullcontext()
        try:
            with self._lock, on_device, torch.cuda.stream(self._stream) if self._stream else nullcontext():
                yield
        except torch.cuda.OutOfMemoryError:
            raise ForedraftError(
                f"{self.device} ran out of memory in a pass; lower cache_tokens or max_batch, or free the GPU."
            ) from None

    def upload(self, array: NDArray[np.generic]) -> torch.Tensor:
        """Without a wait. CUDA has taken its own copy of unpinned memory by the time that this returns."""
        return torch.from_numpy(array).to(self.device, non_blocking=True)

    def wait(self) -> None:
        if self._stream:
            self._stream.synchronize()

    def capture(self, work: Work) -> Work:
        """Each call of the result repeats the work, on the same memory. The next call of any of them spoils that."""
        work()  # Triton compiles and cuBLAS allocates, neither of which a capture allows
        self.wait()
        graph = torch.cuda.CUDAGraph()
        with _ALONE:
            self._graph_memory = self._graph_memory or torch.cuda.graph_pool_handle()
            graph.capture_begin(self._graph_memory, capture_error_mode="thread_local")
            try:
                results = work()
            finally:
                graph.capture_end()

        def replay() -> list[torch.Tensor]:
            graph.replay()
            return results

        return replay
