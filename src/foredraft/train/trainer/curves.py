"""Plots a run's training loss and tokens per step."""

from collections.abc import Mapping

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter

from foredraft.bench.canvas import label, render
from foredraft.train.trainer.loop import History


def plot_curves(model: str, stages: Mapping[str, History]) -> bytes:
    """Returns a PNG image of the curves. Each stage continues on the x axis where the one before it ended."""

    def paint(figure: Figure) -> None:
        loss, speed = figure.subplots(1, 2)
        before = 0
        for name, history in stages.items():
            for axes, points, style in ((loss, history.losses, "-"), (speed, history.tokens_per_step, "o-")):
                axes.plot([before + p.anchors for p in points], [p.value for p in points], style, label=name)
            before += history.anchors
        for axes in (loss, speed):
            axes.set(xlabel="blocks trained on", xscale="log")
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
            axes.xaxis.set_minor_formatter(NullFormatter())
        speed.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        loss.set(ylabel="training loss")
        speed.set(ylabel="tokens per step, held-out prompts")
        speed.legend(frameon=False)
        figure.suptitle(label(model))

    return render(paint, width=9, height=3.6)
