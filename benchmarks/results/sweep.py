"""Compares llama.cpp's speculative settings, on other prompts than those of the page."""

from collections.abc import Sequence
from itertools import product

from benchmarks.results.markdown import ratio, speed, table
from benchmarks.results.record import Finished
from benchmarks.results.suites import Rival, Suite, llama


def sweep_suite(gguf: str, lengths: Sequence[int], chances: Sequence[float]) -> Suite:
    """The servers are up together and take turns. They share the pages of one GGUF file."""
    rivals = [Rival(f"n-max {n}, p-min {p:g}", "llama.cpp", gguf, (n, p)) for n, p in product(lengths, chances)]
    return Suite(
        name=f"sweep-{gguf}",
        title=f"llama.cpp {gguf}",
        kind="precision",
        methods=(),
        rivals=(llama(gguf), *rivals),
        prompts={1: 6},
        max_tokens=48,
        context=1024,
    )


def sweep_table(finished: Finished) -> str:
    [run] = finished.runs
    rows = sorted(run.rows().values(), key=lambda row: -row.decode.tokens_per_second.value if row.decode else 0)
    cells = [[row.contender, speed(row.decode), ratio(row.decode)] for row in rows]
    return table([finished.title, "Decode, tokens/s", "Ratio"], cells)
