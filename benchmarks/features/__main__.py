"""Times each feature through each interface, on a small and a large input, and lists the worst ratios first.

A ratio is the time with the feature over that of the same work without it, so 1.00 means that it costs nothing. The
docstrings of resident.py, commands.py and models.py define the baselines. It needs the dev and eval extras.
"""

import os
import re
import sys
import tempfile
import time
from argparse import ArgumentParser, Namespace
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

sys.path.append(str(Path(__file__).parents[2] / "tests"))  # Their random models and servers are reused.

from benchmarks.features.cases import Measured, Setup, cpu_time, run
from benchmarks.features.commands import Commands
from benchmarks.features.models import Models
from benchmarks.features.requests import asks
from benchmarks.features.resident import Resident
from foredraft.bench.cells import markdown_table, number
from foredraft.data.prompts import BUILT_IN, read_prompts


def parse(words: list[str] | None) -> Namespace:
    parser = ArgumentParser(prog="python -m benchmarks.features", description=__doc__)
    add = parser.add_argument
    add("patterns", nargs="*", metavar="REGEX", help="run only the cases whose names match one; default: all")
    add("--list", action="store_true", help="only print the names, which are FEATURE/INPUT/INTERFACE")
    add("--summary", action="store_true", help="print only each feature's worst ratios")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="in safetensors, with a context of 8,192")
    add("--quantize", default="int8", choices=("int8", "int4", "none"))
    add("--method", default="plain", help="for the features and their baselines alike")
    add("--threads", type=int)
    add("--prompts", type=Path, default=BUILT_IN, help="the file that all text is cut from")
    add("--seconds", type=float, default=0.5, help="how long each case is repeated for; more gives steadier figures")
    add("--scale", type=float, default=1.0, help="multiplies the sizes of the large inputs")
    add("--cpu-time", action="store_true", help="count processor time; for a busy machine, with --threads 1")
    return parser.parse_args(words)


def cells(each: Measured) -> list[str]:
    ratios = (number(ratio, unit="x") for ratio in each.ratios)
    return [each.case.name, *ratios, *(number(seconds and 1000 * seconds) for seconds in each.seconds)]


def summary(results: list[Measured]) -> str:
    """One row for each feature. Whole processes have a column of their own, since they include loading the model."""

    def worst(feature: str, figure: int, *, is_command: bool) -> str:
        own = (each for each in results if each.case.feature == feature)
        found = [each for each in own if (each.case.interface == "command") == is_command]
        ratios = [(each.worst if is_command else each.ratios[figure], each.case) for each in found]
        ratio, case = max((pair for pair in ratios if pair[0]), key=lambda pair: pair[0], default=(None, None))
        return f"{ratio:.2f}x ({case.size}{'' if is_command else ', ' + case.interface})" if case else ""

    rows = (
        [name, worst(name, 1, is_command=False), worst(name, 0, is_command=False), worst(name, 0, is_command=True)]
        for name in dict.fromkeys(each.case.feature for each in results)
    )
    return markdown_table(["Feature", "Per token", "To the first token", "A whole command"], rows)


def main(words: list[str] | None = None) -> None:
    options = parse(words)
    settings = {name: getattr(options, name) for name in ("model", "method", "threads")}
    settings["quantize"] = None if options.quantize == "none" else options.quantize
    texts = [turn for prompt in read_prompts(options.prompts) for turn in prompt.turns]
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        own = {"FOREDRAFT_CACHE": str(folder / "cache"), "FOREDRAFT_CONFIG": "off", "TRANSFORMERS_VERBOSITY": "error"}
        stack.enter_context(mock.patch.dict(os.environ, own))
        clock = cpu_time if options.cpu_time else time.perf_counter
        setup = Setup(settings, texts, options.scale, clock, folder, stack)
        requests, results = asks(setup), []
        cases = [*Resident(setup).cases(requests), *Commands(setup).cases(requests), *Models(setup).cases()]
        if not (cases := [case for case in cases if re.search("|".join(options.patterns), case.name)]):
            sys.exit("error: no case has such a name; see --list")
        if options.list:
            return print(*(case.name for case in cases), sep="\n")
        for case in cases:
            results.append(run(case, options.seconds))
            print(*cells(results[-1]), sep="  ", file=sys.stderr)
    header = ["Case", "To the first token", "Per token", "First token, ms", "Per token, ms"]
    worst_first = sorted(results, key=lambda each: -each.worst)
    print(summary(results) if options.summary else markdown_table(header, map(cells, worst_first)))


if __name__ == "__main__":
    main()
