"""A model's CUDA stream and CUDA graphs. Each model has its own, so that a drafter can run beside its target."""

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
"""A function that launches the kernels of a forward pass and returns its results."""

# A process may capture only one graph at a time, and Triton's interpreter may run only one kernel at a time.
_PROCESS_LOCK = threading.RLock()
_LIVE_STREAMS: "WeakSet[Stream]" = WeakSet()
_POOLED_STREAMS = 32  # PyTorch has this many streams for a device, and hands them out in turn.


class Stream:
    """One model's stream. If `device` is not a GPU, as under Triton's interpreter, kernels run as they are launched."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stream = _unused_stream(device) if device.type == "cuda" else None
        self._lock = threading.RLock() if self._stream else _PROCESS_LOCK
        self._first_graph: torch.cuda.CUDAGraph | None = None  # It keeps the pool of memory that all graphs share.
        _LIVE_STREAMS.add(self)

    @contextmanager
    def use(self) -> Iterator[None]:
        """Make this the current stream, for one thread at a time.

        It does not wait for other streams, so any work of theirs on the model's tensors must have finished.
        """
        try:
            with self._lock, _current(self._stream) if self._stream else nullcontext():
                yield
        except torch.cuda.OutOfMemoryError:
            raise ForedraftError(
                f"{self.device} ran out of memory in a pass; lower cache_tokens or max_batch, or free the GPU."
            ) from None

    def upload(self, array: NDArray[np.generic]) -> torch.Tensor:
        """Copy an array to the device without waiting. CUDA stages unpinned memory, so the array may change at once."""
        return torch.from_numpy(array).to(self.device, non_blocking=True)

    def wait(self) -> None:
        """Block until everything that was launched on the stream has finished."""
        if self._stream:
            self._stream.synchronize()

    def capture(self, work: Work) -> Work:
        """Capture `work` in a CUDA graph, without running it, and return a function that replays it.

        It must have run before, since Triton compiles on a first run and a capture does not allow that. All of the
        stream's graphs share their memory, so whatever it allocates is valid only until the next replay of any of them.
        """
        if not self._stream:
            return work
        self.wait()
        graph, pool = torch.cuda.CUDAGraph(), self._first_graph.pool() if self._first_graph else None
        with _PROCESS_LOCK, _no_collection():
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                results = work()
            finally:
                graph.capture_end()
        self._first_graph = self._first_graph or graph

        def replay() -> list[torch.Tensor]:
            graph.replay()
            return results

        return replay


def release_memory() -> None:
    """Return the memory of closed models to the driver, even if a traceback has kept them in a reference cycle."""
    with _PROCESS_LOCK:
        gc.collect()
        torch.cuda.empty_cache()


def _unused_stream(device: torch.device) -> torch.cuda.Stream:
    taken = [each._stream for each in list(_LIVE_STREAMS) if each._stream]
    for _ in range(_POOLED_STREAMS):
        if (stream := torch.cuda.Stream(device)) not in taken:
            return stream
    raise ForedraftError(f"Too many models are open on {device}; close some of them.")


@contextmanager
def _current(stream: torch.cuda.Stream) -> Iterator[None]:
    """Does what `torch.cuda.stream` does, without asking the driver again which GPUs exist, which is slow."""
    with torch.cuda.device(stream.device_index):
        previous = torch.cuda.current_stream(stream.device_index)
        torch.cuda.set_stream(stream)
        try:
            yield
        finally:
            torch.cuda.set_stream(previous)


@contextmanager
def _no_collection() -> Iterator[None]:
    """Pause the garbage collector, because freeing an old graph would abort a capture in progress."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
