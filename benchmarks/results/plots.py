"""The page's pictures."""

from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from benchmarks.results.markdown import number, sampling
from benchmarks.results.record import Finished
from foredraft.bench.canvas import render
from foredraft.bench.summary import Speed

_METHOD_COLOURS = {
    "plain": "#9ecae1",
    "auto": "#08519c",
    "lookup": "#a1d99b",
    "chain": "#41ab5d",
    "tree": "#006d2c",
    "minedraft": "#9e9ac8",
    "smc": "#c994c7",
    "dflash": "#41ab5d",
    "d2sd": "#006d2c",
    "flexdraft": "#9e9ac8",
}
_PEER_COLOURS = {"llama.cpp": "#fd8d3c", "transformers": "#bdbdbd", "vLLM": "#737373"}
_LIMIT = {"color": "crimson", "linestyle": "--", "linewidth": 1.2}
_LIMIT_LABEL = "bandwidth limit of plain decoding"


def draw_precisions(suites: Sequence[Finished]) -> bytes:
    """A row of panels for each suite."""
    heights = [len(suite.runs[0].names) for suite in suites]

    def paint(figure: Figure) -> None:
        grid = figure.subplots(len(suites), 2, sharex="col", sharey="row", squeeze=False, height_ratios=heights)
        for suite, (decode, prompt) in zip(suites, grid, strict=True):
            rows = suite.runs[0].rows()
            _bars(decode, suite, {name: row.decode for name, row in rows.items()})
            _bars(prompt, suite, {name: row.prompt for name, row in rows.items()})
            decode.axvline(suite.limit, **_LIMIT)
            decode.set_title(suite.title, loc="left", fontweight="bold", fontsize=10)
            decode.invert_yaxis()
        grid[-1][0].set_xlabel("Decode, tokens/s")
        grid[-1][1].set_xlabel("Prompt, tokens/s")
        figure.legend([Line2D([], [], **_LIMIT)], [_LIMIT_LABEL], loc="outside lower center", frameon=False)

    return render(paint, width=10, height=1.2 + 0.3 * sum(heights) + 0.4 * len(suites))


def draw_loads(suite: Finished) -> bytes:
    """A row of panels for each temperature, and a column for each concurrency."""
    groups = suite.by_temperature()
    heights = [len(runs[0].names) for runs in groups.values()]

    def paint(figure: Figure) -> None:
        columns = len(suite.runs) // len(groups)
        grid = figure.subplots(len(groups), columns, sharex="col", sharey="row", squeeze=False, height_ratios=heights)
        for runs, panels in zip(groups.values(), grid, strict=True):
            for run, axes in zip(runs, panels, strict=True):
                alone = run.concurrency == 1
                _bars(axes, suite, {name: row.decode if alone else row.throughput for name, row in run.rows().items()})
                axes.set_title(f"{sampling(run.temperature)}, {run.concurrency} at once", loc="left", fontsize=10)
                if axes in grid[-1]:
                    axes.set_xlabel("Decode, tokens/s" if alone else "Throughput, tokens/s")
                if alone:
                    axes.axvline(suite.limit, **_LIMIT)
            panels[0].invert_yaxis()
        figure.legend([Line2D([], [], **_LIMIT)], [_LIMIT_LABEL], loc="outside lower center", frameon=False)

    return render(paint, width=11, height=1.2 + 0.27 * sum(heights) + 0.4 * len(groups))


def _bars(axes: Axes, suite: Finished, speeds: dict[str, Speed | None]) -> None:
    values = [speed.tokens_per_second.value if speed else 0 for speed in speeds.values()]
    colours = [
        _PEER_COLOURS[suite.peers[name].engine] if name in suite.peers else _METHOD_COLOURS[name] for name in speeds
    ]
    bars = axes.barh(list(speeds), values, color=colours)
    labels = [number(value) if value else "" for value in values]
    axes.bar_label(bars, labels, padding=3, fontsize=8, bbox={"color": "white", "pad": 0.5})
    axes.margins(x=0.12)
