"""A GPU that does nothing, on which the host's share of a step can be counted and timed on any machine.

It is the CUDA back end on CPU tensors. Triton's kernels are not run, and a graph's replay gives its first run's results
again. Every row's best tokens are 0, 1, 2 and so on, and the target takes the best for the first few of a step.
"""

import os
import time
from collections import Counter
from contextlib import ExitStack, nullcontext
from typing import NamedTuple
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.jit import KernelInterface

from foredraft.ops.cuda.graphs import Graphs
from foredraft.ops.cuda.passes import Passes
from foredraft.ops.cuda.stream import Stream
from foredraft.ops.tree import TreeOps
from foredraft.ops.verification import VerificationOps
from foredraft.sampling.device import DeviceSampler

BEST_PROB = 0.7
ACCEPTED = 3  # After this many draft tokens, the target draws a token that no model proposes.


class StepCost(NamedTuple):
    seconds: float
    tokens: int
    counts: Counter


class NullDevice(ExitStack):
    """Inside `with NullDevice() as device:`, this is what `device="cuda"` means.

    `counts` has the host's waits and uploads, the captures and replays of graphs, the passes whether inside graphs or
    not, and the launches of kernels outside graphs.
    """

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __enter__(self):
        counts, capture, draw = self.counts, Graphs._capture, DeviceSampler.draw

        def launcher(kernel, grid):
            counts["launches"] += 1
            return _rank if kernel.fn.__name__ == "_merge_blocks" else lambda *arguments, **settings: None

        def drawn(sampler, logits, paths, parents):
            return draw(sampler, logits, paths, parents) + 100 * ((paths.tokens >= 0).sum(1) == ACCEPTED)

        def captured(graphs, work, arguments, inputs, results):
            graph = capture(graphs, work, arguments, inputs, results)
            return graph and graph._replace(results=torch.cat([graph.results[:0], *(each.buffer for each in results)]))

        def record(stream, work):
            before = counts.copy()
            work()
            passes = counts["passes"] - before["passes"]
            counts.clear()
            counts.update(before, captures=1)

            def replay():
                counts["replays"] += 1
                counts["passes"] += passes

            return replay

        for patch in (
            mock.patch.dict(os.environ, TRITON_INTERPRET="1"),  # With this, the back end takes the CPU for its device.
            mock.patch.object(KernelInterface, "__getitem__", launcher),
            mock.patch.object(torch.Tensor, "new_empty", torch.Tensor.new_zeros, create=True),
            mock.patch.object(torch, "empty_like", torch.zeros_like),
            mock.patch("foredraft.ops.cuda.backend.CudaTreeOps", TreeOps),  # Kernels that do nothing grow no trees.
            mock.patch("foredraft.ops.cuda.backend.CudaVerificationOps", VerificationOps),
            mock.patch.object(DeviceSampler, "draw", drawn),
            mock.patch.object(Graphs, "_capture", captured),
            mock.patch.object(Stream, "capture", record),
            self._counted(Stream, "wait", "waits"),
            self._counted(Stream, "upload", "uploads"),
            self._counted(Passes, "_launch_kernels", "passes"),
        ):
            self.enter_context(patch)
        return self

    def decode(self, llm, requests, params, *, counts_operations=False):
        """The cost of each step that follows every request's prefill and precedes any request's end.

        With `counts_operations`, PyTorch's operations count as launches too, which makes them much slower.
        """
        engine, steps = llm._runtime.driver.engine, []
        step, scheduler = engine.step, engine.scheduler

        def is_full():
            return sum(request.is_decoding for request in scheduler.running) == requests

        def tokens():
            return sum(len(request.tokens) for request in scheduler.running)

        def measured():
            was_full, earlier, before = is_full(), tokens(), self.counts.copy()
            with _Operations(self.counts) if counts_operations and was_full else nullcontext():
                started = time.perf_counter()
                step()
                seconds = time.perf_counter() - started
            if was_full and is_full():
                steps.append(StepCost(seconds, tokens() - earlier, self.counts - before))

        with mock.patch.object(engine, "step", measured):
            llm.generate([[3 + index // 100, 3 + index % 100] for index in range(requests)], params)
        return steps

    def _counted(self, owner, method, name):
        inner, counts = getattr(owner, method), self.counts

        def counted(*arguments):
            counts[name] += 1
            return inner(*arguments)

        return mock.patch.object(owner, method, counted)


class _Operations(TorchDispatchMode):
    def __init__(self, counts):
        super().__init__()
        self._counts = counts

    def __torch_dispatch__(self, operation, types, arguments=(), settings=None):
        if torch.Tag.data_dependent_output in operation.tags:
            self._counts["waits"] += 1
        elif not (operation.is_view or operation.overloadpacket is torch.ops.aten.empty):
            self._counts["launches"] += 1
        return operation(*arguments, **settings or {})


def _rank(sums, block_tokens, block_scores, inverse_temperatures, tokens, scores, probs, count, **settings):
    tokens[:] = places = torch.arange(count)
    probs[:] = BEST_PROB * (1 - BEST_PROB) ** places
