"""Plans one suite and runs what is left of it. Its contenders start once and stay up for all its runs."""

import datetime
import math
import subprocess
import sys
import timeit
from argparse import Namespace
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from benchmarks.results.commands import LeftOutError, gguf_file
from benchmarks.results.peers import Launch
from benchmarks.results.samples import choose
from benchmarks.results.suites import DRAFT_SIZE, THREADS, WITH_DRAFT_MODEL, Record, Suite, model_name, read_record
from foredraft.bench.runner import run_cases, start_contenders
from foredraft.bench.settings import BenchSettings, MethodSpec, parse_method
from foredraft.bench.store import Store
from foredraft.cli.progress import show_progress
from foredraft.data.files import locked
from foredraft.data.prompts import Prompt
from foredraft.errors import ForedraftError
from foredraft.models.source import ModelSource

PROBE_BYTES = 2**30
# Round figures for the forecast alone: a typical contender's tokens a second in prefill and in decoding.
_ROUGH_SPEEDS = {"3B": (35, 8), "1.7B": (60, 12), "MoE": (150, 30), "360M": (200, 30), "135M": (400, 50)}


class Plan:
    """A suite, resized by the command line's `options`, with the settings of each run and the peers to start."""

    def __init__(self, suite: Suite, prompts: Sequence[Prompt], options: Namespace) -> None:
        self._suite = suite = replace(
            suite,
            size=options.size or suite.size,
            prompts={size: size * math.ceil(count * options.scale / size) for size, count in suite.prompts.items()},
            max_tokens=options.max_tokens or suite.max_tokens,
            context=options.context if options.context and suite.is_long else suite.context,
        )
        self._model = str(gguf_file(options, suite.size, suite.gguf)) if suite.gguf else model_name(suite.size)
        self.launches, self.missing = [], {}
        for port, server in enumerate(suite.servers, options.port):
            try:
                self.launches.append(Launch(server, suite, options, port))
            except LeftOutError as error:
                self.missing[server.name] = str(error)
            if server.untried:
                self.missing[server.name + WITH_DRAFT_MODEL] = server.untried
        self._runs = {
            f"temperature-{temperature:g}-requests-{concurrency}": BenchSettings(
                methods=[self._method(name) for name in suite.methods if temperature or name != "smc"],
                peers=[launch.spec for launch in self.launches],
                prompts=choose(prompts, suite, concurrency),
                concurrencies=[concurrency],
                max_tokens=suite.max_tokens,
                temperature=temperature,
            )
            for temperature in suite.temperatures
            for concurrency in suite.prompts
        }
        self._terms = {
            "model": model_name(suite.size),
            "quantize": suite.quantize,
            "source": options.prompts and options.prompts.name,
            "runs": list(self._runs),
            "missing": self.missing,
        }

    def minutes(self) -> float:
        """Forecast roughly how long the suite takes on two cores, at four characters to a token."""
        prefill, decode = _ROUGH_SPEEDS[self._suite.size]
        turns = [(run, turn) for run in self._runs.values() for prompt in run.prompts for turn in prompt.turns]
        return sum(len(run.names) * (len(turn) / 4 / prefill + run.max_tokens / decode) for run, turn in turns) / 60

    def run(self, folder: Path) -> None:
        with locked(folder), ExitStack() as stack:
            record = self._open_record(folder)
            stores = [Store(folder / name, settings) for name, settings in self._runs.items()]
            if record.finished:
                return
            if not all(launch.server.weights for launch in self.launches):
                ModelSource(self._model).weights()  # Such a peer is offline, and needs the model in the hub's cache.
            for launch in self.launches:
                stack.enter_context(launch.serving(folder))
            fullest = max(self._runs.values(), key=lambda settings: (len(settings.names), settings.concurrencies))
            contenders = start_contenders(fullest, stack)
            for store in stores:
                print(f"{folder.name}: {store.folder.name}", file=sys.stderr)
                record.bandwidths.append(_read_bandwidth())
                record.write(folder)
                cases = run_cases(store, contenders, screen=not self._suite.is_long)  # Those prompts are made to fit.
                show_progress(cases, title="Measuring", unit="case")
            record.bandwidths.append(_read_bandwidth())
            replace(record, finished=datetime.date.today().isoformat()).write(folder)

    def _method(self, name: str) -> MethodSpec:
        draft = model_name(DRAFT_SIZE) if name in ("chain", "minedraft", "smc") else None  # The others choose theirs.
        model = {"model": self._model, "quantize": self._suite.quantize, "draft": draft}
        return parse_method(name, model | {"threads": THREADS, "device": "cpu"})

    def _open_record(self, folder: Path) -> Record:
        peers = {each.server.name: each.facts() for each in self.launches}
        terms = self._terms | {"peers": peers}
        commit = subprocess.getoutput("git describe --always --dirty --exclude='*' 2>/dev/null") or "unknown"
        record = read_record(folder) or Record(terms, commit, bandwidths=[])
        if changed := [name for name, value in terms.items() if value != record.terms.get(name)]:
            raise ForedraftError(f"{folder} holds a run with other {', '.join(changed)}; give --fresh to replace it")
        return record


def _read_bandwidth() -> float:
    """Return the bytes a second of the best pass over a large buffer. No one routine is fastest on every CPU."""
    torch.set_num_threads(THREADS)
    matrix = torch.from_numpy(np.ones((PROBE_BYTES // 4 // 2048, 2048), np.float32))  # NumPy asks for huge pages.
    readers = (matrix.sum, lambda: matrix.sum(1), lambda: matrix @ matrix[0])
    return matrix.nbytes / min(min(timeit.repeat(read, number=1, repeat=8)) for read in readers)
