"""SMC-SD (arXiv 2604.15672): nothing is rejected, and each particle's weight absorbs the mismatch.

The output approaches the target's distribution as the particles grow in number, and is approximate for any number.
"""

import math
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate


class Population:
    """The weights of one request's particles. At least one is above zero."""

    def __init__(self, size: int) -> None:
        self.log_weights = [0.0] * size
        self._banked = 0.0  # The sum of the logs of the mean weights that resampling has reset.

    @property
    def weights(self) -> list[float]:
        """The normalised weights, which add up to 1."""
        total = sum(relative := self._relative())
        return [weight / total for weight in relative]

    @property
    def effective_size(self) -> float:
        """The effective sample size: sum(w) ** 2 / sum(w ** 2)."""
        relative = self._relative()
        return sum(relative) ** 2 / sum(weight * weight for weight in relative)

    @property
    def log_normaliser(self) -> float:
        """The log of the product of the mean weights at each resampling and now."""
        return self._banked + max(self.log_weights) + math.log(sum(self._relative()) / len(self.log_weights))

    def reweigh(self, increments: Sequence[float]) -> bool:
        """Add to the log-weights. Changes nothing, and returns False, if that would leave no particle any weight."""
        updated = [weight + increment for weight, increment in zip(self.log_weights, increments, strict=True)]
        if max(updated) == -math.inf:
            return False
        self.log_weights = updated
        return True

    def draw(self, uniform: float) -> int:
        """Draw one particle in proportion to its weight, given a number in [0, 1)."""
        return systematic(self.weights, uniform, 1)[0]

    def resample(self, uniform: float) -> list[int]:
        """Resample, and return the index of each new particle's ancestor. The weights are equal afterwards."""
        return self._reset(systematic(self.weights, uniform, len(self.log_weights)))

    def collapse(self, uniform: float) -> list[int]:
        """Resample with a single drawn particle as the ancestor of all."""
        return self._reset([self.draw(uniform)] * len(self.log_weights))

    def _reset(self, ancestors: list[int]) -> list[int]:
        self._banked, self.log_weights = self.log_normaliser, [0.0] * len(ancestors)
        return ancestors

    def _relative(self) -> list[float]:
        heaviest = max(self.log_weights)
        return [math.exp(weight - heaviest) for weight in self.log_weights]


def systematic(weights: Sequence[float], uniform: float, count: int) -> list[int]:
    """Systematic resampling: the particles under `count` evenly spaced points. None of them has zero weight."""
    ends = list(accumulate(weights))
    last = max(index for index, weight in enumerate(weights) if weight > 0)
    return [min(last, bisect_right(ends, (uniform + point) / count)) for point in range(count)]
