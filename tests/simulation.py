"""A machine whose clock is simulated. The engine and the drafter are real, and only the models are scripted."""

import math
import time
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from engines import greedy
from padding import FixedShapes

from foredraft import LLM
from foredraft.drafters.lookup.drafter import LookupDrafter
from foredraft.drafters.small.drafter import TreeDrafter
from foredraft.engine import modes
from foredraft.engine.drafting import Drafting
from foredraft.engine.request import Request
from foredraft.engine.step import Engine
from foredraft.ops.cpu.backend import CpuBackend
from foredraft.ops.cuda.layout.buckets import bucket
from foredraft.ops.launch import Handle
from foredraft.ops.tree import TreeOps
from foredraft.ops.verification import VerificationOps
from foredraft.runtime import devices
from foredraft.sampling import batch, device
from foredraft.sampling.protocol import Ranked

TARGET_LAYERS, VOCABULARY, US = 3, 256, 1e-6
CAPTURE_SECONDS = 0.1


@dataclass(frozen=True)
class PassCost:
    """In microseconds. A pass reads its weights or does its arithmetic, whichever is slower, and attends besides."""

    weights: float
    per_row: float
    per_cached_token: float

    def __call__(self, rows, sequences, context):
        attending = self.per_cached_token * context * (sequences + rows / 16)
        return US * (max(self.weights + self.per_row * rows / 8, self.per_row * rows) + attending)


@dataclass(frozen=True)
class Costs:
    """The host's are in microseconds, and are not in any pass that is timed at start-up."""

    is_gpu: bool
    target: PassCost
    drafter: PassCost
    step: float
    commit: float
    """For each request."""
    drafting: float
    """To prepare a step's drafts and to learn from them."""
    lookup: float
    """For each search."""
    level: float
    ranking: float
    """For each row of a draft model's logits. A GPU does this and the levels itself."""


# Qwen3-8B with the 0.6B, whose passes are from measurements. The host is slower than it should be.
H100 = Costs(True, PassCost(5800, 32, 0.05), PassCost(1100, 3, 0.04), 250, 8, 500, 12, 40, 3)
# A large model on two cores, and a small one, for which the host's time matters.
CPU = Costs(False, PassCost(90e3, 14e3, 8), PassCost(9e3, 1400, 1), 200, 20, 400, 10, 300, 100)
SMALL_CPU = Costs(False, PassCost(14e3, 1500, 1), PassCost(1500, 150, 0.1), 200, 20, 1500, 30, 600, 300)


def mixed(*values):
    """A hash of integer arrays."""
    result = np.uint64(1)
    for each in values:
        result = (result + np.asarray(each).astype(np.uint64)) * np.uint64(0x9E3779B97F4A7C15)
        result ^= result >> np.uint64(31)
    return (result >> np.uint64(20)).astype(np.int64)


class Greedy:
    reads_paths = False

    def __init__(self, machine):
        self._machine = machine

    def top_k(self, logits, paths, count, inverse_temperature=1.0, vocabulary=None):
        self._machine.work(US * (self._machine.costs.level + self._machine.costs.ranking * len(logits)))
        tokens = (logits.argmax(1)[:, None] + np.arange(count)) % VOCABULARY
        return Ranked(tokens, np.tile(np.float32(0.8 * 0.1 ** np.arange(count)), (len(logits), 1)))

    def draw(self, logits, paths, parents):
        return logits.argmax(1)

    def logprobs(self, *_):
        return None


class Queued(Handle):
    def __init__(self, value, seconds, machine):
        super().__init__(value, seconds)
        self._machine, self._end = machine, machine.queues[machine.stream]

    def read(self):
        self._machine.now = max(self._machine.now, self._end)
        return self._value


class Machine:
    """`accuracy` is the drafter's, `repeats` makes the text one for lookup, and `slowness` multiplies all times."""

    def __init__(self, monkeypatch, costs):
        self.costs, self.accuracy, self.repeats, self.slowness = costs, 0.8, False, 1.0
        self.now, self.queues, self.stream, self.graphs = 0.0, [0.0, 0.0], 0, set()
        self._working, self._contention, self._noise = None, 0.0, np.random.default_rng(0)
        monkeypatch.setattr(time, "perf_counter", lambda: self.now)
        monkeypatch.setattr(modes, "time", time)
        monkeypatch.setattr(devices, "_backend", lambda *_: Backend(self))
        monkeypatch.setattr(batch, "HostSampler", lambda *_: Greedy(self))
        monkeypatch.setattr(device, "device_sampler", lambda *_: Greedy(self))
        self._cuts = None
        monkeypatch.setattr(TreeDrafter, "fill", self._noting_cuts(TreeDrafter.fill))
        for owner, name, microseconds in (
            (Engine, "_verify", costs.step),
            (Request, "commit", costs.commit),
            (Drafting, "_draft", costs.drafting),
            (LookupDrafter, "find", costs.lookup),
        ):
            monkeypatch.setattr(owner, name, self._charging(getattr(owner, name), US * microseconds))

    def load(self, model, **settings):
        return LLM(model, device="cpu", threads=1, max_batch=128, cache_tokens=1 << 17, **settings)

    def run(self, llm, requests, tokens, context=16, seed=0):
        """The seconds that some replies take, less any spent capturing graphs, and their results."""
        prompts = np.random.default_rng([seed, requests, context]).integers(VOCABULARY, size=(requests, context))
        llm.reset_prefix_cache()
        started, graphs = self.now, len(self.graphs)
        results = llm.generate(prompts.tolist(), greedy(tokens))
        self.now = max(self.now, *self.queues)
        return self.now - started - CAPTURE_SECONDS * (len(self.graphs) - graphs), results

    def work(self, seconds):
        """Spend time on the device. Each piece takes up to 3% more or less than it should."""
        seconds *= self.slowness * self._noise.uniform(0.97, 1.03)
        if self.costs.is_gpu:
            self._working += seconds
        else:
            self.now += seconds

    def launch(self, work, inputs, capture):
        values, started = [each._value if isinstance(each, Handle) else each for each in inputs], self.now
        self._working = 0.0
        results = work(*values)
        if not self.costs.is_gpu:
            return tuple(Handle(each, self.now - started) for each in results)
        # What runs on the second stream takes half of its time from the first.
        seconds = self._working + (0 if self.stream else self._contention)
        self._contention = self._contention + seconds / 2 if self.stream else 0.0
        key = work.__self__, self.stream, form(tuple(values))
        if is_cold := capture and key not in self.graphs:
            self.graphs.add(key)
            self.now, self.queues = self.now + CAPTURE_SECONDS, [each + CAPTURE_SECONDS for each in self.queues]
        self.now += 50 * US
        self.queues[self.stream] = max(self.queues[self.stream], self.now) + seconds
        return tuple(Queued(each, math.nan if is_cold else seconds, self) for each in results)

    def forward(self, rows, is_target):
        count, real = len(rows.tokens), rows.slots >= 0
        cost = self.costs.target if is_target else self.costs.drafter
        sequences, context = len(set(rows.sequences[real].tolist())), rows.prefixes[real].sum() / max(1, real.sum())
        self.work(cost(bucket(count) if self.costs.is_gpu else count, sequences, context))
        positions, tokens = rows.positions[rows.outputs], rows.tokens[rows.outputs]
        if self._cuts:  # The script goes by positions in the whole text, of which the drafter reads a window.
            positions = positions + self._cuts.skipped[rows.sequences[rows.outputs]]
        following = mixed(positions % 40) if self.repeats else mixed(positions) + (2 * mixed(-positions) + 1) * tokens
        if not is_target:
            following += 100 * (mixed(tokens, positions, positions) % 1000 >= 1000 * self.accuracy)
        return (np.eye(VOCABULARY, dtype=np.float32)[following % VOCABULARY],)

    def _noting_cuts(self, fill):
        def noting(drafter, growth, inputs):
            _, self._cuts = inputs
            fill(drafter, growth, inputs)
            self._cuts = None

        return noting

    def _charging(self, method, seconds):
        def charged(*given, **named):
            self.now += seconds * self.slowness
            return method(*given, **named)

        return charged


def form(value):
    """What decides which graph serves a launch."""
    if isinstance(value, tuple):
        return tuple(map(form, value))
    return value.shape if isinstance(value, np.ndarray) else value if isinstance(value, int) else None


class Store:
    def __init__(self, spec):
        self.is_target = len(spec) == TARGET_LAYERS

    def copy(self, *_, **__):
        pass


class Backend(CpuBackend):
    def __init__(self, machine):
        super().__init__(1)
        self._machine, self.accelerated = machine, machine.costs.is_gpu
        if self.accelerated:
            self.arrays, self.padded, self.prefill_rows = FixedShapes(), bucket, 1024
            self.trees, self.verification = TreeOps(self.arrays), VerificationOps(self.arrays)

    @property
    def first_runs(self):
        return len(self._machine.graphs)

    def kv_store(self, spec, *_):
        return Store(spec)

    def compile(self, forward, store):
        return lambda rows: self._machine.forward(rows, store.is_target)

    def launch(self, work, *inputs, capture=True):
        return self._machine.launch(work, inputs, capture)

    def execution_context(self, threads):
        @contextmanager
        def beside(machine=self._machine):
            machine.stream, machine.queues[1] = 1, max(machine.queues)
            yield
            machine.stream = 0

        return beside

    def join(self):
        self._machine.queues[0] = max(self._machine.queues)
