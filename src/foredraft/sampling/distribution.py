"""The host's `Distributions`. A row is worked out when it is first asked about, as SMC-SD needs only some of them."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from foredraft.ops.arrays import Array, Floats
from foredraft.ops.noise import gumbel_noise
from foredraft.ops.protocol import Ranking
from foredraft.sampling.protocol import Ranked

GumbelTopK = Callable[[Floats, float, int, int, float], Ranking]
"""The type of `Backend.gumbel_top_k`."""


class Distribution:
    """p = softmax(logits / temperature), for logits [vocab_size]. `key` selects the noise of the token's position."""

    def __init__(self, logits: Floats, temperature: float, key: int, gumbel_top_k: GumbelTopK) -> None:
        self._logits = logits
        self._temperature = temperature
        self._key = key
        self._gumbel_top_k = gumbel_top_k

    def top_k(self, count: int, inverse_temperature: float) -> Ranking:
        return self._gumbel_top_k(self._logits, self._temperature, self._key, count, inverse_temperature)

    def draw(self, key: int | None = None, power: float = 1.0) -> int:
        key = self._key if key is None else int(key) % 2**64
        return (self._gumbel_top_k(self._logits, self._temperature / power, key, 1, 1)[0] or [-1])[0]

    def draw_among(self, tokens: Sequence[int]) -> int:
        return tokens[int(np.argmax(gumbel_noise(self._key, tokens) + [self.logprob(token) for token in tokens]))]

    def logprob(self, token: int) -> float:
        if token < 0 or not (logit := float(self._logits[token])) > -math.inf:
            return -math.inf
        best, best_logprob = self._best
        return (logit - best) / self._temperature + best_logprob

    def log_power_sum(self, power: float) -> float:
        return 0.0 if power == 1 else power * self._best[1] - self._top1(power)[1]

    @cached_property
    def _best(self) -> tuple[float, float]:
        return self._top1(1.0)

    def _top1(self, power: float) -> tuple[float, float]:
        """Return the highest logit, and its token's log-probability under p ** power / sum(p ** power)."""
        tokens, probs = self._gumbel_top_k(self._logits, 0, 0, 1, power / self._temperature)
        return (float(self._logits[tokens[0]]), math.log(probs[0])) if tokens else (0.0, 0.0)


class HostDistributions:
    def __init__(self, of_row: Callable[[int], Distribution]) -> None:
        """`of_row` must remember what it has worked out."""
        self._of_row = of_row

    def top_k(self, rows: Array, count: int, inverse_temperature: float) -> Ranked:
        places = {row: place for place, row in enumerate(dict.fromkeys(rows.ravel().tolist()))}
        ranked = Ranked(np.full((len(places), count), -1), np.zeros((len(places), count), np.float32))
        for row, place in places.items():
            tokens, probs = self._of_row(row).top_k(count, inverse_temperature) if row >= 0 else ([], [])
            ranked.tokens[place, : len(tokens)], ranked.probs[place, : len(tokens)] = tokens, probs
        own = np.array([places[row] for row in rows.ravel().tolist()]).reshape(rows.shape)
        return Ranked(ranked.tokens[own], ranked.probs[own])

    def draw(self, rows: Array, keys: Array | None = None, powers: Array | None = None) -> Array:
        return self._each(Distribution.draw, -1, rows, keys, 1.0 if powers is None else powers)

    def draw_among(self, rows: Array, tokens: Array) -> Array:
        pairs = zip(rows.tolist(), tokens, strict=True)
        return np.array([self._of_row(row).draw_among(own[own >= 0]) if row >= 0 else -1 for row, own in pairs])

    def logprob(self, rows: Array, tokens: Array) -> Array:
        return self._each(Distribution.logprob, -math.inf, rows, tokens)

    def log_power_sum(self, rows: Array, powers: Array) -> Array:
        return self._each(Distribution.log_power_sum, 0.0, rows, powers)

    def _each(self, method: Callable[..., float], default: float, rows: Array, *arguments: Array) -> Array:
        calls = np.broadcast(rows, *arguments)
        values = [method(self._of_row(int(row)), *own) if row >= 0 else default for row, *own in calls]
        return np.array(values).reshape(calls.shape)
