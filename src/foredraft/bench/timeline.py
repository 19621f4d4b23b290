"""Groups an engine's spans into steps, to show how much drafting overlaps with verification."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean

from foredraft.bench.store import Case
from foredraft.engine.timeline import Span

_THREADS = {"target": 1, "drafter": 2}


class Step:
    """One forward pass of the target, and the drafter's jobs in the same step."""

    def __init__(self, target: Span, jobs: list[Span]) -> None:
        self.target, self.jobs, self.spans = target, jobs, [target, *jobs]
        self.start, self.end = min(span.start for span in self.spans), max(span.end for span in self.spans)
        self.prefills = any(span.name == "prompt" for span in self.spans)
        self.overlapped = any(job.start < target.end and target.start < job.end for job in jobs)


@dataclass(frozen=True, kw_only=True)
class StepTimes:
    """Means over the steps without prefill: drafting time t, verification time V, and the whole step."""

    steps: int
    draft_seconds: float
    verify_seconds: float
    step_seconds: float
    """Counted from the end of the step before, so it includes all overhead."""
    overlapped: float
    """The share of the steps in which both models were running at some moment."""
    predicted_gain: float
    """The gain of perfect overlap over none: (t + V) / max(t, V)."""


def steps_of(spans: Sequence[Span]) -> list[Step]:
    """Group the spans of one attempt by step."""
    jobs = defaultdict(list)
    for span in spans:
        if span.lane == "drafter":
            jobs[span.step].append(span)
    return [Step(span, jobs[span.step]) for span in spans if span.lane == "target"]


def step_times(timelines: Iterable[Sequence[Span]]) -> StepTimes | None:
    """Pool the steps of several attempts. Idle time is never counted, because it always ends in a prefill."""
    pairs = [(before, step) for spans in timelines for before, step in pairwise(steps_of(spans))]
    pairs = [(before, step) for before, step in pairs if not step.prefills]
    if not pairs:
        return None
    draft = fmean(sum(job.end - job.start for job in step.jobs) for _, step in pairs)
    verify = fmean(step.target.end - step.target.start for _, step in pairs)
    return StepTimes(
        steps=len(pairs),
        draft_seconds=draft,
        verify_seconds=verify,
        step_seconds=fmean(step.end - before.end for before, step in pairs),
        overlapped=fmean(step.overlapped for _, step in pairs),
        predicted_gain=(draft + verify) / max(draft, verify),
    )


def batches_of(steps: Sequence[Step]) -> dict[Span, str]:
    """Infer each span's batch, A or B, from the majority of its requests, since requests can change batch."""
    has_two = any(_other_batch(job, step.target) for step in steps for job in step.jobs)
    batches = {}
    turn = False
    for before, step in pairwise([*steps[:1], *steps]):
        turn ^= has_two and _other_batch(step.target, before.target)
        for span in step.spans:
            batches[span] = "AB"[turn ^ _other_batch(span, step.target)]
    return batches


def chrome_trace(cases: Sequence[Case], contender: str) -> bytes:
    """Return a trace in Chrome's Trace Event Format. Each case is a process, with a thread for each model."""
    events: list[dict[str, object]] = []
    for number, case in enumerate(cases, 1):
        if not case.attempts:
            continue
        pid = 10 * number  # Perfetto needs thread ids that are unique across processes.
        title = f"{contender}, case {number}, concurrency {case.concurrency}"
        events.append({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": title}})
        for name, thread in _THREADS.items():
            events.append({"ph": "M", "name": "thread_name", "pid": pid, "tid": pid + thread, "args": {"name": name}})
        for span, batch in batches_of(steps_of(case.attempts[contender].spans)).items():
            start, end = round(span.start * 1e6), round(span.end * 1e6)
            place = {"pid": pid, "tid": pid + _THREADS[span.lane], "ts": start, "dur": end - start}
            details = {"step": span.step, "requests": span.requests}
            events.append({"ph": "X", "name": f"{span.name} {batch}", "cat": span.name, **place, "args": details})
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}).encode()


def _other_batch(span: Span, other: Span) -> bool:
    shared = set(span.requests) & set(other.requests)
    return 2 * len(shared) < min(len(span.requests), len(other.requests))
