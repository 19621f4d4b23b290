"""A few steps of each method as a picture, with a lane for the target and one for the drafter."""

from collections.abc import Mapping, Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from foredraft.bench.canvas import label, render
from foredraft.bench.store import Case
from foredraft.bench.timeline import Step, batches_of, pace, steps_of

_STEPS_SHOWN = 8
_LANES = ("drafter", "target")  # from the bottom
_COLOURS = {"A": "#0072b2", "B": "#e69f00"}
_PROMPT_HATCH = "///"


def draw_lanes(cases: Sequence[Case], methods: Sequence[str]) -> bytes:
    """Returns a PNG of the first case at the largest concurrency. All the panels have one scale."""
    case = max((case for case in cases if case.attempts), key=lambda case: case.concurrency)
    timelines = {name: steps_of(case.attempts[name].spans) for name in methods}
    return render(lambda figure: _paint(figure, case, timelines), width=10, height=1.35 * len(methods) + 0.9)


def fullest_window(steps: Sequence[Step]) -> Sequence[Step]:
    """The run of steps that verifies the most requests without reading prompts; of equals, the middle one."""
    loads = [0 if step.reads_prompt else len(step.target.requests) for step in steps]
    totals = [sum(loads[first : first + _STEPS_SHOWN]) for first in range(max(1, len(steps) - _STEPS_SHOWN + 1))]
    most = max(totals)
    best = [first for first, total in enumerate(totals) if total == most]
    return steps[best[len(best) // 2] :][:_STEPS_SHOWN]


def _paint(figure: Figure, case: Case, timelines: Mapping[str, Sequence[Step]]) -> None:
    windows = {name: fullest_window(steps) for name, steps in timelines.items()}
    seconds = max(window[-1].end - window[0].start for window in windows.values())
    panels = figure.subplots(len(timelines), sharex=True, squeeze=False)[:, 0]
    for axes, (name, steps) in zip(panels, timelines.items(), strict=True):
        start = windows[name][0].start
        _lanes(axes, [step for step in steps if start <= step.start < start + seconds])
        axes.set_title(label(name), loc="left", fontweight="bold")
        if found := pace([case.attempts[name].spans]):
            times = f"drafting {1e3 * found.draft_seconds:.1f} ms, verifying {1e3 * found.verify_seconds:.1f} ms"
            axes.set_title(f"{times}, {found.overlapped:.0%} of steps overlapped", loc="right", fontsize=10)
    panels[-1].set(xlim=(0, 1e3 * seconds), xlabel="milliseconds")
    handles = [Patch(color=colour, label=f"batch {batch}") for batch, colour in _COLOURS.items()]
    handles.append(Patch(facecolor="grey", edgecolor="white", hatch=_PROMPT_HATCH, label="reads a prompt"))
    figure.legend(handles=handles, loc="outside lower center", ncols=len(handles), frameon=False)


def _lanes(axes: Axes, steps: Sequence[Step]) -> None:
    for span, batch in batches_of(steps).items():
        axes.barh(
            _LANES.index(span.lane),
            1e3 * (span.end - span.start),
            left=1e3 * (span.start - steps[0].start),
            color=_COLOURS[batch],
            edgecolor="white",
            hatch=_PROMPT_HATCH if span.name == "prompt" else None,
        )
    axes.set_yticks(range(len(_LANES)), _LANES)
    axes.set_ylim(-0.55, len(_LANES) - 0.5)
    axes.tick_params(left=False)
    axes.spines["left"].set_visible(False)
