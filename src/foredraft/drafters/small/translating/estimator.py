"""Turns a draft model's token probabilities into acceptance probabilities that are comparable across drafters."""

from bisect import bisect_right
from collections.abc import Mapping

from foredraft.drafters.acceptance import AcceptanceRate, RateCorrection
from foredraft.drafters.base import Context
from foredraft.drafters.draft import Draft, Node
from foredraft.drafters.lookup.drafter import LookupDrafter
from foredraft.drafters.lookup.ngrams import STRENGTHS

# The edges of the bins into which tokens are sorted by their probability under the draft model.
_PROB_EDGES = (0.003, 0.02, 0.06, 0.12, 0.2, 0.3, 0.42, 0.55, 0.7, 0.82, 0.92, 0.98)
# The factor on a token's prior odds if prompt lookup does not draft it, and if it does with each strength of match:
# first in the request's own text, and then in that of earlier requests.
_AGREEMENT_ODDS = (1.0, *(odds * 1.6**strength for odds in (1.5, 1.0) for strength in range(STRENGTHS)))


class AcceptanceEstimator:
    """Keeps an acceptance rate for each pair of a probability bin and a strength of agreement with prompt lookup."""

    def __init__(self, lookup: LookupDrafter | None, correction: RateCorrection) -> None:
        self._lookup = lookup
        middles = [(low + high) / 2 for low, high in zip((0, *_PROB_EDGES), (*_PROB_EDGES, 1), strict=True)]
        self._rates = [[AcceptanceRate(_prior(prob, odds), correction) for prob in middles] for odds in _AGREEMENT_ODDS]

    def add(self, context: Context, draft: Draft, parent: Node, probs: Mapping[int, float]) -> list[Node]:
        """Add the model's tokens after `parent`, and return their nodes in the order of `probs`.

        If lookup drafts another token there, it comes last, rated as one to which the model gave no probability.
        """
        match = self._lookup.find(context, parent) if self._lookup else None
        if match and match.token not in probs:
            probs = {**probs, match.token: 0.0}
        nodes = []
        for token, prob in probs.items():
            agreement = 1 + STRENGTHS * match.remembered + match.strength if match and match.token == token else 0
            nodes.append(draft.add(parent, token, self._rates[agreement][bisect_right(_PROB_EDGES, prob)]))
        return nodes


def _prior(prob: float, odds: float) -> float:
    accept_prob = 0.01 + 0.95 * prob
    return accept_prob * odds / (accept_prob * odds + 1 - accept_prob)
