"""Chooses the draft length, and whether to overlap drafting with verification, from the times of recent steps.

vLLM's model cannot be timed on made-up input, so every figure comes from real steps. A size that has not been seen
recently is assumed to be cheap, so that it is tried and thereby measured.
"""

import math
from collections import defaultdict, deque
from itertools import accumulate
from statistics import median_low
from typing import NamedTuple

import numpy as np

MEMORY_STEPS = 256
_PLAN_STEPS = 4  # A plan is kept for this many steps, since it takes a few to time it.
_SIZES_PER_DOUBLING = 3
_PRIOR_ACCEPTED, _PRIOR_TESTED = 6, 8  # The acceptance rate starts as if 6 of 8 draft tokens had been accepted.


class Plan(NamedTuple):
    length: int
    """The number of tokens in each draft."""
    overlap: bool
    """True if half of the requests are drafted for while the other half are verified."""


PLAIN = Plan(0, overlap=False)


class _Curve:
    """The seconds that a pass takes, as a function of its rows.

    It interpolates between the median times of similar sizes. It is constant above the largest size seen, and
    proportional to the rows below the smallest.
    """

    def __init__(self, samples: list[tuple[int, float]]) -> None:
        groups = defaultdict(list)
        for rows, seconds in samples:
            groups[round(_SIZES_PER_DOUBLING * math.log2(rows))].append((seconds, rows))
        points = [median_low(groups[size]) for size in sorted(groups, reverse=True) if len(groups[size]) > 1]
        self.known = bool(points)
        falling = accumulate((seconds for seconds, _ in points), min)  # Fewer rows never really cost more.
        self._seconds = [*falling, 0.0][::-1]
        self._rows = [*(rows for _, rows in points), 0][::-1]

    def __call__(self, rows: float) -> float:
        return float(np.interp(rows, self._rows, self._seconds))


class _Recent:
    """The (count, value) samples of the last `MEMORY_STEPS` steps."""

    def __init__(self) -> None:
        self._samples: deque[tuple[int, int, float]] = deque()

    def add(self, step: int, count: int, value: float) -> None:
        self._samples.append((step, count, value))
        self._forget(step)

    def at(self, step: int) -> list[tuple[int, float]]:
        self._forget(step)
        return [(count, value) for _, count, value in self._samples]

    def _forget(self, step: int) -> None:
        while self._samples and self._samples[0][0] < step - MEMORY_STEPS:
            self._samples.popleft()


class Planner:
    """Collects times and acceptance counts, and picks the plan with the most expected tokens a second."""

    def __init__(self, max_length: int, *, adaptive: bool, may_overlap: bool) -> None:
        self.max_length = max_length
        self._adaptive = adaptive
        self._may_overlap = may_overlap
        self._step = 0
        self._steps, self._passes, self._acceptance = _Recent(), _Recent(), _Recent()
        self._plan, self._plan_ends = PLAIN, 0

    def record_step(self, rows: int, seconds: float) -> None:
        """Records that the target took `seconds` for a step of this many rows."""
        self._step += 1
        self._steps.add(self._step, rows, seconds)

    def record_pass(self, requests: int, seconds: float) -> None:
        """Records that the drafter took `seconds` to add one token to the drafts of this many requests."""
        self._passes.add(self._step, requests, seconds)

    def record_acceptance(self, outcomes: list[tuple[int, int]]) -> None:
        """Records the (drafted, accepted) token counts of each draft in a step."""
        tested = sum(min(length, accepted + 1) for length, accepted in outcomes)
        self._acceptance.add(self._step, tested, sum(accepted for _, accepted in outcomes))

    def plan(self, requests: int) -> Plan:
        """Returns the plan that is expected to decode this many requests fastest."""
        may_overlap = self._may_overlap and requests > 1
        if not requests:
            return PLAIN
        if self._step >= self._plan_ends or (self._plan.overlap and not may_overlap):
            self._plan, self._plan_ends = self._choose(requests, may_overlap), self._step + _PLAN_STEPS
        return self._plan if self._adaptive else Plan(self.max_length, may_overlap)

    def min_path_prob(self, requests: int) -> float:
        """Returns the acceptance probability above which a draft token that was free to make pays for its row.

        For N requests, drafts of at most k tokens and verification time V(rows), it is (V(N (1 + k)) / V(N) - 1) / k.
        """
        verify = _Curve(self._steps.at(self._step))
        if not (self._adaptive and verify.known and requests):
            return 0.0
        return (verify(requests * (1 + self.max_length)) / verify(requests) - 1) / self.max_length

    def _choose(self, requests: int, may_overlap: bool) -> Plan:
        """Maximises B (1 + a + ... + a^k) / T over the draft length k and the schedule, at acceptance rate a.

        With drafting time t and verification time V, a sequential step has B = requests and T = t + V. An overlapped
        step has B = requests / 2 and T = max(t, V).
        """
        verify, draft = _Curve(self._steps.at(self._step)), _Curve(self._passes.at(self._step))
        if not verify.known:
            return Plan(self.max_length, may_overlap)
        outcomes = self._acceptance.at(self._step)
        accept_prob = (_PRIOR_ACCEPTED + sum(accepted for _, accepted in outcomes)) / (
            _PRIOR_TESTED + sum(n for n, _ in outcomes)
        )

        def tokens_per_second(plan: Plan) -> float:
            batch = requests / 2 if plan.overlap else requests
            times = plan.length * draft(batch), verify(batch * (1 + plan.length))
            tokens = batch * sum(accept_prob**depth for depth in range(1 + plan.length))
            return tokens / (max(times) if plan.overlap else sum(times))

        lengths = range(1, self.max_length + 1)
        plans = [PLAIN, *(Plan(length, overlap) for overlap in sorted({False, may_overlap}) for length in lengths)]
        return max(plans, key=tokens_per_second)
