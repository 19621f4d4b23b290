"""A model's line of work on its GPU. Each model has its own, so a drafter runs beside its target."""

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from weakref import WeakSet

import numpy as np
import torch
from numpy.typing import NDArray

from foredraft.errors import ForedraftError

Work = Callable[[], list[torch.Tensor]]

_ALONE = threading.RLock()  # one capture at a time in a process, and one kernel at a time in Triton's interpreter
_LIVE: "WeakSet[Stream]" = WeakSet()
_POOLED_STREAMS = 32  # which PyTorch hands out in turn
_MOST_GRAPHS, _MOST_GRAPH_BYTES = 256, 1 << 30  # for one model. Further sizes of pass are not captured.


class Stream:
    """On a `device` that is no GPU, as under Triton's interpreter, work is done as it is given."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stream = _unused_stream(device) if device.type == "cuda" else None
        self._lock = threading.RLock() if self._stream else _ALONE
        self._graph_memory: torch.cuda._POOL_HANDLE | None = None
        # None may go before the others, since a graph takes its stream's cuBLAS workspace with it.
        self._graphs: list[torch.cuda.CUDAGraph] = []
        self._graph_bytes = 0
        _LIVE.add(self)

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
        if len(self._graphs) >= _MOST_GRAPHS or self._graph_bytes >= _MOST_GRAPH_BYTES:
            return work
        work()  # Triton compiles and cuBLAS allocates, neither of which a capture allows
        self.wait()
        self._graphs.append(graph := torch.cuda.CUDAGraph())
        with _ALONE, _no_collection():
            self._graph_memory = self._graph_memory or torch.cuda.graph_pool_handle()
            graph.capture_begin(self._graph_memory, capture_error_mode="thread_local")
            try:
                results = work()
            finally:
                graph.capture_end()
        self._graph_bytes += sum(result.nbytes for result in results)

        def replay() -> list[torch.Tensor]:
            graph.replay()
            return results

        return replay


def release_memory() -> None:
    """Give the driver what closed models held, which a traceback may have kept in a cycle."""
    with _ALONE:
        gc.collect()
        torch.cuda.empty_cache()


def _unused_stream(device: torch.device) -> torch.cuda.Stream:
    taken = [each._stream for each in list(_LIVE) if each._stream]
    for _ in range(_POOLED_STREAMS):
        if (stream := torch.cuda.Stream(device)) not in taken:
            return stream
    raise ForedraftError(f"Too many models are open on {device}; close some of them.")


@contextmanager
def _no_collection() -> Iterator[None]:
    """To free an old graph would end a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
