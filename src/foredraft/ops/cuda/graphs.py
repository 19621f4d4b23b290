"""Runs a function once for each form of its inputs, and from then on replays it as a CUDA graph."""

import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from types import MethodType
from typing import NamedTuple

import torch

from foredraft.ops.cuda.packing import Form, Packed, pack, to_bytes, unpack
from foredraft.ops.cuda.stream import Stream
from foredraft.ops.cuda.timing import note_first_run
from foredraft.ops.launch import Work

_MAX_GRAPHS = 256  # Beyond this many for one object's methods, the one that has waited longest is dropped.
# Work with larger results is not captured, which would keep their memory. Its arithmetic outlasts the launches.
_MAX_RESULT_BYTES = 320 << 20
_LEAST_BUFFER_BYTES = 1 << 16


class _Graph(NamedTuple):
    inputs: Sequence[torch.Tensor]
    """The static buffer for what comes from the host, and one for each input that is on the device."""
    replay: Callable[[], None]
    results: torch.Tensor
    forms: list[Form]
    sizes: list[int]


class _StaticBuffer:
    """Memory that all of a stream's graphs share. It doubles as needed, and older graphs keep the smaller buffers."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._buffer = stream.allocate(_LEAST_BUFFER_BYTES)

    def first(self, size: int) -> torch.Tensor:
        if size > len(self._buffer):
            self._buffer = self._stream.allocate(1 << (size - 1).bit_length())
        return self._buffer[:size]


class Graphs:
    """The graphs of one stream, which must be in use. They live as long as the object whose method they replay."""

    def __init__(self, stream: Stream) -> None:
        self.inline = False
        """Whether the work that is running is, or is about to be, one graph."""
        self._stream = stream
        self._inputs, self._results = _StaticBuffer(stream), _StaticBuffer(stream)
        self._by_owner: dict[int, OrderedDict[Hashable, _Graph | None]] = {}
        self._owners: dict[int, weakref.ref[object]] = {}

    def run(self, work: Work, inputs: Sequence[object], held: dict[int, Packed]) -> list[Packed]:
        """Run `work` exactly once. `held` has the inputs that are on the device, by their places among `inputs`."""
        assert not self.inline, "A launch that is captured cannot hold another."
        self.inline = True
        try:
            return self._run(work, inputs, held)
        finally:
            self.inline = False

    def _run(self, work: Work, inputs: Sequence[object], held: dict[int, Packed]) -> list[Packed]:
        owner, function = (work.__self__, work.__func__) if isinstance(work, MethodType) else (work, None)
        graphs, (form, data) = self._graphs_of(owner), to_bytes(tuple(inputs))
        key = function, form, *[(place, each.form) for place, each in held.items()]
        graph = graphs.get(key)
        sizes = [] if graph else [len(data), *(len(each.buffer) for each in held.values())]
        buffers = graph.inputs if graph else self._inputs.first(sum(sizes)).split_with_sizes(sizes)
        self._stream.upload(data, buffers[0])
        for buffer, each in zip(buffers[1:], held.values(), strict=True):
            buffer.copy_(each.buffer)
        if graph:
            graphs.move_to_end(key)
            graph.replay()
            return list(map(Packed, graph.forms, graph.results.clone().split_with_sizes(graph.sizes)))

        arguments = list(unpack(Packed(form, buffers[0])))
        for buffer, (place, each) in zip(buffers[1:], held.items(), strict=True):
            arguments[place] = unpack(Packed(each.form, buffer))
        results = pack(work(*arguments), self._stream)
        if key not in graphs:
            note_first_run()
            graphs[key] = self._capture(work, arguments, buffers, results)
        if len(graphs) > _MAX_GRAPHS:
            graphs.popitem(last=False)
        return results

    def _capture(
        self, work: Work, arguments: list[object], inputs: Sequence[torch.Tensor], results: list[Packed]
    ) -> _Graph | None:
        """Capture work that has just given these results."""
        sizes = [len(each.buffer) for each in results]
        if sum(sizes) > _MAX_RESULT_BYTES:
            return None
        stream, out, forms = self._stream, self._results.first(sum(sizes)), [each.form for each in results]
        weak = weakref.WeakMethod(work) if isinstance(work, MethodType) else weakref.ref(work)

        def run() -> None:
            alive = weak()
            assert alive
            pack(alive(*arguments), stream, out)

        return _Graph(inputs, stream.capture(run), out, forms, sizes)

    def _graphs_of(self, owner: object) -> OrderedDict[Hashable, _Graph | None]:
        if (key := id(owner)) not in self._by_owner:
            weak = weakref.ref(self)

            def forget(_: object) -> None:
                if graphs := weak():
                    del graphs._by_owner[key], graphs._owners[key]

            self._owners[key], self._by_owner[key] = weakref.ref(owner, forget), OrderedDict()
        return self._by_owner[key]
