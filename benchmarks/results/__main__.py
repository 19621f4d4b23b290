"""Runs the suites that have not finished, then refills the results page. docs/bench.md describes it."""

import argparse
import shutil
import signal
import sys
from dataclasses import replace
from pathlib import Path

from benchmarks.results.page import read_finished, refill, speeds
from benchmarks.results.run import Plan
from benchmarks.results.samples import TooLittleTextError
from benchmarks.results.suites import LLAMA_SPECULATION, SIZES, SUITES, Suite, sweep_suite
from foredraft.cli.terminal import notify
from foredraft.data.prompts import BUILT_IN, read_prompts
from foredraft.errors import ForedraftError

PAGE = Path(__file__).parents[2] / "docs/results.md"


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
    add("--page", type=Path, default=PAGE, help="a new file starts as a copy of docs/results.md")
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
    instead("--draw", action="store_true", help="only refill the page")
    instead("--sweep", choices=LLAMA_SPECULATION, help="only compare llama.cpp's speculative settings")
    arguments = parser.parse_args(words)
    if unknown := [name for name in arguments.suites if name not in SUITES]:
        parser.error(f"there is no suite {unknown[0]!r}; choose from {', '.join(SUITES)}")
    if not 0 < arguments.scale <= 1000:
        parser.error("--scale must be above 0 and at most 1000")
    return arguments


def measure(suites: dict[str, Suite], options: argparse.Namespace) -> bool:
    """Plan and run the suites, and return whether all finished. One that fails does not stop the rest."""
    prompts = read_prompts(options.prompts or BUILT_IN)
    prompts = prompts if options.all_turns else [replace(prompt, turns=prompt.turns[:1]) for prompt in prompts]
    plans, succeeded = {}, True
    for name, suite in suites.items():
        try:
            plans[name] = plan = Plan(suite, prompts, options)
            missing = "".join(f"; without {peer}: {why}" for peer, why in plan.missing.items())
            notify(f"{name}: about {plan.minutes():.0f} minutes{missing}")
        except TooLittleTextError as error:
            notify(f"{name}: skipped, since {error}")
    notify(f"About {sum(map(Plan.minutes, plans.values())):.0f} minutes on two cores, less what is already done")
    for name, plan in () if options.estimate else plans.items():
        if options.fresh and (options.out / name).exists():
            shutil.rmtree(options.out / name)
        try:
            plan.run(options.out / name)
        except ForedraftError as error:
            notify(f"error: {name}: {error}")
            succeeded = False
    return succeeded


def main(words: list[str] | None = None) -> int:
    options = parse(words)
    suites = {name: SUITES[name] for name in options.suites or SUITES}
    if options.sweep:  # It uses the built-in prompts, so that llama.cpp is not tuned on those of the page.
        sweep, options.prompts = f"sweep-{options.sweep}", None
        suites = {sweep: sweep_suite(options.sweep, options.n_max, options.p_min)}
    try:
        succeeded = options.draw or measure(suites, options)
        if not (options.estimate or options.sweep):
            refill(options.out, options.page if options.page.exists() else PAGE, options.page)
            notify(f"Wrote {options.page}. Check its prose against the new tables.")
        elif succeeded and not options.estimate:
            print(speeds(read_finished(options.out / sweep)))
    except ForedraftError as error:
        notify(f"error: {error}")
        return 1
    except KeyboardInterrupt:
        notify("Stopped. Run the same command to resume, but without --fresh.")
        return 130
    return 0 if succeeded else 1


if __name__ == "__main__":
    for ending in (signal.SIGTERM, signal.SIGHUP):  # These must stop the peers too.
        signal.signal(ending, signal.default_int_handler)
    sys.exit(main())
