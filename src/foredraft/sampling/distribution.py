"""A token's distribution, without a log-probability for every token: SMC-SD reads only a few from each."""

import math
from collections.abc import Callable

from foredraft.ops.logits import Floats, Ranking

Rank = Callable[[Floats, float, int, int, float], Ranking]
"""See `Backend.gumbel_top_k`."""


class Distribution:
    """softmax(logits / temperature). Some logit is finite."""

    def __init__(self, logits: Floats, temperature: float, rank: Rank) -> None:
        self._logits = logits
        self._temperature = temperature
        self._gumbel_top_k = rank
        self._best, self._best_logprob = self._favourite(1.0)

    def logprob(self, token: int) -> float:
        return (float(self._logits[token]) - self._best) / self._temperature + self._best_logprob

    def draw(self, key: int, power: float) -> int:
        """In proportion to the probabilities to this power."""
        return self._gumbel_top_k(self._logits, self._temperature / power, key, 1, 1)[0][0]

    def log_power_sum(self, power: float) -> float:
        """The log of the sum of the probabilities, each to this power."""
        return 0.0 if power == 1 else power * self._best_logprob - self._favourite(power)[1]

    def _favourite(self, power: float) -> tuple[float, float]:
        """Its logit, and the log of its share of the probabilities to this power."""
        [token], [share] = self._gumbel_top_k(self._logits, 0, 0, 1, power / self._temperature)
        return float(self._logits[token]), math.log(share)
