"""Finds each peer's fastest way to speculate on this machine, before a suite compares foredraft with it."""

from argparse import Namespace
from dataclasses import replace
from itertools import product
from pathlib import Path

from benchmarks.results.page import read_finished
from benchmarks.results.run import Plan
from benchmarks.results.samples import first_turns
from benchmarks.results.suites import LOOKUP_NGRAM, SIBLING_SIZES, Server, Speculation, Suite
from foredraft.data.prompts import BUILT_IN, read_prompts

_SYSTEM = "You are a helpful assistant."  # SmolLM3's own has 250 tokens, whose prefill would be most of a sweep.


def settings_to_try(engine: str, size: str, options: Namespace) -> list[Speculation]:
    """Only ik_llama.cpp takes a draft model with another vocabulary, and OpenVINO has no least probability."""
    lengths = sorted({max(tokens, LOOKUP_NGRAM) for tokens in options.n_max})  # llama.cpp drops any shorter draft.
    settings = [Speculation(tokens, by_lookup=True) for tokens in lengths]
    if size in SIBLING_SIZES or engine == "ik_llama.cpp":
        probs = [0.0] if engine == "OpenVINO" else options.p_min
        settings += [Speculation(tokens, prob) for tokens, prob in product(options.n_max, probs)]
    return settings


class Sweep:
    """Compares the settings of one speculative peer, on the built-in prompts and so not on those of the page."""

    def __init__(self, server: Server, suite: Suite, options: Namespace) -> None:
        size = options.size or suite.size
        self.server = server
        # Given a draft model and a prompt longer than one batch, ik_llama.cpp 8337e4c fails an assertion.
        tried = [each for each in settings_to_try(server.engine, size, options) if each.by_lookup or not suite.is_long]
        self._settings = {str(each): each for each in tried}
        servers = tuple(replace(server, name=name, speculation=each) for name, each in self._settings.items())
        trial = Suite(size=size, methods=(), servers=servers, prompts={1: 6}, max_tokens=48, context=1024)
        prompts = [replace(prompt, system=_SYSTEM) for prompt in first_turns(read_prompts(BUILT_IN))]
        self.plan = Plan(trial, prompts, Namespace(**vars(options) | {"prompts": None}))
        self.untried = next(iter(self.plan.missing.values()), None)

    def folder(self, suite_folder: Path) -> Path:
        return suite_folder / f"sweep-{self.server.engine}"

    def best(self, suite_folder: Path) -> Server:
        """Run what is left of the sweep, and return the peer at the setting that decoded fastest."""
        self.plan.run(self.folder(suite_folder))
        [run] = read_finished(self.folder(suite_folder))
        rates = {name: row.decode.tokens_per_second.value if row.decode else 0 for name, row in run.rows().items()}
        return replace(self.server, speculation=self._settings[max(rates, key=rates.get)], untried=self.untried)


def tuned(suite: Suite, sweeps: list[Sweep], folder: Path) -> Suite:
    best = {sweep.server: sweep.best(folder) for sweep in sweeps}
    return replace(suite, servers=tuple(best.get(server, server) for server in suite.servers))
