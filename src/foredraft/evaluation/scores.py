"""From marked replies to accuracy and speed, with what the sample can and cannot resolve."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from scipy.special import stdtrit

from foredraft.evaluation.replies import Reply

FORMAT = 1
_Z = 1.959964  # for 95%


class Estimate(NamedTuple):
    """With its 95% interval."""

    value: float
    low: float
    high: float


@dataclass(frozen=True, kw_only=True)
class Score:
    task: str
    contender: str
    exact: bool
    questions: int
    cut: int
    """Replies that reached the length limit."""
    accuracy: Estimate
    difference: Estimate | None
    """From the baseline's accuracy, on the same questions. None for the baseline."""
    timed: int
    tokens_per_second: Estimate | None
    """Of decoding, over the timed replies."""
    speed_ratio: float | None
    tokens_per_step: float | None
    effective_sample_size: float | None
    resampling_rate: float | None
    """These two are means over all rounds."""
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


class Marked(NamedTuple):
    replies: Sequence[Reply]
    right: Sequence[bool]


def score(task: str, contender: str, own: Marked, baseline: Marked, timed: int) -> Score:
    speed, usual = (_speed(each.replies[:timed]) for each in (own, baseline))
    alone = own.replies[:timed] or own.replies  # an adaptive method drafts less in a batch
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
    """Wilson's interval, which holds up near 0 and 1."""
    middle = (hits + _Z**2 / 2) / (count + _Z**2)
    reach = _Z * math.sqrt(hits * (count - hits) / count + _Z**2 / 4) / (count + _Z**2)
    return Estimate(hits / count, min(hits / count, max(0, middle - reach)), max(hits / count, min(1, middle + reach)))


def paired_difference(own: Sequence[bool], other: Sequence[bool]) -> Estimate:
    """Only questions on which the two differ count. The interval adds half a question to each of the four outcomes."""
    better, worse = (sum(a and not b for a, b in zip(*pair, strict=True)) for pair in ((own, other), (other, own)))
    count = len(own) + 2
    middle, reach = (better - worse) / count, _Z * math.sqrt(better + worse + 1 - (better - worse) ** 2 / count) / count
    return Estimate((better - worse) / len(own), max(-1, middle - reach), min(1, middle + reach))


def _speed(replies: Sequence[Reply]) -> Estimate | None:
    """All tokens over all time. The interval is from how the replies scatter about that, so it takes two."""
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
