"""An engine's spans grouped into steps, and what they say about drafting behind verification."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean

from foredraft.engine.timeline import Span


@dataclass(frozen=True)
class Step:
    """A pass of the target, and the drafter's jobs in the same step."""

    target: Span
    jobs: list[Span]

    @property
    def spans(self) -> list[Span]:
        return [self.target, *self.jobs]

    @property
    def start(self) -> float:
        return min(span.start for span in self.spans)

    @property
    def end(self) -> float:
        return max(span.end for span in self.spans)

    @property
    def reads_prompt(self) -> bool:
        return any(span.name == "prompt" for span in self.spans)

    @property
    def overlapped(self) -> bool:
        return any(job.start < self.target.end and self.target.start < job.end for job in self.jobs)


@dataclass(frozen=True, kw_only=True)
class Pace:
    """Means over the steps that read no prompt."""

    steps: int
    draft_seconds: float
    verify_seconds: float
    step_seconds: float
    """From the end of the step before, so with all that is neither drafting nor verifying."""
    overlapped: float
    """The share of the steps."""
    predicted_gain: float
    """Of perfect overlap over none: (t + V) / max(t, V)."""


def steps_of(spans: Sequence[Span]) -> list[Step]:
    """Takes the spans of one attempt."""
    steps = {span.step: Step(span, []) for span in spans if span.lane == "target"}
    for span in spans:
        if span.lane == "drafter" and span.step in steps:
            steps[span.step].jobs.append(span)
    return list(steps.values())


def pace(timelines: Iterable[Sequence[Span]]) -> Pace | None:
    """Pools several attempts. An idle spell ends with a prompt, so it is never counted."""
    pairs = [(before, step) for spans in timelines for before, step in pairwise(steps_of(spans))]
    pairs = [(before, step) for before, step in pairs if not step.reads_prompt]
    if not pairs:
        return None
    draft = fmean(sum(job.end - job.start for job in step.jobs) for _, step in pairs)
    verify = fmean(step.target.end - step.target.start for _, step in pairs)
    return Pace(
        steps=len(pairs),
        draft_seconds=draft,
        verify_seconds=verify,
        step_seconds=fmean(step.end - before.end for before, step in pairs),
        overlapped=fmean(step.overlapped for _, step in pairs),
        predicted_gain=(draft + verify) / max(draft, verify),
    )


def batches_of(steps: Sequence[Step]) -> dict[Span, str]:
    """Names each span's batch, A or B. Spans do not record it, and requests move, so it goes by the majority."""
    has_two = any(_other_batch(job, step.target) for step in steps for job in step.jobs)
    batches = {}
    turn = False
    for before, step in pairwise([*steps[:1], *steps]):
        turn ^= has_two and _other_batch(step.target, before.target)
        for span in step.spans:
            batches[span] = "AB"[turn ^ _other_batch(span, step.target)]
    return batches


def _other_batch(span: Span, other: Span) -> bool:
    shared = set(span.requests) & set(other.requests)
    return 2 * len(shared) < min(len(span.requests), len(other.requests))
