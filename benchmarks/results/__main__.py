"""Runs the suites that have not finished, then refills the results page. docs/measuring.md describes it."""

import shutil
import signal
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path

from benchmarks.results.commands import ENGINES, LeftOutError
from benchmarks.results.page import read_finished, refill, speeds
from benchmarks.results.run import Plan
from benchmarks.results.samples import TooLittleTextError, first_turns
from benchmarks.results.suites import MODELS, SUITES, WITH_DRAFT_MODEL, Suite, both_ways
from benchmarks.results.tuning import Sweep, tuned
from foredraft.cli.terminal import INTERRUPTED, notify
from foredraft.data.prompts import BUILT_IN, Prompt, read_prompts
from foredraft.errors import ForedraftError

PAGE = Path(__file__).parents[2] / "docs/results.md"


def parse(words: list[str] | None) -> Namespace:
    parser = ArgumentParser(prog="python -m benchmarks.results", description=__doc__)
    add = parser.add_argument
    add("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)}; default: all")
    add("--prompts", type=Path, help="Spec-Bench's question.jsonl; default: the built-in prompts")
    add("--llama", type=Path, help="the folder of llama.cpp's llama-server")
    add("--llama-version", help="for the page, if llama-server does not know its commit")
    add("--ik", type=Path, help="the folder of ik_llama.cpp's llama-server")
    add("--gguf", type=Path, help="the folder of files such as 1.7B-Q8_0.gguf")
    add("--openvino", type=Path, help="the environment that has OpenVINO GenAI")
    add("--ir", type=Path, help="the folder of OpenVINO's models, such as 1.7B-int8")
    add("--vllm", type=Path, help="the environment that has vLLM")
    add("--without", action="append", default=[], choices=ENGINES, help="repeatable")
    add("--port", type=int, default=8401, help="the first of the peers' ports")
    add("--out", type=Path, default=Path("build/bench"), help="where the suites keep their timings")
    add("--page", type=Path, default=PAGE, help="a new file starts as a copy of docs/results.md")
    add("--fresh", action="store_true", help="delete these suites' timings first")
    add("--scale", type=float, default=1.0, help="multiplies the number of prompts")
    add("--max-tokens", type=int, help="the limit of each reply")
    add("--all-turns", action="store_true", help="play a prompt's later turns too")
    add("--context", type=int, help="the tokens of the long suite")
    add("--size", choices=MODELS, help="use this model in every suite")
    add("--n-max", type=int, nargs="+", default=[2, 3, 5], help="the draft lengths of a sweep")
    add("--p-min", type=float, nargs="+", default=[0.0, 0.8], help="the least probabilities of a sweep")
    add("--estimate", action="store_true", help="only say how long it would take")
    instead = parser.add_mutually_exclusive_group().add_argument
    instead("--draw", action="store_true", help="only refill the page")
    instead("--sweep", metavar="FORMAT", help="only compare the peers' speculative settings for this GGUF format")
    arguments = parser.parse_args(words)
    if unknown := [name for name in arguments.suites if name not in SUITES]:
        parser.error(f"there is no suite {unknown[0]!r}; choose from {', '.join(SUITES)}")
    if not 0 < arguments.scale <= 1000:
        parser.error("--scale must be above 0 and at most 1000")
    return arguments


def plan_suites(suites: dict[str, Suite], prompts: Sequence[Prompt], options: Namespace) -> dict[str, list[Sweep]]:
    """Say how long each suite takes and what it lacks. Return the sweeps of those that can run."""
    planned, total = {}, 0.0
    for name, suite in suites.items():
        try:
            plan = Plan(suite, prompts, options)
        except (LeftOutError, TooLittleTextError) as error:
            notify(f"{name}: skipped, since {error}")
            continue
        planned[name] = [Sweep(each.server, suite, options) for each in plan.launches if each.server.to_tune]
        minutes = (0 if options.sweep else plan.minutes()) + sum(sweep.plan.minutes() for sweep in planned[name])
        total += minutes
        untried = {sweep.server.name + WITH_DRAFT_MODEL: sweep.untried for sweep in planned[name] if sweep.untried}
        missing = "".join(f"; without {peer}: {why}" for peer, why in (plan.missing | untried).items())
        notify(f"{name}: about {minutes:.0f} minutes{missing}")
    notify(f"About {total:.0f} minutes on two cores, less what is already done")
    return planned


def measure(suites: dict[str, Suite], options: Namespace) -> bool:
    """Plan and run the suites, and return whether all finished. One that fails does not stop the rest."""
    prompts = read_prompts(options.prompts or BUILT_IN)
    prompts = prompts if options.all_turns else first_turns(prompts)
    planned, succeeded = plan_suites(suites, prompts, options), True
    for name, sweeps in () if options.estimate else planned.items():
        folder = options.out / name
        if options.fresh and folder.exists():
            shutil.rmtree(folder)
        try:
            suite = tuned(suites[name], sweeps, folder)
            if options.sweep:
                for sweep in sweeps:
                    print(f"{name}: {sweep.server.name}\n\n{speeds(read_finished(sweep.folder(folder)))}\n")
            else:
                Plan(suite, prompts, options).run(folder)
        except ForedraftError as error:
            notify(f"error: {name}: {error}")
            succeeded = False
    return succeeded


def main(words: list[str] | None = None) -> int:
    options = parse(words)
    suites = {name: SUITES[name] for name in options.suites or SUITES}
    if options.sweep:
        peers = [*both_ways("llama.cpp", options.sweep), *both_ways("ik_llama.cpp", options.sweep)]
        suites = {f"sweep-{options.sweep}": Suite(servers=tuple(peers))}
    try:
        succeeded = options.draw or measure(suites, options)
        if not (options.estimate or options.sweep):
            refill(options.out, options.page if options.page.exists() else PAGE, options.page)
            notify(f"Wrote {options.page}. Check its prose against the new tables.")
    except ForedraftError as error:
        notify(f"error: {error}")
        return 1
    except KeyboardInterrupt:
        notify("Stopped. Run the same command to resume, but without --fresh.")
        return INTERRUPTED
    return 0 if succeeded else 1


if __name__ == "__main__":
    for ending in (signal.SIGTERM, signal.SIGHUP):  # These must stop the peers too.
        signal.signal(ending, signal.default_int_handler)
    sys.exit(main())
