"""Measures the GPU beside llama.cpp, and prints the tables of docs/gpu.md.

The exit status is 1 if a case failed or the time ran out. A missed requirement shows only in the tables.
"""

import signal
import sys
import time
from argparse import ArgumentParser, Namespace
from functools import partial
from pathlib import Path

from benchmarks.gpu.cases import all_cases
from benchmarks.gpu.files import FORMATS
from benchmarks.gpu.llama_cpp import LlamaCpp
from benchmarks.gpu.measures import Bench, describe
from benchmarks.gpu.report import MARKED, Report
from benchmarks.gpu.run import Outcomes, run_cases
from benchmarks.gpu.sizes import FULL, TINY
from benchmarks.gpu.worker import Worker
from foredraft.cli.terminal import INTERRUPTED, notify
from foredraft.data.files import locked, write_bytes
from foredraft.errors import ForedraftError

_START_SECONDS = 120


def parse(words: list[str] | None) -> Namespace:
    parser = ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    add, names = parser.add_argument, ", ".join(all_cases(FULL, "cuda", "BF16"))
    add("cases", nargs="*", metavar="CASE", help=f"any of {names}; default: all that have not finished")
    add("--llama", type=Path, help="the folder of a CUDA build's llama-bench and llama-batched-bench")
    add("--write", type=Path, metavar="PAGE", help="put the tables between this page's bench-gpu marks")
    add("--out", type=Path, default=Path("build/bench-gpu"), help="holds the figures, and the models for a while")
    add("--fresh", action="store_true", help="delete all saved figures first")
    add("--minutes", type=float, default=8, help="no case begins after this long; default: %(default)s")
    add("--step-format", choices=FORMATS, default="Q4_K_M", help="the methods' target; default: %(default)s")
    add("--real-model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="its name, as by default, or its folder")
    add("--device", choices=("cuda", "cpu"), default="cuda", help="CUDA_VISIBLE_DEVICES chooses among GPUs")
    add("--tiny", action="store_true", help="rehearse on tiny models, whose speeds mean nothing")
    options = parser.parse_args(words)
    options.sizes = TINY if options.tiny else FULL
    options.known = all_cases(options.sizes, options.device, options.step_format)
    if unknown := [name for name in options.cases if name not in options.known]:
        parser.error(f"there is no case {unknown[0]!r} on {options.device}; choose from {', '.join(options.known)}")
    if options.write and not (options.write.is_file() and MARKED.search(options.write.read_text())):
        parser.error(f"{options.write} has no bench-gpu marks; give docs/gpu.md")
    return options


def measure(options: Namespace, worker: Worker) -> tuple[Report, bool]:
    """Run the chosen cases. Return the report of all saved figures, and whether every chosen case finished."""
    deadline, cases = time.monotonic() + 60 * options.minutes, options.known
    bench = Bench(
        device=options.device,
        sizes=options.sizes,
        folder=options.out.absolute() / "random-models",
        real_model=options.real_model,
        peer=options.llama and LlamaCpp(options.llama.absolute(), options.device),
    )
    [facts] = worker.run(partial(describe, bench), _START_SECONDS)
    machine = facts["machine"] + " This is a rehearsal on tiny models." * options.tiny
    journal = options.out / "outcomes.jsonl"
    if options.fresh:
        journal.unlink(missing_ok=True)
    outcomes = Outcomes(journal, conditions=f"{machine} {options.step_format}")
    chosen = options.cases or cases.keys() - outcomes.finished()
    if kept := outcomes.finished().difference(chosen):
        notify(f"Keeping the figures of {len(kept)} cases from an earlier run; --fresh deletes them.")
    unfinished = run_cases({name: cases[name] for name in cases if name in chosen}, bench, worker, outcomes, deadline)
    return Report(machine, bench, options.step_format, cases, outcomes.latest()), not unfinished


def main(words: list[str] | None = None) -> int:
    options = parse(words)
    try:
        with locked(options.out), Worker() as worker:
            report, finished = measure(options, worker)
        print(report, end="")
        if page := options.write:
            write_bytes(page, MARKED.sub(lambda _: str(report), page.read_text()).encode())
            notify(f"Wrote {page}. Check its prose against the new tables.")
    except ForedraftError as error:
        notify(f"error: {error}")
        return 1
    except KeyboardInterrupt:
        notify("Stopped. Run the same command to resume, but without --fresh.")
        return INTERRUPTED
    return 0 if finished else 1


if __name__ == "__main__":
    for ending in (signal.SIGTERM, signal.SIGHUP):  # These must stop the worker and delete the models too.
        signal.signal(ending, signal.default_int_handler)
    sys.exit(main())
