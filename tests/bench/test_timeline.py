"""Step figures, traces and the picture, from spans written by hand."""

import io
import json
from dataclasses import asdict

import pytest
from matplotlib.image import imread

from foredraft.bench.contender import Attempt
from foredraft.bench.plots import draw_timeline, fullest_window
from foredraft.bench.store import Case
from foredraft.bench.timeline import batches_of, chrome_trace, step_times, steps_of
from foredraft.engine.timeline import Span

A, B = (0, 1, 2), (3, 4, 5)


def timeline(*steps):
    """A step is the target's (name, requests, start, end), and then the drafter's."""
    return [
        Span("drafter" if position else "target", name, number, requests, start, end)
        for number, spans in enumerate(steps)
        for position, (name, requests, start, end) in enumerate(spans)
    ]


OVERLAPPED = timeline(
    [("prompt", A + B, 0, 10), ("prompt", A + B, 0, 4)],
    [("verify", A, 13, 18), ("draft", A, 10, 13), ("draft", B, 13, 16)],
    [("verify", B, 19, 24), ("draft", A, 19, 22)],
    [("verify", (*A, 5), 25, 30), ("prompt", (3, 4, 6), 25, 40)],  # One request has changed sides.
    [("verify", (3, 4, 6), 40, 45)],
)
IN_TURN = timeline(
    [("prompt", A, 0, 10)],
    [("verify", A, 13, 18), ("draft", A, 10, 13)],
    [("prompt", B, 100, 110)],
    [("verify", B, 113, 118), ("draft", B, 110, 113)],
)


def case_of(**timelines):
    attempts = {name: Attempt([], spans=spans) for name, spans in timelines.items()}
    return Case(concurrency=6, repeat=0, prompts=[], attempts=attempts)


def test_figures_leave_out_prompts_and_idle_time():
    same = {"draft_seconds": 3, "verify_seconds": 5, "predicted_gain": 1.6}
    assert asdict(step_times([IN_TURN, IN_TURN])) == same | {"steps": 4, "step_seconds": 8, "overlapped": 0}
    expected = same | {"steps": 3, "step_seconds": (8 + 6 + 5) / 3, "overlapped": 2 / 3}
    assert asdict(step_times([OVERLAPPED])) == pytest.approx(expected)
    assert step_times([IN_TURN[:1], []]) is None


def test_batches_are_told_from_the_requests():
    assert "".join(batches_of(steps_of(OVERLAPPED)).values()) == "AA" + "AAB" + "BA" + "AB" + "B"
    assert set(batches_of(steps_of(IN_TURN)).values()) == {"A"}


def test_the_trace_has_a_process_for_each_case_and_a_thread_for_each_lane():
    cases = [case_of(m=IN_TURN), case_of(), case_of(m=OVERLAPPED)]
    events = json.loads(chrome_trace(cases, "m"))["traceEvents"]
    names = {(event["pid"], event.get("tid")): event["args"]["name"] for event in events if event["ph"] == "M"}
    assert len(events) == len(names) + len(IN_TURN) + len(OVERLAPPED)
    [event] = [event for event in events if event["name"] == "draft B"]
    assert (event["ph"], event["ts"], event["dur"]) == ("X", 13e6, 3e6)
    assert event["args"] == {"step": 1, "requests": [3, 4, 5]}
    assert names[event["pid"], event["tid"]] == "drafter"
    assert names[event["pid"], None] == "m, case 3, concurrency 6"


def test_the_window_avoids_prompts_and_the_thin_tail():
    passes = [("prompt", A + B)] * 9 + [("verify", A)] * 10 + [("verify", A[:1])] * 30
    steps = steps_of(timeline(*([(*work, start, start + 1)] for start, work in enumerate(passes))))
    assert [step.start for step in fullest_window(steps)] == list(range(10, 18))


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(("spans", "overlaps"), [(OVERLAPPED, True), (IN_TURN, False)])
def test_the_picture_shows_two_batches_at_one_time_only_with_overlap(spans, overlaps):
    name = "$\\frac$ 中\x1b"
    pixels = imread(io.BytesIO(draw_timeline([case_of(**{name: spans})], [name])))
    warmth = pixels[..., 0] - pixels[..., 2]
    assert (warmth < -0.5).mean() > 0.01
    assert (((warmth < -0.5).any(axis=0) & (warmth > 0.5).any(axis=0)).mean() > 0.08) == overlaps  # The legend is less.
