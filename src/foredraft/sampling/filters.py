"""Pure functions of one row of logits [vocab_size]."""

import numpy as np

from foredraft.ops.arrays import Floats
from foredraft.results import TokenLogprobs

_SETS = 2048


def softmax(logits: Floats, temperature: float) -> Floats:
    weights: Floats = logits - logits.max()
    np.maximum(weights, -200 * temperature, out=weights)
    weights /= temperature
    np.exp(weights, out=weights)
    weights /= weights.sum()
    return weights


def truncate(logits: Floats, temperature: float, *, min_p: float, top_k: int, top_p: float) -> Floats:
    """Set to -inf what min-p, then top-k, then top-p remove. Tokens that tie stay or go together."""
    if not 0 < top_k <= _SETS // 4 or len(logits) < 4 * _SETS:
        return _truncate_all(logits, temperature, min_p, top_k, top_p)
    # The best logits of some disjoint sets hold top_k that reach this bound, so no token below it stays.
    bests = logits[: len(logits) // _SETS * _SETS].reshape(-1, _SETS).max(0)
    candidates = np.flatnonzero(logits >= np.partition(bests, -top_k)[-top_k])
    result = np.full_like(logits, -np.inf)
    result[candidates] = _truncate_all(logits[candidates], temperature, min_p, top_k, top_p)
    return result


def _truncate_all(logits: Floats, temperature: float, min_p: float, top_k: int, top_p: float) -> Floats:
    floor = logits.max() + np.float32(temperature * np.log(min_p)) if min_p > 0 else -np.inf
    if 0 < top_k < len(logits):
        floor = max(floor, np.partition(logits, -top_k)[-top_k])
    if floor > -np.inf:
        logits = np.where(logits < floor, -np.inf, logits)
    if top_p < 1:
        probabilities = softmax(logits, temperature)
        # The tokens below this bound cannot add up to the mass that top-p removes, so they need no sorting.
        likely = np.sort(probabilities[probabilities >= (1 - top_p) / len(logits) / 2])[::-1]
        last = np.searchsorted(likely.cumsum(dtype=np.float64)[:-1], top_p)
        logits = np.where(probabilities < likely[last], -np.inf, logits)
    return logits


def token_logprobs(logits: Floats, token: int, top: list[int]) -> TokenLogprobs:
    """Return the log-probabilities of `token` and of the tokens in `top`, at temperature 1."""
    logprobs = logits - logits.max()
    logprobs -= np.log(np.exp(logprobs).sum())
    return TokenLogprobs(token_id=token, logprob=float(logprobs[token]), top={i: float(logprobs[i]) for i in top})
