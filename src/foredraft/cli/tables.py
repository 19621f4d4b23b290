"""Prints the results of `bench` and `eval` as tables on standard output."""

import math
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from foredraft.bench.cells import number, percentiles, ratio, same_text, speed
from foredraft.bench.summary import Row, Summary
from foredraft.data.printable import printable

if TYPE_CHECKING:
    from foredraft.evaluation.scores import Estimate, Score, Scores

_PIPE_WIDTH = 120
_POSITIONS_SHOWN = 8
_SAMPLES_FOR_P99 = 100

_Cells = Mapping[str, str]
"""One row of a table: the text of each cell by its column's title."""


def show_summary(summary: Summary) -> None:
    _print("{processor}, {cores} cores".format(**summary.machine))
    _print("{prompts} prompts, up to {max_tokens} tokens, temperature {temperature:g}".format(**summary.settings))
    _print(f"Speeds are tokens/s, ratios are to {summary.baseline}, and ± is the standard deviation over cases.")
    arrivals = f", arriving at {rate:g} a second" if (rate := summary.settings["rate"]) else ""
    for concurrency, group in groupby(summary.rows, lambda row: row.concurrency):
        rows = list(group)
        _print(f"\nConcurrency {concurrency}{arrivals} (cases: {rows[0].cases})", "bold")
        for cells in (_speeds, _latencies, _drafts_and_memory, _step_times):
            _print_table([{"Contender": _label(row), **own} for row in rows if (own := cells(row))])
        for row in rows:
            if row.acceptance_by_position:
                _print(_verdict(row, summary.baseline))
        if rows[0].replies < _SAMPLES_FOR_P99:
            _print(f"With so few replies ({rows[0].replies}), a p99 is about the slowest one.\n")
    if len({row.category for row in summary.categories}) > 1:
        _print("By category, concurrency 1", "bold")
        _print_table([_by_category(row) for row in summary.categories])
    for name, description in summary.contenders.items():
        _print(f"{name}: {', '.join(f'{key} {value}' for key, value in description.items() if value is not None)}")
    for note in summary.notes:
        _print(note)


def show_scores(scores: "Scores") -> None:
    _print(f"{scores.machine}; temperature {scores.temperature:g}, up to {scores.max_tokens} tokens")
    _print(f"Accuracy is in per cent, with 95% intervals. Differences and ratios are from {scores.baseline}.")
    _print("A difference whose interval holds 0 is one that this sample cannot tell from none.\n")
    for task, group in groupby(scores.rows, lambda row: row.task):
        rows = list(group)
        _print(f"{task}: {rows[0].questions} questions, {rows[0].timed} of them timed", "bold")
        _print_table([_accuracy(row) for row in rows])


def _label(row: Row) -> str:
    return f"{row.contender} (drafter failed)" if row.drafter_failed else row.contender


def _verdict(row: Row, baseline: str) -> str:
    """Say how many steps the rates by position rest on, and whether the drafts have paid."""
    steps = " ".join(map(str, row.drafted_by_position[:_POSITIONS_SHOWN]))
    counts, speed = f"{row.contender}: steps that drafted each position: {steps}.", row.decode or row.throughput
    if row.contender == baseline or not (speed and speed.ratio):
        return counts
    change, error = speed.ratio.value - 1, 2 * (speed.ratio.spread or math.inf) / math.sqrt(row.cases)
    if abs(change) <= error:
        return f"{counts} These cases cannot tell its speed from that of {baseline}."
    return f"{counts} It is {'faster' if change > 0 else 'slower'} than {baseline}."


def _speeds(row: Row) -> _Cells:
    cells: dict[str, str] = {}
    for name, figure in (("Decode", row.decode), ("Prefill", row.prompt), ("Throughput", row.throughput)):
        cells |= {name: speed(figure), f"{name}\nratio": ratio(figure)}
    return cells | {"Same\ntext": same_text(row)}


def _latencies(row: Row) -> _Cells:
    titles = [f"{name}\n{p}" for name in ("First token, s", "Per token, ms", "End to end, s") for p in ("p50", "p99")]
    values = [*percentiles(row.first_token), *percentiles(row.per_token, ".1f", 1e3), *percentiles(row.end_to_end)]
    return dict(zip(titles, values, strict=True))


def _drafts_and_memory(row: Row) -> _Cells:
    by_position = row.acceptance_by_position[:_POSITIONS_SHOWN]
    return {
        "Tokens\na step": number(row.tokens_per_step),
        "Acceptance\nrate": number(row.acceptance, ".0%"),
        "Accepted by\nposition, %": " ".join(f"{100 * rate:.0f}" for rate in by_position),
        **{
            f"{name.title()},\nGB": number(size / 1e9)
            for name, size in (vars(row.memory) if row.memory else {}).items()
        },
    }


def _step_times(row: Row) -> _Cells:
    if row.pace is None:
        return {}
    return {
        "Drafting\nt, ms": f"{1e3 * row.pace.draft_seconds:.1f}",
        "Verifying\nV, ms": f"{1e3 * row.pace.verify_seconds:.1f}",
        "Whole\nstep, ms": f"{1e3 * row.pace.step_seconds:.1f}",
        "Steps\noverlapped": f"{row.pace.overlapped:.0%}",
        "(t+V) /\nmax(t,V)": f"{row.pace.predicted_gain:.2f}x",
        "Steps": str(row.pace.steps),
    }


def _by_category(row: Row) -> _Cells:
    speeds = {title: cell for title, cell in _speeds(row).items() if "Throughput" not in title}
    labels = {"Category": str(row.category), "Contender": row.contender}
    return labels | speeds | {"Tokens\na step": number(row.tokens_per_step)}


def _accuracy(row: "Score") -> _Cells:
    def points(estimate: "Estimate | None", sign: str) -> str:
        return "{} ({} to {})".format(*(f"{100 * each:{sign}.0f}" for each in estimate)) if estimate else ""

    return {
        "Contender": row.contender,
        "Exact": "yes" if row.exact else "no",
        "Accuracy": points(row.accuracy, ""),
        "Difference": points(row.difference, "+"),
        "Cut\nshort": str(row.cut),
        "Tokens/s": number(row.tokens_per_second.value if row.tokens_per_second else None, ".1f"),
        "Ratio": number(row.speed_ratio, unit="x"),
        "Tokens\na step": number(row.tokens_per_step),
        "ESS": number(row.effective_sample_size, ".1f"),
        "Resampled": number(row.resampling_rate, ".0%"),
    }


def _print(text: str, style: str = "") -> None:
    Console().print(Text(printable(text), style), soft_wrap=True)


def _print_table(rows: Sequence[_Cells]) -> None:
    """The first row names the columns. Nothing is printed if there are no rows."""
    if not rows:
        return
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for title in rows[0]:
        is_label = title in ("Category", "Contender")
        table.add_column(title, justify="left" if is_label else "right", overflow="fold", max_width=24)
    for row in rows:
        table.add_row(*(Text(printable(row.get(title) or "-")) for title in rows[0]))
    Console(width=None if Console().is_terminal else _PIPE_WIDTH).print(table, "")
