"""Draws a benchmark's summary and its timeline."""

from collections.abc import Callable, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator, PercentFormatter

from foredraft.bench.canvas import label, render
from foredraft.bench.store import Case
from foredraft.bench.summary import Latency, Row, Speed, Summary
from foredraft.bench.timeline import Step, batches_of, step_times, steps_of

_CROWDED = 12  # With more bars than this in a panel, their values are not written on them.
_STEPS_SHOWN = 8
_BATCH_COLOURS = {"A": "#0072b2", "B": "#e69f00"}
_PREFILL_HATCH = "///"
_WHISKERS = "Whiskers: for speeds, one standard deviation over cases; for latencies, from p50 to p99."

_Bar = tuple[float, float, float] | None
"""A bar's height, and how far its whisker reaches below and above."""


def draw_summary(summary: Summary) -> bytes:
    """Return a PNG with a panel for each figure, and a bar for each contender and concurrency."""
    layout = [["decode", "prompt", "throughput"], ["first", "token", "whole"], ["position", "position", "memory"]]
    layout += [["category"] * 3] if summary.categories else []
    return render(lambda figure: _paint(figure, layout, summary), width=13, height=3.2 * len(layout) + 0.8)


def _paint(figure: Figure, layout: list[list[str]], summary: Summary) -> None:
    names = list(summary.contenders)
    axes = figure.subplot_mosaic(layout)  # type: ignore[arg-type]
    panels: dict[str, tuple[str, Callable[[Row], _Bar]]] = {
        "decode": ("Decode, tokens/s", lambda row: _speed(row.decode)),
        "prompt": ("Prefill, tokens/s", lambda row: _speed(row.prompt)),
        "throughput": ("Throughput, tokens/s", lambda row: _speed(row.throughput)),
        "first": ("First token, s", lambda row: _latency(row.first_token)),
        "token": ("Per token, ms", lambda row: _latency(row.per_token, 1e3)),
        "whole": ("End to end, s", lambda row: _latency(row.end_to_end)),
        "memory": ("Peak memory, GB", lambda row: (row.memory.peak / 1e9, 0, 0) if row.memory else None),
    }
    for key, (title, bar) in panels.items():
        _bars(axes[key], names, summary.rows, bar).set(title=title, xlabel="concurrency")
    if summary.categories:
        title = "Decode by category, tokens/s, one request"
        _bars(axes["category"], names, summary.categories, lambda row: _speed(row.decode)).set(title=title)
    _acceptance(axes["position"], summary.rows[: len(names)])
    handles = [Patch(color=f"C{number}") for number in range(len(names))]
    figure.legend(handles, list(map(label, names)), loc="outside lower center", ncols=4, frameon=False)
    figure.suptitle(f"{summary.machine['processor']}\n{_WHISKERS}")


def _speed(speed: Speed | None) -> _Bar:
    rate = speed.tokens_per_second if speed else None
    return (rate.value, rate.spread or 0, rate.spread or 0) if rate else None


def _latency(latency: Latency | None, scale: float = 1) -> _Bar:
    return (scale * latency.p50, 0, scale * (latency.p99 - latency.p50)) if latency else None


def _bars(axes: Axes, names: Sequence[str], rows: Sequence[Row], bar: Callable[[Row], _Bar]) -> Axes:
    """Draw a grouped bar chart. The rows come in groups, with one row for each contender."""
    width = 0.8 / len(names)
    for number, row in enumerate(rows):
        if found := bar(row):
            (group, slot), (height, below, above) = divmod(number, len(names)), found
            bars = axes.bar(
                group - 0.4 + (slot + 0.5) * width, height, width, yerr=[[below], [above]], color=f"C{slot}"
            )
            if len(rows) <= _CROWDED:
                axes.bar_label(bars, [f"{height:.{(height < 100) + (height < 10)}f}"], fontsize=8)
    if not axes.patches:
        axes.text(0.5, 0.5, "not measured", ha="center", color="grey", transform=axes.transAxes)
        axes.set_yticks([])
    groups = [label(row.category or str(row.concurrency)) for row in rows[:: len(names)]]
    axes.set_xticks(range(len(groups)), groups, rotation=90 * (len(groups) > _CROWDED + 2))
    axes.set(ymargin=0.1, xlim=(-0.6, len(groups) - 0.4), ylim=(0, None))
    return axes


def _acceptance(axes: Axes, rows: Sequence[Row]) -> None:
    for slot, row in enumerate(rows):
        rates = row.acceptance_by_position
        axes.plot(range(1, len(rates) + 1), rates, marker="o", color=f"C{slot}")
    deepest = max(1, *(len(row.acceptance_by_position) for row in rows))
    axes.set(title=f"Acceptance rate, concurrency {rows[0].concurrency}", xlabel="position in the draft")
    axes.set(xlim=(0.5, deepest + 0.5), ylim=(0, 1.03))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))


def draw_timeline(cases: Sequence[Case], methods: Sequence[str]) -> bytes:
    """Return a PNG of when the target and the drafter ran, in a few steps of the first case of most concurrency."""
    case = max((case for case in cases if case.attempts), key=lambda case: case.concurrency)
    timelines = {name: steps_of(case.attempts[name].spans) for name in methods}
    windows = {name: fullest_window(steps) for name, steps in timelines.items()}
    seconds = max(window[-1].end - window[0].start for window in windows.values())

    def paint(figure: Figure) -> None:
        panels = figure.subplots(len(methods), sharex=True, squeeze=False)[:, 0]
        for axes, (name, steps) in zip(panels, timelines.items(), strict=True):
            start = windows[name][0].start
            for span, batch in batches_of([step for step in steps if start <= step.start < start + seconds]).items():
                style = {"color": _BATCH_COLOURS[batch], "hatch": _PREFILL_HATCH if span.name == "prompt" else None}
                length, left = 1e3 * (span.end - span.start), 1e3 * (span.start - start)
                axes.barh(int(span.lane == "target"), length, left=left, edgecolor="white", **style)
            axes.set(yticks=[0, 1], yticklabels=["drafter", "target"], ylim=(-0.55, 1.5))
            axes.set_title(label(name), loc="left", fontweight="bold")
            if times := step_times([case.attempts[name].spans]):
                means = f"drafting {1e3 * times.draft_seconds:.1f} ms, verifying {1e3 * times.verify_seconds:.1f} ms"
                axes.set_title(f"{means}, {times.overlapped:.0%} of steps overlapped", loc="right", fontsize=10)
        panels[-1].set(xlim=(0, 1e3 * seconds), xlabel="milliseconds")
        handles = [Patch(color=colour, label=f"batch {batch}") for batch, colour in _BATCH_COLOURS.items()]
        handles.append(Patch(facecolor="grey", edgecolor="white", hatch=_PREFILL_HATCH, label="prefill"))
        figure.legend(handles=handles, loc="outside lower center", ncols=len(handles), frameon=False)

    return render(paint, width=10, height=1.35 * len(methods) + 0.9)


def fullest_window(steps: Sequence[Step]) -> Sequence[Step]:
    """Return the consecutive steps that verify the most requests without prefill. Among equals, the middle ones."""
    loads = [0 if step.prefills else len(step.target.requests) for step in steps]
    totals = np.convolve(loads, np.ones(_STEPS_SHOWN), "valid") if len(steps) > _STEPS_SHOWN else np.zeros(1)
    best = np.flatnonzero(totals == totals.max())
    return steps[best[len(best) // 2] :][:_STEPS_SHOWN]
