"""SMC-SD (arXiv 2604.15672): nothing is rejected, and each particle's weight absorbs the mismatch.

The output approaches the target's distribution as the particles grow in number, and is approximate for any number.

It pays only where rows are cheap. Let a pass of r rows cost c(r) = max(1, r / R), and a drafter's pass rho times the
target's. For B requests with N particles of K tokens, the gain over plain decoding is then

    (K + 1) c(B) / (rho K c(B N) + c(B N (K + 1)))

For B = 1 and N = K = 8, that is 4.1 on a GPU (R = 300, rho = 0.15) and 0.7 on two cores (R = 6, rho = 0.05).
"""

from dataclasses import dataclass

import numpy as np

from foredraft.ops.arrays import Array


@dataclass
class Populations:
    """The weights of a batch's particles, in NumPy's arrays. In each request at least one is above zero."""

    log_weights: Array
    """[requests, particles], padded with -inf."""
    sizes: Array
    """How many particles each request has."""
    banked: Array
    """The sum of the logs of the mean weights that resampling has reset."""

    @property
    def weights(self) -> Array:
        """The normalised weights, which add up to 1."""
        return (relative := self._relative()) / total(relative)[:, None]

    @property
    def effective_sizes(self) -> Array:
        """The effective sample size: sum(w) ** 2 / sum(w ** 2)."""
        return total(relative := self._relative()) ** 2 / total(relative * relative)

    @property
    def log_normalisers(self) -> Array:
        """The log of the product of the mean weights at each resampling and now."""
        return self.banked + self.log_weights.max(1) + np.log(total(self._relative()) / self.sizes)

    def reweigh(self, increments: Array) -> Array:
        """Add to the log-weights, except in the requests that would have no weight left. Returns which those are."""
        updated = self.log_weights + increments
        refused = updated.max(1) == -np.inf
        self.log_weights = np.where(refused[:, None], self.log_weights, updated)
        return refused

    def resample(self, wanted: Array, uniforms: Array, *, to_one: bool = False) -> Array:
        """Resample the wanted requests systematically, or to copies of one particle, given a number in [0, 1) for each.

        Returns each new particle's ancestor. Those requests' weights are equal afterwards.
        """
        weights, own = self.weights, np.arange(self.log_weights.shape[1])
        points = uniforms[:, None] if to_one else (uniforms[:, None] + own) / self.sizes[:, None]
        drawn = (weights.cumsum(1)[:, None] <= points[:, :, None]).sum(2)
        changes = wanted[:, None] & (own < self.sizes[:, None])
        self.banked = np.where(wanted, self.log_normalisers, self.banked)
        self.log_weights = np.where(changes, 0.0, self.log_weights)
        return np.where(changes, np.minimum(drawn, (own * (weights > 0)).max(1, keepdims=True)), own)

    def _relative(self) -> Array:
        return np.exp(self.log_weights - self.log_weights.max(1, keepdims=True))


def total(values: Array) -> Array:
    """The sum along the last axis, added in order, so that the batch's padding cannot change its rounding."""
    return values.cumsum(-1)[..., -1] if values.size else values.sum(-1)
