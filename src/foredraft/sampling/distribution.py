"""The distribution of the next token, computed lazily because SMC-SD reads only a few of its probabilities."""

import math
from collections.abc import Callable

from foredraft.ops.logits import Floats, Ranking

GumbelTopK = Callable[[Floats, float, int, int, float], Ranking]
"""The type of `Backend.gumbel_top_k`."""


class Distribution:
    """p = softmax(logits / temperature), for logits [vocab_size] of which at least one is finite."""

    def __init__(self, logits: Floats, temperature: float, gumbel_top_k: GumbelTopK) -> None:
        self._logits = logits
        self._temperature = temperature
        self._gumbel_top_k = gumbel_top_k
        self._best, self._best_logprob = self._top1(1.0)

    def logprob(self, token: int) -> float:
        return (float(self._logits[token]) - self._best) / self._temperature + self._best_logprob

    def draw(self, key: int, power: float) -> int:
        """Draw a token with probability proportional to p ** power, using the Gumbel noise that `key` selects."""
        return self._gumbel_top_k(self._logits, self._temperature / power, key, 1, 1)[0][0]

    def log_power_sum(self, power: float) -> float:
        """Return log(sum(p ** power))."""
        return 0.0 if power == 1 else power * self._best_logprob - self._top1(power)[1]

    def _top1(self, power: float) -> tuple[float, float]:
        """Return the highest logit, and its token's log-probability under p ** power / sum(p ** power)."""
        [token], [prob] = self._gumbel_top_k(self._logits, 0, 0, 1, power / self._temperature)
        return float(self._logits[token]), math.log(prob)
