"""Turns the outcomes into Markdown. A figure that is missing is an empty cell, and the last lines say why."""

import re
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.gpu.cases import FAMILIES, Case, speed_name, step_cases
from benchmarks.gpu.files import DRAFT_ACCURACY, FORMATS
from benchmarks.gpu.measures import REAL_METHODS, TREE_ROWS, Bench
from benchmarks.gpu.run import Outcome
from foredraft.bench.cells import markdown_table, number

MARKED = re.compile(r"(?<=<!-- bench-gpu -->\n).*(?=<!-- /bench-gpu -->)", re.DOTALL)
"""The part of a page that the report replaces."""


class Comparison(NamedTuple):
    case: str
    figure: str
    required: float | None = None
    """The least ratio to llama.cpp's speed that the project requires on an H100."""
    peers_case: str | None = None
    """The case that timed llama.cpp, if it is another."""


_COMPARISONS = (
    Comparison("qwen3-8b-q4_k_m", "decode", 0.95),
    Comparison("qwen3-8b-q4_k_m", "prefill", 1.2),
    Comparison("qwen3-8b-bf16", "decode"),
    Comparison("qwen3-8b-bf16", "prefill"),
    *(
        Comparison(speed_name(model, format), figure, required)
        for model in FAMILIES
        for format in FORMATS
        for figure, required in (("decode", 0.95), ("prefill", 0.8))
    ),
    Comparison("long", "decode", 0.95),
    Comparison("long", "prefill", 0.85),
    Comparison("long-int8", "decode"),
    Comparison("long-int8", "prefill"),
    Comparison("long-not-invariant", "decode", peers_case="long"),
    Comparison("long-not-invariant", "prefill", peers_case="long"),
    Comparison("serving", "seconds", 0.7),
)
_TREE_LIMITS = {("qwen3-8b-q4_k_m", 16): 1.15, ("qwen3-8b-q4_k_m", 32): 1.25}
_LONGEST_PROBLEM = 300


class Report:
    def __init__(
        self, machine: str, bench: Bench, step_format: str, cases: Mapping[str, Case], outcomes: Mapping[str, Outcome]
    ) -> None:
        self._machine, self._bench, self._step_format = machine, bench, step_format
        self._cases, self._outcomes = cases, outcomes
        self._figures = defaultdict(dict, {name: outcome.figures for name, outcome in outcomes.items()})

    def __str__(self) -> str:
        sections = (self._speeds, self._trees, self._steps, self._memory, self._same_text, self._tiles, self._problems)
        return "\n\n".join([_paragraph(self._machine), *(part for section in sections for part in section())]) + "\n"

    def _speeds(self) -> Iterator[str]:
        sizes = self._bench.sizes
        caption = (
            f"Plain decoding and prefill in tokens a second, as the best of {sizes.runs} runs. Unless a row gives "
            f"other sizes, one request decodes {sizes.short.reply} tokens from an empty context, or prefills "
            f"{sizes.short.prompt}. Qwen3-30B-A3B has {len(sizes.models['qwen3-30b-a3b'].layers)} of its 48 layers."
        )
        header = ("", "foredraft", "llama.cpp", "Ratio", "Required on an H100")[: None if self._bench.peer else 2]
        rows = [self._compare(each) for each in _COMPARISONS if each.figure in self._figures[each.case]]
        yield from _table(caption, header, [row[: len(header)] for row in rows])

    def _compare(self, comparison: Comparison) -> list[str]:
        case, figure, required, peers_case = comparison
        ours, theirs = self._figures[case][figure], self._figures[peers_case or case].get(f"peer {figure}")
        is_time = figure == "seconds"
        ratio = theirs and (theirs / ours if is_time else ours / theirs)
        verdict = _verdict(required, is_met=ratio >= required) if ratio and required else number(required, unit="x")
        speeds = (number(each, ".2f" if is_time else ",.0f") for each in (ours, theirs))
        return [f"{self._cases[case].title}: {figure}", *speeds, number(ratio, unit="x"), verdict]

    def _trees(self) -> Iterator[str]:
        def row(name: str, rows: int) -> list[str]:
            ratio, limit = self._figures[name][f"tree {rows}"], _TREE_LIMITS.get((name, rows))
            verdict = _verdict(limit, is_met=ratio <= limit) if limit else ""
            return [self._cases[name].title, str(rows), number(ratio, unit="x"), verdict]

        caption = f"The target's pass over a tree after {self._bench.sizes.short.prompt} tokens, without sampling."
        rows = [row(name, rows) for name in self._cases for rows in TREE_ROWS if f"tree {rows}" in self._figures[name]]
        yield from _table(caption, ("", "Rows", "Time against one row", "At most on an H100"), rows)

    def _steps(self) -> Iterator[str]:
        def cell(name: str, batch: int) -> str:
            if (seconds := self._figures[name].get(f"step {batch}")) is None:
                return ""
            return f"{1000 * seconds:.1f} ({self._figures[name][f'tokens {batch}']:.1f})"

        caption = (
            f"A step of Qwen3-8B in {self._step_format} in milliseconds, and in brackets the tokens that each request "
            f"gains in it. The draft model has Qwen3-0.6B's shape and is right {DRAFT_ACCURACY:.0%} of the time. The "
            "last four methods have drafters of their papers' shapes that are hardly ever right, so only their time "
            "counts."
        )
        batches, cases = self._bench.sizes.batches, step_cases(self._bench.sizes, self._step_format)
        rows = [[cases[name].title, *(cell(name, each) for each in batches)] for name in cases if self._figures[name]]
        yield from _table(caption, ("Requests", *map(str, batches)), rows)

    def _memory(self) -> Iterator[str]:
        def row(name: str) -> list[str]:
            planned, allocated, peak = (
                self._figures[name][key] / 1e9 or None for key in ("planned", "allocated", "peak")
            )
            ratio = number(allocated and allocated / planned, unit="x")
            return [self._cases[name].title, number(planned), number(allocated), ratio, number(peak)]

        caption = (
            "GPU memory in GB: the weights and caches in the plan, all that PyTorch has allocated once the model is "
            "loaded, and the most that it reserved while loading and running it."
        )
        rows = [row(name) for name in self._cases if "planned" in self._figures[name]]
        yield from _table(caption, ("", "Planned", "Allocated", "Ratio", "Peak"), rows)

    def _same_text(self) -> Iterator[str]:
        figures, sizes = self._figures["same-text"], self._bench.sizes

        def row(method: str) -> list[str]:
            counts = (f"{figures[f'{method} {how}']:.0f} of {sizes.chats}" for how in ("alone", "batched"))
            return [f"`{method}`", *counts, f"{figures[f'{method} decode']:,.0f}", number(figures[f"{method} tokens"])]

        caption = (
            f"The real weights of {Path(self._bench.real_model).name}: how many greedy replies of up to "
            f"{sizes.chat_reply} tokens equal `plain`'s, which all must, and the speed of a request alone."
        )
        rows = [row(method) for method in REAL_METHODS if f"{method} alone" in figures]
        yield from _table(caption, ("Method", "Equal alone", "Equal batched", "Tokens a second", "Tokens a step"), rows)

    def _tiles(self) -> Iterator[str]:
        if table := self._figures["tiles"].get("table"):
            yield from ("The sweep of the kernels' tiles.", table)

    def _problems(self) -> Iterator[str]:
        problems = {name: each.problem for name in self._cases if (each := self._outcomes.get(name)) and each.problem}
        lines = [f"- `{name}` failed. {textwrap.shorten(text, _LONGEST_PROBLEM)}" for name, text in problems.items()]
        if missing := [f"`{name}`" for name in self._cases if name not in self._outcomes]:
            lines.append(f"- These cases have not run: {', '.join(missing)}.")
        if lines:
            yield "\n".join(_paragraph(line, indent="  ") for line in lines)


def _verdict(required: float, *, is_met: bool) -> str:
    return f"{required:.2f}x, {'met' if is_met else '**missed**'}"


def _table(caption: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    return [_paragraph(caption), markdown_table(header, rows)] if rows else []


def _paragraph(text: str, indent: str = "") -> str:
    return textwrap.fill(text, 120, subsequent_indent=indent, break_on_hyphens=False)
