"""`Backend.launch` on a GPU: one upload, one replay, and results that stay on the device until they are read.

A decoding step is a few launches: one drafts, one verifies, and a third hands the target's hidden states to a drafter
that reads them. Their number does not grow with the batch. With a prefill or a grammar, only the model's pass is a
graph, and not the work around it.
"""

from typing import Any

import numpy as np

from foredraft.ops.cuda.graphs import Graphs
from foredraft.ops.cuda.packing import Packed, on_device, pack, unpack, unpack_on_host
from foredraft.ops.cuda.stream import Download, Stream, Streams
from foredraft.ops.cuda.timing import Timing
from foredraft.ops.launch import Handle, Work

_NO_BYTES = np.empty(0, np.uint8)


class CudaHandle(Handle[Any]):
    """A result in a buffer that no graph writes to."""

    def __init__(self, packed: Packed, stream: Stream, timing: Timing) -> None:
        self.stream = stream
        self._packed = packed
        self._timing = timing
        self._download: Download | None = None

    @property
    def seconds(self) -> float:
        """NaN if the launch compiled a kernel or captured a graph."""
        return self._timing.seconds

    def prefetch(self) -> None:
        if not self._download and self._packed.buffer.numel():
            with self.stream.use():
                self._download = self.stream.download(self._packed.buffer)

    def read(self) -> Any:
        self.prefetch()
        return unpack_on_host(self._packed.form, self._download.wait() if self._download else _NO_BYTES)

    def ready_on(self, stream: Stream) -> Packed:
        """The result, for work that is queued from now on, on any stream of its back end."""
        if stream is not self.stream:
            stream.borrow(self._packed.buffer, self._timing.end)
        return self._packed


class Launcher:
    def __init__(self, streams: Streams, *, graphs: bool) -> None:
        self.streams = streams
        self._has_graphs = graphs
        self._graphs: dict[Stream, Graphs] = {}

    @property
    def inline(self) -> bool:
        """Whether the launch in progress has no use for graphs of its parts."""
        return not self._has_graphs or self._graphs_on(self.streams.current).inline

    def launch(self, work: Work, *inputs: object, capture: bool = True) -> tuple[Handle[Any], ...]:
        on_host, own = list(inputs), {}
        for place, each in enumerate(inputs):
            if isinstance(each, CudaHandle) and each.stream in self.streams.all:
                on_host[place], own[place] = None, each
            elif isinstance(each, Handle):
                on_host[place] = each.read()
        with self.streams.current.use() as stream:
            held = {place: handle.ready_on(stream) for place, handle in own.items()}
            timing = Timing(stream)
            if capture and self._has_graphs:
                results = self._graphs_on(stream).run(work, on_host, held)
            else:
                arguments = list(on_device(tuple(on_host), stream))
                for place, packed in held.items():
                    arguments[place] = unpack(packed)
                results = pack(work(*arguments), stream)
            timing.stop()
        return tuple([CudaHandle(packed, stream, timing) for packed in results])

    def replay(self, work: Work, tensors: object) -> list[Any]:
        """`work(tensors)` as a graph of its own, inside a launch that is not captured."""
        with self.streams.current.use() as stream:
            results = self._graphs_on(stream).run(work, [None], dict(enumerate(pack([tensors], stream))))
        return list(map(unpack, results))

    def _graphs_on(self, stream: Stream) -> Graphs:
        if stream not in self._graphs:
            self._graphs[stream] = Graphs(stream)
        return self._graphs[stream]
