"""Turns a draft model's token probabilities into acceptance probabilities that are comparable across drafters.

There is a rate for each pair of a probability bin and a strength of agreement with prompt lookup.
"""

import numpy as np
from numpy.typing import NDArray

from foredraft.drafters.acceptance import DOUBTED_WEIGHT, PRIOR_WEIGHT, RATE_WINDOW, RateCorrection
from foredraft.drafters.lookup.ngrams import STRENGTHS, Match
from foredraft.ops.tree import RateTable

PROB_EDGES = (0.003, 0.02, 0.06, 0.12, 0.2, 0.3, 0.42, 0.55, 0.7, 0.82, 0.92, 0.98)
"""The edges of the bins into which tokens are sorted by their probability under the draft model."""
# The factor on a token's prior odds if prompt lookup does not draft it, and if it does with each strength of match:
# first in the request's own text, and then in that of earlier requests.
_AGREEMENT_ODDS = (1.0, *(odds * 1.6**strength for odds in (1.5, 1.0) for strength in range(STRENGTHS)))


def agreement_of(match: Match) -> int:
    """The agreement of the token that lookup drafts. Any other token has 0."""
    return 1 + STRENGTHS * match.remembered + match.strength


def is_from_lookup(rate_ids: NDArray[np.int64]) -> NDArray[np.bool_]:
    """Whether the host rated each of these nodes, or lookup drafted it and the model gave it next to no probability."""
    agreements, bins = np.divmod(rate_ids, 1 + len(PROB_EDGES))
    return np.asarray((rate_ids < 0) | ((agreements % len(_AGREEMENT_ODDS) > 0) & (bins == 0)))


def priors() -> NDArray[np.float64]:
    """[agreements, bins]: the rates before anything has been observed."""
    probs = 0.01 + 0.95 * (np.array([0, *PROB_EDGES]) + np.array([*PROB_EDGES, 1])) / 2
    weighted = np.outer(_AGREEMENT_ODDS, probs)
    return np.asarray(weighted / (weighted + 1 - probs))


class Rates:
    """`AcceptanceRate`s in an array. Each of the drafter's models has `classes` sets of them, and one correction."""

    def __init__(self, models: int = 1, classes: int = 1) -> None:
        self._values = np.tile(priors().ravel(), (models, classes))
        self._weights = np.full(self._values.size, float(PRIOR_WEIGHT))
        self._corrections = [RateCorrection() for _ in range(models)]
        self._edges = np.array(PROB_EDGES, np.float32)

    def table(self) -> RateTable:
        factors = [[correction.factor] for correction in self._corrections]
        accept_probs = (self._values * factors).astype(np.float32)
        return RateTable(self._edges, accept_probs.reshape(-1, len(_AGREEMENT_ODDS), 1 + len(PROB_EDGES)))

    def doubt(self) -> None:
        """Let the samples so far count for little."""
        self._weights = np.minimum(self._weights, DOUBTED_WEIGHT)
        for correction in self._corrections:
            correction.doubt()

    def record(self, rate_ids: NDArray[np.int64], hits: NDArray[np.bool_]) -> None:
        """Note whether each of some draft tokens was accepted, given that its parent was."""
        values, size = self._values.reshape(-1), self._values.size
        counts, sums = np.bincount(rate_ids, minlength=size), np.bincount(rate_ids, hits, size)
        expected = counts * values
        totals = np.array([sums, expected, counts]).reshape(3, len(self._corrections), -1).sum(2)
        for correction, own in zip(self._corrections, totals.T.tolist(), strict=True):
            correction.record(*own)
        self._weights = np.minimum(self._weights + counts, RATE_WINDOW)
        values += (sums - expected) / np.maximum(self._weights, counts)
