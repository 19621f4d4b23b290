"""From a suite and what is installed to the settings of its runs: one for each temperature and concurrency."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from benchmarks.results import samples
from benchmarks.results.peers import Installed, Launch, MissingPeerError, prepare
from benchmarks.results.suites import DRAFT_SIZE, THREADS, Suite, model_name
from foredraft.bench.settings import MethodSpec, Settings, parse_method
from foredraft.data.prompts import Prompt
from foredraft.methods import METHODS
from foredraft.models.source import ModelSource
from foredraft.text.tokenizer import Tokenizer

_TEMPLATE_TOKENS = 64  # left free in a long context, for the chat template and the closing request


@dataclass(frozen=True)
class Plan:
    suite: Suite
    runs: dict[str, Settings]
    """By the name of the run's folder."""
    launches: list[Launch]
    missing: dict[str, str]
    """The peers that are left out, with the reasons."""


def resized(suite: Suite, *, size: str | None, scale: float, max_tokens: int | None, context: int | None) -> Suite:
    return replace(
        suite,
        size=size or suite.size,
        prompts={at_once: at_once * math.ceil(count * scale / at_once) for at_once, count in suite.prompts.items()},
        max_tokens=max_tokens or suite.max_tokens,
        context=context if context and suite.kind == "long" else suite.context,
    )


def make_plan(
    suite: Suite, prompts: Sequence[Prompt], installed: Installed, without: Collection[str], port: int
) -> Plan:
    launches, missing = [], {}
    for number, rival in enumerate(suite.rivals):
        try:
            if rival.engine in without:
                raise MissingPeerError("`--without` named it")
            launches.append(prepare(rival, suite, installed, port + number))
        except MissingPeerError as error:
            missing[rival.name] = str(error)
    runs = {
        f"temperature-{temperature:g}-requests-{concurrency}": Settings(
            methods=[_method(name, suite) for name in suite.methods if temperature or not METHODS[name].particles],
            peers=[launch.spec() for launch in launches],
            prompts=_choose(prompts, suite, concurrency),
            concurrencies=[concurrency],
            max_tokens=suite.max_tokens,
            temperature=temperature,
        )
        for temperature in suite.temperatures
        for concurrency in suite.prompts
    }
    return Plan(suite, runs, launches, missing)


def _method(name: str, suite: Suite) -> MethodSpec:
    method = METHODS[name]
    options = {"model": model_name(suite.size), "quantize": suite.quantize, "threads": THREADS, "device": "cpu"}
    if method.kinds == ("small_model",):  # tree and auto choose their own drafter
        options["draft"] = model_name(DRAFT_SIZE)
    return parse_method(name, options)


def _choose(prompts: Sequence[Prompt], suite: Suite, concurrency: int) -> list[Prompt]:
    count = suite.prompts[concurrency]
    if suite.kind == "long":
        source = ModelSource(model_name(suite.size))
        tokens = suite.context - suite.max_tokens - _TEMPLATE_TOKENS
        return samples.joined(prompts, count, tokens, Tokenizer(source.vocabulary, source.name))
    if concurrency > 1:
        return samples.short(prompts, count)
    return (samples.short_in_every_category if suite.shortest else samples.any_length)(prompts, count)
