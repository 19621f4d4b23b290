"""Runs the suites that have not finished, then draws the results page. docs/bench.md describes it."""

import argparse
import shutil
import signal
import sys
import time
from pathlib import Path

from benchmarks.results.estimate import estimate_seconds
from benchmarks.results.page import write_page
from benchmarks.results.peers import Installed
from benchmarks.results.plan import Plan, make_plan, resized
from benchmarks.results.record import read_finished
from benchmarks.results.run import run_suite
from benchmarks.results.samples import TooLittleTextError, first_turns
from benchmarks.results.suites import LLAMA_SPECULATION, SIZES, SUITES, Suite
from benchmarks.results.sweep import sweep_suite, sweep_table
from foredraft.data.prompts import BUILT_IN, read_prompts
from foredraft.errors import ForedraftError


def parse(words: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.results", description=__doc__)
    add = parser.add_argument
    add("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)}; default: all")
    add("--prompts", type=Path, help="Spec-Bench's question.jsonl; default: the built-in prompts")
    add("--llama", type=Path, help="the folder of llama-server")
    add("--llama-version", help="for the page, if llama-server does not know its commit")
    add("--gguf", type=Path, help="the folder of files such as 1.7B-Q8_0.gguf")
    add("--vllm", type=Path, help="the environment that has vLLM")
    add("--without", action="append", default=[], choices=("llama.cpp", "transformers", "vLLM"), help="repeatable")
    add("--port", type=int, default=8401, help="the first of the peers' ports")
    add("--out", type=Path, default=Path("build/bench"), help="where the suites keep their timings")
    add("--page", type=Path, default=Path("docs/results.md"))
    add("--fresh", action="store_true", help="delete these suites' timings first")
    add("--scale", type=float, default=1.0, help="multiplies the number of prompts")
    add("--max-tokens", type=int, help="the limit of each reply")
    add("--all-turns", action="store_true", help="play a prompt's later turns too")
    add("--context", type=int, help="the tokens of the long suite")
    add("--size", choices=SIZES, help="use this SmolLM2 in every suite")
    add("--n-max", type=int, nargs="+", default=[2, 4, 6], help="the draft lengths of a sweep")
    add("--p-min", type=float, nargs="+", default=[0.3, 0.6], help="the least probabilities of a sweep")
    add("--estimate", action="store_true", help="only say how long it would take")
    instead = parser.add_mutually_exclusive_group().add_argument
    instead("--draw", action="store_true", help="only draw the page")
    instead("--sweep", choices=LLAMA_SPECULATION, help="only compare llama.cpp's speculative settings")
    arguments = parser.parse_args(words)
    if unknown := [name for name in arguments.suites if name not in SUITES]:
        parser.error(f"there is no suite {unknown[0]!r}; choose from {', '.join(SUITES)}")
    if not 0 < arguments.scale <= 1000:
        parser.error("--scale must be above 0 and at most 1000")
    return arguments


def make_plans(suites: list[Suite], source: Path | None, arguments: argparse.Namespace) -> list[Plan]:
    prompts = read_prompts(source or BUILT_IN)
    prompts = prompts if arguments.all_turns else first_turns(prompts)
    installed = Installed(
        llama=arguments.llama, gguf=arguments.gguf, vllm=arguments.vllm, llama_version=arguments.llama_version
    )
    sizes = {name: getattr(arguments, name) for name in ("size", "scale", "max_tokens", "context")}
    plans = []
    for suite in suites:
        try:
            plan = make_plan(resized(suite, **sizes), prompts, installed, arguments.without, arguments.port)
        except TooLittleTextError as error:
            say(f"{suite.name}: skipped, since {error}")
            continue
        plans.append(plan)
        say(f"{suite.name}: about {estimate_seconds(plan) / 60:.1f} minutes")
        for name, reason in plan.missing.items():
            say(f"  without {name}: {reason}")
    say(f"About {sum(map(estimate_seconds, plans)) / 60:.0f} minutes in all on two cores, less what is already done")
    return plans


def run_plans(plans: list[Plan], source: Path | None, arguments: argparse.Namespace) -> bool:
    """Whether all finished. One that fails does not stop the rest."""
    succeeded = True
    for plan in plans:
        folder, started = arguments.out / plan.suite.name, time.monotonic()
        if arguments.fresh and folder.exists():
            shutil.rmtree(folder)
        try:
            run_suite(plan, source and source.name, folder)
            say(f"{plan.suite.name}: finished in {(time.monotonic() - started) / 60:.1f} minutes")
        except ForedraftError as error:
            say(f"error: {plan.suite.name}: {error}")
            succeeded = False
    return succeeded


def main(words: list[str] | None = None) -> int:
    arguments = parse(words)
    if arguments.sweep:
        suites, source = [sweep_suite(arguments.sweep, arguments.n_max, arguments.p_min)], None
    else:
        suites, source = [SUITES[name] for name in arguments.suites or SUITES], arguments.prompts
    try:
        plans = [] if arguments.draw else make_plans(suites, source, arguments)
        if arguments.estimate:
            return 0
        succeeded = run_plans(plans, source, arguments)
        if not arguments.sweep:
            write_page(arguments.out, arguments.page)
            say(f"Wrote {arguments.page}")
        elif succeeded and (finished := read_finished(arguments.out / suites[0].name, suites[0].title)):
            print(sweep_table(finished))
    except ForedraftError as error:
        say(f"error: {error}")
        return 1
    except KeyboardInterrupt:
        say("Stopped. Run the same command to resume, but without --fresh.")
        return 130
    return 0 if succeeded else 1


def say(text: str) -> None:
    print(text, file=sys.stderr)


if __name__ == "__main__":
    for ending in (signal.SIGTERM, signal.SIGHUP):  # so that the peers are stopped
        signal.signal(ending, signal.default_int_handler)
    sys.exit(main())
