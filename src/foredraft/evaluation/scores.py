"""Computes accuracy and speed from graded replies, with 95% confidence intervals."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from scipy.special import stdtrit

FORMAT = 1
_Z = 1.959964  # The normal quantile for a 95% interval.


@dataclass(frozen=True, kw_only=True)
class Reply:
    """One line of replies.jsonl. It is found by its `key`; the next three fields are for people who read the file."""

    format: int = FORMAT
    key: str
    contender: str
    task: str
    question: int
    text: str
    cut: bool
    """True if the reply reached the length limit."""
    exact: bool
    tokens: int
    steps: int
    decode_seconds: float
    timed_on: str | None
    """A description of the machine if the reply was generated alone, and otherwise None."""
    effective_sample_size: float | None
    resampling_rate: float | None
    collapses: int


class Estimate(NamedTuple):
    """A value with its 95% confidence interval."""

    value: float
    low: float
    high: float


@dataclass(frozen=True, kw_only=True)
class Score:
    """The figures of one contender on one task. `docs/measuring.md` describes them."""

    task: str
    contender: str
    exact: bool
    questions: int
    cut: int
    accuracy: Estimate
    difference: Estimate | None
    """The accuracy minus the baseline's on the same questions. It is None for the baseline."""
    timed: int
    tokens_per_second: Estimate | None
    speed_ratio: float | None
    tokens_per_step: float | None
    effective_sample_size: float | None
    resampling_rate: float | None
    collapses: int


@dataclass(frozen=True, kw_only=True)
class Scores:
    format: int = FORMAT
    machine: str
    baseline: str
    temperature: float
    max_tokens: int
    seed: int
    shots: int
    rows: list[Score]


class Graded(NamedTuple):
    replies: Sequence[Reply]
    right: Sequence[bool]


def score(task: str, contender: str, own: Graded, baseline: Graded, timed: int) -> Score:
    speed, usual = (_speed(each.replies[:timed]) for each in (own, baseline))
    alone = own.replies[:timed] or own.replies  # An adaptive method drafts less in a batch.
    steps = sum(reply.steps for reply in alone)
    return Score(
        task=task,
        contender=contender,
        exact=all(reply.exact for reply in own.replies),
        questions=len(own.right),
        cut=sum(reply.cut for reply in own.replies),
        accuracy=proportion(sum(own.right), len(own.right)),
        difference=None if own is baseline else paired_difference(own.right, baseline.right),
        timed=len(own.replies[:timed]),
        tokens_per_second=speed,
        speed_ratio=speed.value / usual.value if speed and usual else None,
        tokens_per_step=sum(reply.tokens - 1 for reply in alone) / steps if steps else None,
        effective_sample_size=_by_round([(reply.effective_sample_size, reply.steps) for reply in own.replies]),
        resampling_rate=_by_round([(reply.resampling_rate, reply.steps) for reply in own.replies]),
        collapses=sum(reply.collapses for reply in own.replies),
    )


def proportion(hits: int, count: int) -> Estimate:
    """Estimate a proportion with Wilson's interval, which stays valid near 0 and 1."""
    middle = (hits + _Z**2 / 2) / (count + _Z**2)
    reach = _Z * math.sqrt(hits * (count - hits) / count + _Z**2 / 4) / (count + _Z**2)
    return Estimate(hits / count, min(hits / count, max(0, middle - reach)), max(hits / count, min(1, middle + reach)))


def paired_difference(own: Sequence[bool], other: Sequence[bool]) -> Estimate:
    """Estimate a paired difference in accuracy. The interval adds half a question to each of the four outcomes."""
    better, worse = (sum(a and not b for a, b in zip(*pair, strict=True)) for pair in ((own, other), (other, own)))
    count = len(own) + 2
    middle, reach = (better - worse) / count, _Z * math.sqrt(better + worse + 1 - (better - worse) ** 2 / count) / count
    return Estimate((better - worse) / len(own), max(-1, middle - reach), min(1, middle + reach))


def _speed(replies: Sequence[Reply]) -> Estimate | None:
    """Estimate the decoding speed as total tokens over total time. The ratio's t interval needs two replies."""
    pairs = [(reply.tokens - 1, reply.decode_seconds) for reply in replies if reply.tokens > 1]
    if len(pairs) < 2 or not (total := sum(seconds for _, seconds in pairs)):
        return None
    rate = sum(tokens for tokens, _ in pairs) / total
    scatter = sum((tokens - rate * seconds) ** 2 for tokens, seconds in pairs) * len(pairs) / (len(pairs) - 1)
    reach = float(stdtrit(len(pairs) - 1, 0.975)) * math.sqrt(scatter) / total
    return Estimate(rate, max(0, rate - reach), rate + reach)


def _by_round(values: Sequence[tuple[float | None, int]]) -> float | None:
    known = [(value, rounds) for value, rounds in values if value is not None and rounds]
    return sum(value * rounds for value, rounds in known) / sum(rounds for _, rounds in known) if known else None
