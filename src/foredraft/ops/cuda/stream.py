"""A back end's CUDA streams, and all that it asks of the CUDA runtime: copies, events and captures.

If the device is not a GPU, as under Triton's interpreter, kernels run as they are launched.
"""

import gc
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, cached_property
from typing import Any
from weakref import WeakSet

import numpy as np
import torch
from numpy.typing import NDArray

from foredraft.errors import ForedraftError
from foredraft.ops.cuda import tiles
from foredraft.ops.protocol import ExecutionContext

ALIGNMENT = 16
"""Triton would compile a kernel again for a pointer that is not a multiple of this."""

# A process may capture only one graph at a time, and Triton's interpreter may run only one kernel at a time.
_PROCESS_LOCK = threading.RLock()
_LIVE_STREAMS: "WeakSet[Stream]" = WeakSet()
_POOLED_STREAMS = 32  # PyTorch has this many streams for a device, and hands them out in turn.


class Stream:
    """A queue of work on the device, with the memory that only one kernel or graph at a time may use."""

    def __init__(self, device: torch.device, main: "Stream | None" = None) -> None:
        """The main stream is the device's default one, so that it follows whatever loaded the weights."""
        self.device = device
        self.arrived: Counter[int] = main.arrived if main else Counter()
        """For each stream of the back end, how many of its downloads the host knows to be complete."""
        self._queued = Counter[int]()  # the downloads of each stream that precede whatever is queued here next
        self._stream: Any = None
        self._taken: list[torch.cuda.Stream] = []
        self._is_capturing = False
        self._first_graph: torch.cuda.CUDAGraph | None = None  # It keeps the pool of memory that all graphs share.
        _LIVE_STREAMS.add(self)
        if device.type == "cuda":
            self._stream = self._take_stream() if main else torch.cuda.default_stream(device)
        self._lock = threading.RLock() if self._stream else _PROCESS_LOCK
        with self.use():
            self.arrivals = torch.zeros(tiles.MOST_ARRIVALS, dtype=torch.int32, device=device)
            self.zeros = torch.zeros(ALIGNMENT, dtype=torch.uint8, device=device)

    @contextmanager
    def use(self) -> Iterator["Stream"]:
        """Make this the current stream, for one thread at a time. The methods that queue anything need that."""
        try:
            with self._lock:
                if self._stream and not self._is_capturing:
                    with _current(self._stream):
                        yield self
                else:
                    yield self
        except torch.cuda.OutOfMemoryError:
            raise ForedraftError(
                f"{self.device} ran out of memory in a pass; lower cache_tokens or max_batch, or free the GPU."
            ) from None

    def allocate(self, size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self.device)

    def upload(self, data: bytes, buffer: torch.Tensor) -> None:
        """Fill the buffer without waiting. PyTorch reuses the pinned memory only once the device has read it."""
        assert not self._is_capturing, "A graph cannot upload."
        if data:
            staged = self._pinned(len(data))
            staged.numpy().data[:] = data
            buffer.copy_(staged, non_blocking=True)

    def download(self, buffer: torch.Tensor) -> "Download":
        """Queue a copy of the buffer to the host."""
        assert not self._is_capturing, "A graph cannot download."
        staged = self._pinned(buffer.numel())
        staged.copy_(buffer, non_blocking=True)
        self._queued = queued = self._queued.copy()
        queued[id(self)] += 1
        return Download(staged, self.event(), self, queued)

    def event(self, *, timed: bool = False) -> Any:
        """An event that happens when all that is queued so far has finished."""
        return self._stream.record_event(torch.cuda.Event(enable_timing=timed)) if self._stream else _HostEvent()

    def wait(self, event: Any) -> None:
        """Block the host until the event."""
        event.synchronize()

    def follow(self, other: "Stream") -> None:
        """Have later work wait for all that is queued on another stream."""
        with self._lock:
            self._queued = self._queued | other._queued
            if self._stream:
                self._stream.wait_stream(other._stream)

    def borrow(self, buffer: torch.Tensor, filled: Any) -> None:
        """Have later work wait until another stream has filled its buffer, and keep that stream from reusing it."""
        if self._stream:
            self._stream.wait_event(filled)
            buffer.record_stream(self._stream)

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """Capture `work` in a CUDA graph, without running it, and return a function that replays it.

        It must have run before, since Triton compiles on a first run and a capture does not allow that. All of the
        stream's graphs share their memory, so it must leave its results in buffers that were allocated before.
        """
        if not self._stream:
            return work
        graph, pool = torch.cuda.CUDAGraph(), self._first_graph.pool() if self._first_graph else None
        with _PROCESS_LOCK, _no_collection(), _current(self._capture_stream):
            graph.capture_begin(pool, capture_error_mode="thread_local")
            self._is_capturing = True
            try:
                work()
            finally:
                self._is_capturing = False
                graph.capture_end()
        self._first_graph = self._first_graph or graph
        return graph.replay

    @cached_property
    def _capture_stream(self) -> torch.cuda.Stream:
        """Nothing else is ever queued here. It is not shared, because its graphs use its workspace for cuBLAS."""
        return self._take_stream()

    def _take_stream(self) -> torch.cuda.Stream:
        with _PROCESS_LOCK:
            taken = [stream for each in list(_LIVE_STREAMS) for stream in each._taken]
            for _ in range(_POOLED_STREAMS):
                if (stream := torch.cuda.Stream(self.device)) not in taken:
                    self._taken.append(stream)
                    return stream
        raise ForedraftError(f"Too many models are open on {self.device}; close some of them.")

    def _pinned(self, size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8, pin_memory=self._stream is not None)


class Download:
    """A copy to the host that has been queued."""

    def __init__(self, staged: torch.Tensor, event: Any, stream: Stream, queued: Counter[int]) -> None:
        self._staged, self._event, self._stream, self._queued = staged, event, stream, queued

    def wait(self) -> NDArray[np.uint8]:
        """The bytes. The host does not wait if it has already waited for a download that follows this one."""
        arrived, own = self._stream.arrived, id(self._stream)
        if arrived[own] < self._queued[own]:
            self._stream.wait(self._event)
            arrived |= self._queued
        return self._staged.numpy().copy()  # Pinned memory is scarce, so no array that the caller keeps may hold it.


class Streams(threading.local):
    """A main stream, and one for each execution context that has been entered. Each thread has its `current` one."""

    def __init__(self, streams: list[Stream]) -> None:
        """`streams` holds only the main one at first. All threads share the list."""
        self.all = streams
        self.current = streams[0]
        self.device = self.current.device

    def execution_context(self) -> ExecutionContext:
        main = self.all[0]

        @cache
        def side() -> Stream:
            self.all.append(stream := Stream(self.device, main))
            return stream

        @contextmanager
        def context() -> Iterator[None]:
            previous, self.current = self.current, side()
            try:
                self.current.follow(main)
                yield
            finally:
                self.current = previous

        return context

    def join(self) -> None:
        main, *others = self.all
        for other in others:
            main.follow(other)


class _HostEvent:
    """Stands in for a CUDA event where the host does the work."""

    def __init__(self) -> None:
        self._time = time.perf_counter()

    def synchronize(self) -> None:
        pass

    def elapsed_time(self, end: "_HostEvent") -> float:
        return 1000 * (end._time - self._time)


def release_memory() -> None:
    """Return the memory of closed models to the driver, even if a traceback has kept them in a reference cycle."""
    with _PROCESS_LOCK:
        gc.collect()
        torch.cuda.empty_cache()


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
