"""Runs a forward function for any rows. Each size of pass has static buffers, and is replayed as a CUDA graph."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch

from foredraft.ops.cache_spec import CacheSpec
from foredraft.ops.cuda.layout.inputs import Inputs, sizes_of
from foredraft.ops.cuda.layout.sections import capacity
from foredraft.ops.cuda.layout.tracer import Tracer
from foredraft.ops.cuda.ops import CudaOps
from foredraft.ops.cuda.results import CudaResults
from foredraft.ops.cuda.stream import Stream, Work
from foredraft.ops.logits import OnDevice
from foredraft.ops.protocol import Forward
from foredraft.ops.rows import Rows

_MAX_GRAPHS = 256  # Beyond this many, the one that has waited longest is dropped.
# A pass with larger results is not captured, which would keep their memory. Its arithmetic outlasts the launches.
_MAX_RESULT_BYTES = 320 << 20


class _Pass(NamedTuple):
    inputs: list[Inputs]
    """Those of the ordinary rows, and of any auxiliary rows."""
    work: Work


class Passes:
    """The `Runner` for one forward function."""

    def __init__(
        self,
        forward: Forward,
        spec: CacheSpec,
        make_ops: Callable[[Sequence[Inputs]], CudaOps],
        stream: Stream,
        *,
        graphs: bool,
    ) -> None:
        tracer: Any = Tracer(spec)
        self._result_rows = forward(tracer)
        self._sections = [each.sections for each in (tracer, tracer.aux_tracer) if each]
        self._forward, self._make_ops, self._stream, self._graphs = forward, make_ops, stream, graphs
        self._passes: OrderedDict[Hashable, _Pass] = OrderedDict()
        self._results: dict[tuple[int, torch.dtype], torch.Tensor] = {}

    def __call__(self, rows: Rows) -> list[OnDevice]:
        parts, stream = [rows] if rows.aux_rows is None else [rows, rows.aux_rows], self._stream
        plans = [{each: each.plan(part) for each in own} for part, own in zip(parts, self._sections, strict=True)]
        sizes = tuple(map(sizes_of, plans))
        with stream.use():
            known = self._passes.get(sizes)
            ready = known or self._prepare([Inputs(each, stream.device) for each in plans])
            for inputs, own, part in zip(ready.inputs, plans, parts, strict=True):
                inputs.upload(own, part.input_embeds)
            padded = ready.work()
            results = [value[: own.count(rows)] for value, own in zip(padded, self._result_rows, strict=True)]
            if known:  # The next replay overwrites the results, so the caller gets copies.
                results = [value.clone() for value in results]
                self._passes.move_to_end(sizes)
            elif self._graphs and sum(value.nbytes for value in padded) <= _MAX_RESULT_BYTES:
                self._passes[sizes] = _Pass(ready.inputs, self._capture(ready.work, padded))
                if len(self._passes) > _MAX_GRAPHS:
                    self._passes.popitem(last=False)
            stream.wait()  # The row budget times each pass by the host's clock.
        return [OnDevice(CudaResults(each, stream), each.shape[1], range(len(each)), each.shape[1]) for each in results]

    def _prepare(self, inputs: list[Inputs]) -> _Pass:
        forward, make_ops = self._forward, self._make_ops
        return _Pass(inputs, lambda: [value.contiguous() for value in forward(make_ops(inputs))])

    def _capture(self, work: Work, results: list[torch.Tensor]) -> Work:
        """Capture work that has just given these results. To save memory, all graphs share the buffers for them."""
        buffers = []
        for index, like in enumerate(results):
            if len(self._results.get(key := (index, like.dtype), ())) < len(like):
                self._results[key] = like.new_empty((capacity(len(like), 16, 2), like.shape[1]))
            buffers.append(self._results[key][: len(like)])
        return self._stream.capture(lambda: list(map(torch.Tensor.copy_, buffers, work())))
