"""Draws accuracy against speed, with a panel for each task."""

from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import PercentFormatter

from foredraft.bench.canvas import label, render
from foredraft.evaluation.scores import Estimate, Scores


def draw(scores: Scores) -> bytes:
    """Return the plot as a PNG."""
    tasks = list(dict.fromkeys(row.task for row in scores.rows))
    return render(lambda figure: _paint(figure, scores, tasks), width=max(8, 4.5 * len(tasks)), height=5.2)


def _paint(figure: Figure, scores: Scores, tasks: list[str]) -> None:
    exact = {row.contender: row.exact for row in scores.rows}
    markers = {name: "s" if exact[name] else "o" for name in exact}
    colours = {name: f"C{number}" for number, name in enumerate(exact)}
    for axes, task in zip(figure.subplots(1, len(tasks), squeeze=False)[0], tasks, strict=True):
        rows = [row for row in scores.rows if row.task == task]
        for row in rows:
            if speed := row.tokens_per_second:
                bars = {"xerr": _reach(speed), "yerr": _reach(row.accuracy)}
                marker, colour = markers[row.contender], colours[row.contender]
                axes.errorbar(speed.value, row.accuracy.value, fmt=marker, color=colour, capsize=2, **bars)
        if not axes.containers:
            axes.text(0.5, 0.5, "nothing was timed", ha="center", color="grey", transform=axes.transAxes)
        axes.set(title=f"{task}, {rows[0].questions} questions", ylabel="accuracy", xlim=(0, None), ylim=(0, None))
        axes.set_xlabel(f"decoding, tokens/s ({rows[0].timed} replies, one at a time)")
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    handles = [Line2D([], [], marker=markers[name], color=colours[name], linestyle="") for name in exact]
    figure.legend(handles, list(map(label, exact)), loc="outside lower center", ncols=3, frameon=False)
    figure.suptitle(f"{scores.machine}; temperature {scores.temperature:g}\nBars: 95% intervals. Circles: approximate.")


def _reach(estimate: Estimate) -> list[list[float]]:
    return [[max(0, estimate.value - estimate.low)], [max(0, estimate.high - estimate.value)]]
