"""A benchmark's summary, as tables on standard output."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from foredraft.bench.summary import Latency, Row, Speed, Summary
from foredraft.cli.terminal import printable

_PIPE_WIDTH = 120
_POSITIONS_SHOWN = 8
_SAMPLES_FOR_P99 = 100


def make_console() -> Console:
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = _PIPE_WIDTH
    return console


def show_summary(summary: Summary) -> None:
    console = make_console()
    lines = [
        "{processor}, {cores} cores".format(**summary.machine),
        "{prompts} prompts, up to {max_tokens} tokens, temperature {temperature:g}".format(**summary.settings),
        f"Speeds are tokens/s, ratios are to {summary.baseline}, and ± is the standard deviation over cases.",
    ]
    console.print(printable("\n".join(lines)))
    arrivals = f", arriving at {rate:g} a second" if (rate := summary.settings["rate"]) else ""
    for concurrency in dict.fromkeys(row.concurrency for row in summary.rows):
        rows = [row for row in summary.rows if row.concurrency == concurrency]
        console.print(f"\nConcurrency {concurrency}{arrivals} (cases: {rows[0].cases})", style="bold")
        console.print(_speed_table(rows))
        console.print()
        console.print(_latency_table(rows))
        if (samples := rows[0].replies) < _SAMPLES_FOR_P99:
            console.print(f"With so few replies ({samples}), a p99 is about the slowest one.")
        console.print()
        console.print(_detail_table(rows))
        if any(row.pace for row in rows):
            console.print()
            console.print(_pace_table(rows))
    if len({row.category for row in summary.categories}) > 1:
        console.print("\nBy category, concurrency 1", style="bold")
        console.print(_category_table(summary.categories, first=next(iter(summary.contenders))))
    console.print()
    for name, description in summary.contenders.items():
        facts = ", ".join(f"{key} {value}" for key, value in description.items() if value is not None)
        console.print(printable(f"{name}: {facts}"), soft_wrap=True)
    for note in summary.notes:
        console.print(printable(note), soft_wrap=True)


def _speed_table(rows: Sequence[Row]) -> Table:
    return make_table(
        ["Contender"],
        ["Decode", "Ratio", "Prompt", "Ratio", "Throughput", "Ratio", "Same\ntext"],
        (
            [row.contender, *_speed(row.decode), *_speed(row.prompt), *_speed(row.throughput), _same(row)]
            for row in rows
        ),
    )


def _latency_table(rows: Sequence[Row]) -> Table:
    def cells(row: Row) -> list[str]:
        per_token = _latency(row.per_token, ".1f", scale=1e3)
        return [row.contender, *_latency(row.first_token), *per_token, *_latency(row.end_to_end), str(row.replies)]

    figures = ["First token,\np50, s", "p99", "Per token,\np50, ms", "p99", "End to end,\np50, s", "p99", "Replies"]
    return make_table(["Contender"], figures, map(cells, rows))


def _detail_table(rows: Sequence[Row]) -> Table:
    def cells(row: Row) -> list[str]:
        sizes = [row.memory.peak / 1e9, row.memory.weights / 1e9, row.memory.cache / 1e9] if row.memory else [None] * 3
        positions = " ".join(f"{100 * rate:.0f}" for rate in row.acceptance_by_position[:_POSITIONS_SHOWN])
        drafting = [_number(row.tokens_per_step), _number(row.acceptance, ".0%"), positions or "-"]
        return [row.contender, *drafting, *map(_number, sizes)]

    figures = ["Tokens\na step", "Drafts\nkept", "Kept by\nposition, %"]
    return make_table(["Contender"], [*figures, "Peak,\nGB", "Weights,\nGB", "Cache,\nGB"], map(cells, rows))


def _pace_table(rows: Sequence[Row]) -> Table:
    cells = (
        [
            row.contender,
            *(f"{1e3 * seconds:.1f}" for seconds in (pace.draft_seconds, pace.verify_seconds, pace.step_seconds)),
            f"{pace.overlapped:.0%}",
            f"{pace.predicted_gain:.2f}x",
            str(pace.steps),
        ]
        for row in rows
        if (pace := row.pace)
    )
    times = ["Drafting\nt, ms", "Verifying\nV, ms", "Whole\nstep, ms"]
    return make_table(["Contender"], [*times, "Steps\noverlapped", "(t+V) /\nmax(t,V)", "Steps"], cells)


def _category_table(rows: Sequence[Row], first: str) -> Table:
    def cells(row: Row) -> list[str]:
        labels = [str(row.category) if row.contender == first else "", row.contender]
        return [*labels, *_speed(row.decode), *_speed(row.prompt), _number(row.tokens_per_step), _same(row)]

    figures = ["Decode", "Ratio", "Prompt", "Ratio", "Tokens\na step", "Same\ntext"]
    return make_table(["Category", "Contender"], figures, map(cells, rows))


def make_table(labels: Sequence[str], figures: Sequence[str], rows: Iterable[Sequence[str]]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for label in labels:
        table.add_column(label, overflow="fold", max_width=24)
    for figure in figures:
        table.add_column(figure, justify="right", overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    return table


def _speed(speed: Speed | None) -> list[str]:
    """The cells of a speed and of its ratio."""
    if speed is None:
        return ["-", "-"]
    rate, ratio = speed.tokens_per_second, speed.ratio
    return [
        _with_spread(rate.value, rate.spread, ".0f" if rate.value >= 100 else ".1f"),
        _with_spread(ratio.value, ratio.spread, ".2f", "x") if ratio else "-",
    ]


def _latency(latency: Latency | None, style: str = ".3f", scale: float = 1) -> list[str]:
    return [format(scale * seconds, style) for seconds in (latency.p50, latency.p99)] if latency else ["-", "-"]


def _with_spread(value: float, spread: float | None, style: str, unit: str = "") -> str:
    return f"{value:{style}}{unit}" + (f" ±{spread:{style}}" if spread else "")


def _number(value: float | None, style: str = ".2f") -> str:
    return "-" if value is None else format(value, style)


def _same(row: Row) -> str:
    return f"{row.same_text}/{row.replies}"
