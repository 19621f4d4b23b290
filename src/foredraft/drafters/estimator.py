"""Turns a model's guesses into nodes whose chances are comparable with those of every other source."""

from bisect import bisect_right
from collections.abc import Mapping

from foredraft.drafters.acceptance import AcceptanceRate, RateCorrection
from foredraft.drafters.base import Context
from foredraft.drafters.draft import Draft, Node
from foredraft.drafters.lookup import STRENGTHS, LookupDrafter

# Guesses are told apart by their share of the model's softmax, at these borders, and by how strongly lookup agrees.
_SHARES = (0.003, 0.02, 0.06, 0.12, 0.2, 0.3, 0.42, 0.55, 0.7, 0.82, 0.92, 0.98)
_AGREEMENT_ODDS = (1.0, *(1.5 * 1.6**strength for strength in range(STRENGTHS)))


class AcceptanceEstimator:
    """For one kind of guess. A guess that lookup makes too counts for more than either's alone."""

    def __init__(self, lookup: LookupDrafter | None, form: RateCorrection) -> None:
        self._lookup = lookup
        middles = [(low + high) / 2 for low, high in zip((0, *_SHARES), (*_SHARES, 1), strict=True)]
        self._rates = [[AcceptanceRate(_prior(share, odds), form) for share in middles] for odds in _AGREEMENT_ODDS]

    def add(self, context: Context, draft: Draft, parent: Node, probs: Mapping[int, float]) -> list[Node]:
        """Give a node the model's guesses, and judge lookup's guess again in their light."""
        match = self._lookup.find(context, parent) if self._lookup else None
        if match and match.token not in probs:
            probs = {**probs, match.token: 0.0}
        nodes = []
        for token, share in probs.items():
            agreement = 1 + match.strength if match and match.token == token else 0
            nodes.append(draft.add(parent, token, self._rates[agreement][bisect_right(_SHARES, share)]))
        return nodes


def _prior(share: float, odds: float) -> float:
    accept_prob = 0.01 + 0.95 * share
    return accept_prob * odds / (accept_prob * odds + 1 - accept_prob)
