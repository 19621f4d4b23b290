"""A benchmark's summary as one picture."""

import io
import textwrap
import warnings
from collections.abc import Callable, Sequence

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator, PercentFormatter

from foredraft.measure.summary import Row, Speed, Summary

_STYLE = {"text.parse_math": False, "text.usetex": False, "axes.spines.top": False, "axes.spines.right": False}
_CROWDED = 12  # bars in a panel, beyond which their values are not written on them

_Bar = tuple[float, float | None] | None
"""A height and its spread."""


def draw(summary: Summary) -> bytes:
    """Returns a PNG."""
    names = list(summary.contenders)
    with rc_context(_STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing")
        layout = [["decode", "prompt", "throughput"], ["first", "position", "memory"]]
        layout += [["category"] * 3] if summary.categories else []
        figure = Figure(figsize=(13, 3.4 * len(layout) + 0.8), layout="constrained")
        axes = figure.subplot_mosaic(layout)  # type: ignore[arg-type]
        panels: dict[str, tuple[str, Callable[[Row], _Bar]]] = {
            "decode": ("Decode, tokens/s", lambda row: _bar(row.decode)),
            "prompt": ("Prompt, tokens/s", lambda row: _bar(row.prompt)),
            "throughput": ("Throughput, tokens/s", lambda row: _bar(row.throughput)),
            "first": ("Median time to first token, s", lambda row: (row.first_token_seconds, None)),
            "memory": ("Peak memory, GB", lambda row: (row.memory.peak / 1e9, None) if row.memory else None),
        }
        for key, (title, bar) in panels.items():
            _bars(axes[key], names, summary.rows, bar).set(title=title, xlabel="concurrent requests")
        if summary.categories:
            title = "Decode by category, tokens/s, one request"
            _bars(axes["category"], names, summary.categories, lambda row: _bar(row.decode)).set(title=title)
        _acceptance(axes["position"], summary.rows[: len(names)])
        handles = [Patch(color=f"C{number}") for number in range(len(names))]
        figure.legend(handles, list(map(_label, names)), loc="outside lower center", ncols=4, frameon=False)
        figure.suptitle(f"{summary.machine['processor']}. Whiskers: one standard deviation over cases.")
        png = io.BytesIO()
        figure.savefig(png, format="png", dpi=110)
    return png.getvalue()


def _bar(speed: Speed | None) -> _Bar:
    return (speed.tokens_per_second.value, speed.tokens_per_second.spread) if speed else None


def _bars(axes: Axes, names: Sequence[str], rows: Sequence[Row], bar: Callable[[Row], _Bar]) -> Axes:
    """The rows come in groups of one for each contender."""
    width = 0.8 / len(names)
    for number, row in enumerate(rows):
        group, slot = divmod(number, len(names))
        if found := bar(row):
            height, spread = found
            drawn = axes.bar(group - 0.4 + (slot + 0.5) * width, height, width, yerr=spread, color=f"C{slot}")
            if len(rows) <= _CROWDED:
                decimals = (height < 100) + (height < 10)
                axes.bar_label(drawn, [f"{height:.{decimals}f}"], fontsize=8, padding=2)
    groups = [_label(row.category or str(row.concurrency)) for row in rows[:: len(names)]]
    axes.set_xticks(range(len(groups)), groups, rotation=90 * (len(groups) > _CROWDED + 2))
    axes.margins(y=0.1)
    axes.set(xlim=(-0.6, len(groups) - 0.4), ylim=(0, None))
    return axes


def _acceptance(axes: Axes, rows: Sequence[Row]) -> None:
    for slot, row in enumerate(rows):
        rates = row.acceptance_by_position
        axes.plot(range(1, len(rates) + 1), rates, marker="o", color=f"C{slot}")
    deepest = max(1, *(len(row.acceptance_by_position) for row in rows))
    axes.set(title=f"Drafts accepted, concurrency {rows[0].concurrency}", xlabel="position in the draft")
    axes.set(xlim=(0.5, deepest + 0.5), ylim=(0, 1.03))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))


def _label(text: str) -> str:
    return textwrap.fill("".join(letter if letter.isprintable() else " " for letter in text[:88]), 44)
