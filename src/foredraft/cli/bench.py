"""`foredraft bench`: its arguments, its progress and its tables."""

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich import box
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table
from rich.text import Text

from foredraft.cli import options
from foredraft.cli.terminal import notify, printable
from foredraft.errors import ForedraftError
from foredraft.measure.codec import to_json
from foredraft.measure.prompts import BUILT_IN, read_prompts, sample_prompts
from foredraft.measure.settings import Settings, parse_concurrencies, parse_method, parse_peer
from foredraft.params import check_int

if TYPE_CHECKING:
    from foredraft.measure.summary import Row, Speed, Summary

_DEFAULT_METHODS = ("plain", "auto")
_PIPE_WIDTH = 120
_POSITIONS_SHOWN = 8

_METHOD_HELP = "A method with any settings of its own: chain,draft_tokens=3,name=c3. Repeatable. Default: plain, auto."
_PEER_HELP = "An OpenAI-compatible server: NAME=URL, then ,model=MODEL and ,key_env=VARIABLE if needed. Repeatable."


def _shared(help: str, *names: str) -> object:
    return typer.Option(*names, help=help, rich_help_panel="Model")


def bench(
    *,
    method: Annotated[list[str] | None, typer.Option(help=_METHOD_HELP)] = None,
    peer: Annotated[list[str] | None, typer.Option(help=_PEER_HELP)] = None,
    baseline: Annotated[str | None, typer.Option(help="The contender to compare with. Default: the first.")] = None,
    prompts: Annotated[Path | None, typer.Option(help="Text, JSON Lines, JSON or CSV. Default: 16 built in.")] = None,
    limit: Annotated[int | None, typer.Option(help="Use a sample of this many prompts, across categories.")] = None,
    concurrency: Annotated[str, typer.Option(help="Requests at once, such as 1,16.")] = "1",
    repeats: Annotated[int, typer.Option(help="Times to go through the prompts.")] = 1,
    max_tokens: Annotated[int, typer.Option(help="Most tokens in a reply.")] = 128,
    temperature: Annotated[float, typer.Option(help="0 is greedy.")] = 0.0,
    seed: Annotated[int, typer.Option(help="For sampling, and for the choice that --limit makes.")] = 0,
    out: Annotated[Path | None, typer.Option(help="A folder for timings, JSON and a plot. Rerun to resume.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON in place of the tables.")] = False,
    model: Annotated[str | None, _shared("A hub name or a folder.", "--model", "-m")] = None,
    draft: Annotated[str | None, _shared("The drafter of the methods that use one. Default: a known partner.")] = None,
    draft_tokens: Annotated[int | None, _shared("Fix the depth of every method's draft. Default: adapt it.")] = None,
    acceptance: Annotated[str | None, _shared("match (the default) or rejection, for chain.")] = None,
    quantize: options.Quantize = None,
    max_context: options.MaxContext = None,
    cache_tokens: options.CacheTokens = None,
    threads: options.Threads = None,
    device: options.Device = "auto",
) -> None:
    """Compare the speed of methods and of other servers, taking turns on the same prompts."""
    shared = {
        "model": model,
        "draft": draft,
        "draft_tokens": draft_tokens,
        "acceptance": acceptance,
        "quantize": quantize,
        "max_context": max_context,
        "cache_tokens": cache_tokens,
        "threads": threads,
        "device": device,
    }
    chosen = read_prompts(prompts or BUILT_IN)
    settings = Settings(
        methods=[parse_method(text, shared) for text in method or (_DEFAULT_METHODS if model else ())],
        peers=[parse_peer(text) for text in peer or ()],
        prompts=chosen if limit is None else sample_prompts(chosen, check_int("--limit", limit, 1), seed),
        concurrencies=parse_concurrencies(concurrency),
        repeats=repeats,
        max_tokens=max_tokens,
        temperature=temperature,
        seed=seed,
    )
    baseline = baseline or settings.names[0]
    if baseline not in settings.names:
        raise ForedraftError(f"--baseline {baseline!r} is not a contender; choose from {settings.names}")

    from foredraft.measure.bench import run_cases
    from foredraft.measure.plot import draw
    from foredraft.measure.store import PLOT, RESULTS, open_store
    from foredraft.measure.summary import summarise

    with tempfile.TemporaryDirectory() as scratch, open_store(out or Path(scratch), settings) as store:
        if store.cases:
            notify(f"note: {out} already holds {len(store.cases)} cases, which are kept")
        with closing(run_cases(settings, store)) as counts:
            _show_progress(counts)
        assert store.run
        summary = summarise(store.run, store.cases, baseline)
        if out:
            store.write(RESULTS, to_json(summary, indent=1).encode())
            store.write(PLOT, draw(summary))
    if as_json:
        print(to_json(summary, indent=1))
    else:
        _show_summary(summary)
    if out:
        notify(f"Wrote {out / RESULTS} and {out / PLOT}")


def _show_progress(counts: Iterator[tuple[int, int]]) -> None:
    """Draws only between cases, so as to take no time from them, and only after the downloads' own bars."""
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    progress = Progress(*columns, console=console, auto_refresh=False, transient=True, speed_estimate_period=3600)
    task = progress.add_task("Measuring", total=None)
    try:
        for done, total in counts:
            if console.is_interactive:
                progress.start()
                progress.update(task, completed=done, total=total, refresh=True)
            elif done < total:
                notify(f"case {done + 1} of {total}")
    finally:
        progress.live.stop()


def _show_summary(summary: "Summary") -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = _PIPE_WIDTH
    lines = [
        "{processor}, {cores} cores".format(**summary.machine),
        "{prompts} prompts, up to {max_tokens} tokens, temperature {temperature:g}".format(**summary.settings),
        f"Speeds are tokens/s, ratios are to {summary.baseline}, and ± is the standard deviation over cases.",
    ]
    console.print(printable("\n".join(lines)))
    for concurrency in dict.fromkeys(row.concurrency for row in summary.rows):
        rows = [row for row in summary.rows if row.concurrency == concurrency]
        console.print(f"\nConcurrency {concurrency} (cases: {rows[0].cases})", style="bold")
        console.print(_speed_table(rows))
        console.print()
        console.print(_detail_table(rows))
    if len({row.category for row in summary.categories}) > 1:
        console.print("\nBy category, concurrency 1", style="bold")
        console.print(_category_table(summary.categories, first=next(iter(summary.contenders))))
    console.print()
    for name, description in summary.contenders.items():
        facts = ", ".join(f"{key} {value}" for key, value in description.items() if value is not None)
        console.print(printable(f"{name}: {facts}"), soft_wrap=True)
    for note in summary.notes:
        console.print(printable(note), soft_wrap=True)


def _speed_table(rows: Sequence["Row"]) -> Table:
    return _table(
        ["Contender"],
        ["Decode", "Ratio", "Prompt", "Ratio", "Throughput", "Ratio", "Same\ntext"],
        (
            [row.contender, *_speed(row.decode), *_speed(row.prompt), *_speed(row.throughput), _same(row)]
            for row in rows
        ),
    )


def _detail_table(rows: Sequence["Row"]) -> Table:
    def cells(row: "Row") -> list[str]:
        sizes = [row.memory.peak / 1e9, row.memory.weights / 1e9, row.memory.cache / 1e9] if row.memory else [None] * 3
        positions = " ".join(f"{100 * rate:.0f}" for rate in row.acceptance_by_position[:_POSITIONS_SHOWN])
        drafting = [_number(row.tokens_per_step), _number(row.acceptance, ".0%"), positions or "-"]
        return [row.contender, _number(row.first_token_seconds, ".3f"), *drafting, *map(_number, sizes)]

    figures = ["First\ntoken, s", "Tokens\na step", "Drafts\nkept", "Kept by\nposition, %"]
    return _table(["Contender"], [*figures, "Peak,\nGB", "Weights,\nGB", "Cache,\nGB"], map(cells, rows))


def _category_table(rows: Sequence["Row"], first: str) -> Table:
    def cells(row: "Row") -> list[str]:
        labels = [str(row.category) if row.contender == first else "", row.contender]
        return [*labels, *_speed(row.decode), *_speed(row.prompt), _number(row.tokens_per_step), _same(row)]

    figures = ["Decode", "Ratio", "Prompt", "Ratio", "Tokens\na step", "Same\ntext"]
    return _table(["Category", "Contender"], figures, map(cells, rows))


def _table(labels: Sequence[str], figures: Sequence[str], rows: Iterable[Sequence[str]]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for label in labels:
        table.add_column(label, overflow="fold", max_width=24)
    for figure in figures:
        table.add_column(figure, justify="right", overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    return table


def _speed(speed: "Speed | None") -> list[str]:
    """The cells of a speed and of its ratio."""
    if speed is None:
        return ["-", "-"]
    rate, ratio = speed.tokens_per_second, speed.ratio
    return [
        _with_spread(rate.value, rate.spread, ".0f" if rate.value >= 100 else ".1f"),
        _with_spread(ratio.value, ratio.spread, ".2f", "x") if ratio else "-",
    ]


def _with_spread(value: float, spread: float | None, style: str, unit: str = "") -> str:
    return f"{value:{style}}{unit}" + (f" ±{spread:{style}}" if spread else "")


def _number(value: float | None, style: str = ".2f") -> str:
    return "-" if value is None else format(value, style)


def _same(row: "Row") -> str:
    return f"{row.same_text}/{row.replies}"
