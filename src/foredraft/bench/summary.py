"""Computes a benchmark's figures from its raw timings. `docs/measuring.md` defines them."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, zip_longest
from typing import Any

import numpy as np

from foredraft.bench.contender import Memory, Reply
from foredraft.bench.store import Case, Run
from foredraft.bench.timeline import StepTimes, step_times
from foredraft.errors import ForedraftError

_Interval = tuple[float, float]
_Work = tuple[float, float]
"""A number of tokens, and the seconds that they took."""


@dataclass(frozen=True)
class Figure:
    value: float
    spread: float | None
    """The standard deviation over cases; None if there is only one."""


@dataclass(frozen=True)
class Speed:
    tokens_per_second: Figure
    ratio: Figure | None
    """The ratio to the baseline's speed, over the cases in which both have this speed."""


@dataclass(frozen=True)
class Latency:
    """Percentiles over replies, in seconds."""

    p50: float
    p99: float
    samples: int


@dataclass(frozen=True, kw_only=True)
class Row:
    """The figures of one contender at one concurrency, for one category of prompts or, with None, for all."""

    contender: str
    concurrency: int
    category: str | None
    cases: int
    replies: int
    tokens: int
    backlog: bool
    """True if requests queued beyond `max_batch`. A client cannot tell that from prefill, so two speeds are None."""
    decode: Speed | None
    prompt: Speed | None
    """The speed of prefill."""
    throughput: Speed | None
    first_token: Latency | None
    per_token: Latency | None
    end_to_end: Latency | None
    tokens_per_step: float | None
    acceptance: float | None
    acceptance_by_position: list[float]
    drafted_by_position: list[int]
    """How many steps each of those rates rests on."""
    drafter_failed: bool
    same_text: int
    """How many of the replies equal the baseline's."""
    memory: Memory | None
    pace: StepTimes | None


@dataclass(frozen=True, kw_only=True)
class Summary:
    format: int
    machine: dict[str, object]
    settings: dict[str, Any]
    """The run's settings, with the number of prompts in place of their texts."""
    contenders: dict[str, dict[str, object]]
    baseline: str
    rows: list[Row]
    categories: list[Row]
    """Rows by category exist only for concurrency 1, where a case has one category."""
    notes: list[str]


def summarise(run: Run, cases: Sequence[Case], baseline: str) -> Summary:
    measured = [case for case in cases if case.attempts]
    if not measured:
        raise ForedraftError(f"every case was skipped; {cases[0].refusal}")
    prompts = run.settings["prompts"]
    by_concurrency, by_category = defaultdict(list), defaultdict(list)
    for case in sorted(measured, key=lambda case: case.concurrency):
        by_concurrency[case.concurrency].append(case)
        if case.concurrency == 1 and (category := prompts[case.prompts[0]]["category"]):
            by_category[category].append(case)

    def rows_of(group: Sequence[Case], category: str | None = None) -> list[Row]:
        return [_row(run, group, name, baseline, category) for name in run.contenders]

    rows = [row for group in by_concurrency.values() for row in rows_of(group)]
    return Summary(
        format=run.format,
        machine=run.machine,
        settings=run.settings | {"prompts": len(prompts)},
        contenders=run.contenders,
        baseline=baseline,
        rows=rows,
        categories=[row for category in sorted(by_category) for row in rows_of(by_category[category], category)],
        notes=_notes(run, cases, rows),
    )


def _row(run: Run, cases: Sequence[Case], name: str, baseline: str, category: str | None) -> Row:
    ours, theirs = ([_replies(case, contender) for case in cases] for contender in (name, baseline))
    replies, references = ([reply for group in groups for reply in group] for groups in (ours, theirs))
    backlog, baseline_backlog = (_has_backlog(run, cases, contender) for contender in (name, baseline))

    def phase_speed(work: Callable[[Sequence[Reply]], _Work]) -> Speed | None:
        return None if backlog else _speed(list(map(work, ours)), [] if baseline_backlog else list(map(work, theirs)))

    drafted = list(map(sum, zip_longest(*(reply.drafted_by_position for reply in replies), fillvalue=0)))
    accepted = map(sum, zip_longest(*(reply.accepted_by_position for reply in replies), fillvalue=0))
    memories = [memory for case in cases if (memory := case.attempts[name].memory)]
    return Row(
        contender=name,
        concurrency=cases[0].concurrency,
        category=category,
        cases=len(cases),
        replies=len(replies),
        tokens=sum(len(reply.arrivals) for reply in replies),
        backlog=backlog,
        decode=phase_speed(_decode_work),
        prompt=phase_speed(_prefill_work),
        throughput=_speed(list(map(_whole_work, ours)), list(map(_whole_work, theirs))),
        first_token=_latency([reply.arrivals[0] - reply.sent for reply in replies]),
        per_token=_latency([float(np.diff(reply.arrivals).mean()) for reply in replies if reply.arrivals[1:]]),
        end_to_end=_latency([reply.arrivals[-1] - reply.sent for reply in replies]),
        tokens_per_step=_quotient((len(reply.arrivals) - 1, reply.steps or 0) for reply in replies),
        acceptance=_quotient((reply.accepted or 0, reply.drafted or 0) for reply in replies),
        acceptance_by_position=[count / tried for count, tried in zip(accepted, drafted, strict=True) if tried],
        drafted_by_position=list(filter(None, drafted)),
        drafter_failed=any(case.attempts[name].failure for case in cases),
        same_text=sum(reply.text == other.text for reply, other in zip(replies, references, strict=True)),
        memory=None if category else max(memories, key=lambda memory: memory.peak, default=None),
        pace=step_times(case.attempts[name].spans for case in cases),
    )


def _replies(case: Case, name: str) -> list[Reply]:
    return [reply for conversation in case.attempts[name].replies for reply in conversation]


def _has_backlog(run: Run, cases: Sequence[Case], name: str) -> bool:
    max_batch = run.contenders[name].get("max_batch")
    return isinstance(max_batch, int) and any(_most_in_flight(_replies(case, name)) > max_batch for case in cases)


def _most_in_flight(replies: Sequence[Reply]) -> int:
    changes = sorted(change for reply in replies for change in ((reply.sent, 1), (reply.arrivals[-1], -1)))
    return max(accumulate(change for _, change in changes))


def _prefill_work(replies: Sequence[Reply]) -> _Work:
    """Return the uncached prompt tokens, and the time in which some request was waiting for its first token."""
    tokens = sum(reply.prompt_tokens - reply.cached_tokens for reply in replies)
    return tokens, _length(_waiting(replies))


def _decode_work(replies: Sequence[Reply]) -> _Work:
    """Return the tokens generated while requests ran and none was waiting for its first token, and that time."""
    waiting = _waiting(replies)
    starts = np.array([end for _, end in waiting])
    ends = np.array([start for start, _ in waiting[1:]] + [max(reply.arrivals[-1] for reply in replies)])
    tokens = 0.0
    for reply in replies:
        # Tokens are spread evenly over their step, so a step that is partly inside an interval counts partly.
        times, counts = np.unique(reply.arrivals, return_counts=True)
        made = counts.cumsum()
        tokens += float(np.sum(np.interp(ends, times, made) - np.interp(starts, times, made)))
    busy = _union((reply.sent, reply.arrivals[-1]) for reply in replies)
    return tokens, _length(busy) - _length(waiting)


def _whole_work(replies: Sequence[Reply]) -> _Work:
    return sum(len(reply.arrivals) for reply in replies), max(reply.arrivals[-1] for reply in replies)


def _waiting(replies: Sequence[Reply]) -> list[_Interval]:
    return _union((reply.sent, reply.arrivals[0]) for reply in replies)


def _union(intervals: Iterable[_Interval]) -> list[_Interval]:
    merged: list[_Interval] = []
    for start, end in sorted(intervals):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        else:
            merged.append((start, end))
    return merged


def _length(intervals: Iterable[_Interval]) -> float:
    return sum(end - start for start, end in intervals)


def _latency(seconds: Sequence[float]) -> Latency | None:
    if not seconds:
        return None
    p50, p99 = np.percentile(seconds, (50, 99)).tolist()
    return Latency(p50, p99, len(seconds))


def _speed(works: Sequence[_Work], baseline: Sequence[_Work]) -> Speed | None:
    """Pool the work of all cases into one speed. `baseline` has an entry for each case, or is empty."""
    usable = [work for work in works if all(work)]
    if not usable:
        return None
    pairs = [(ours, theirs) for ours, theirs in zip(works, baseline, strict=False) if all(ours) and all(theirs)]
    ratio = None
    if pairs:
        overall = _rate(*(ours for ours, _ in pairs)) / _rate(*(theirs for _, theirs in pairs))
        ratio = _figure(overall, [_rate(ours) / _rate(theirs) for ours, theirs in pairs])
    return Speed(_figure(_rate(*usable), [_rate(work) for work in usable]), ratio)


def _rate(*works: _Work) -> float:
    return sum(tokens for tokens, _ in works) / sum(seconds for _, seconds in works)


def _quotient(fractions: Iterable[tuple[int, int]]) -> float | None:
    usable = [fraction for fraction in fractions if fraction[1]]
    return _rate(*usable) if usable else None


def _figure(value: float, by_case: Sequence[float]) -> Figure:
    return Figure(value, statistics.stdev(by_case) if len(by_case) > 1 else None)


def _notes(run: Run, cases: Sequence[Case], rows: Sequence[Row]) -> list[str]:
    """List what a reader should know about the figures, such as skipped prompts and queueing."""
    openings = [prompt["turns"][0][:30] for prompt in run.settings["prompts"]]
    notes = [f"Skipped {opening!r}... {why}" for opening, why in zip(openings, run.skipped, strict=True) if why]
    for case in cases:
        if case.refusal:
            opening = openings[case.prompts[0]]
            notes.append(f"Skipped the case of {opening!r}... at concurrency {case.concurrency}: {case.refusal}")
        if len(set(case.prompts)) < case.concurrency:
            notes.append(f"Groups of {case.concurrency} were filled with copies of the same prompts.")
        notes += [f"{name}: {attempt.failure}" for name, attempt in case.attempts.items() if attempt.failure]
    queued = "requests queued beyond max_batch, which hides decode and prefill speeds. Compare throughput and latency."
    notes += [f"At concurrency {row.concurrency}, {queued}" for row in rows if row.backlog]
    if run.settings["rate"]:
        notes.append("The arrival rate caps throughput, unless a contender falls behind. Compare latency.")
    return list(dict.fromkeys(notes))
