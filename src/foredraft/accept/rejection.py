"""Speculative sampling (Leviathan et al., arXiv 2211.17192; Chen et al., arXiv 2302.01318).

The output follows the target's distribution, but which sample it is depends on the drafts.
"""

from collections.abc import Callable

import numpy as np

from foredraft.ops.arrays import Floats


def rejection(token: int, draft_probs: Floats, target_probs: Floats, uniform: Callable[[str], float]) -> int | None:
    """The next token, given a draft token that was sampled from `draft_probs`.

    The draft token x is kept with probability min(1, p(x) / q(x)). Otherwise the token is sampled in proportion to
    max(0, p - q). If that is 0 everywhere, as when the two differ only by rounding, the result is None, and the caller
    should sample p. `uniform(purpose)` gives a fresh number in [0, 1).
    """
    if uniform("accept") * float(draft_probs[token]) < target_probs[token]:
        return token
    residual = np.maximum(target_probs - draft_probs, 0).cumsum(dtype=np.float64)
    return int(residual.searchsorted(uniform("residual") * residual[-1], side="right")) if residual[-1] > 0 else None
