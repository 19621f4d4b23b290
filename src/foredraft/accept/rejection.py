"""Speculative sampling (Leviathan et al., arXiv 2211.17192; Chen et al., arXiv 2302.01318).

The output follows the target's distribution, but which sample it is depends on the drafts.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from foredraft.ops.protocol import Floats


def rejection(
    drafts: Sequence[tuple[int, Floats]],
    target_probs: Callable[[int], Floats],
    uniform: Callable[[str], float],
    draw: Callable[[int], int],
) -> Iterator[tuple[int, int | None]]:
    """Yield tokens as `match` does, for a chain whose node i + 1 is `drafts[i]`.

    Each draft token x comes with the distribution q that it was sampled from, and is accepted with probability
    min(1, p(x) / q(x)), where p is `target_probs(node)`. After a rejection, the token is sampled in proportion to
    max(0, p - q). `draw(node)` samples p, and `uniform(purpose)` gives a fresh number in [0, 1) at each position.
    """
    for node, (token, draft_probs) in enumerate(drafts):
        probs = target_probs(node)
        if not uniform("accept") * float(draft_probs[token]) < probs[token]:
            residual = np.maximum(probs - draft_probs, 0).cumsum(dtype=np.float64)
            if not residual[-1] > 0:  # The two differ only by rounding, or one holds NaN.
                yield draw(node), None
            else:
                yield int(residual.searchsorted(uniform("residual") * residual[-1], side="right")), None
            return
        yield token, node + 1
    yield draw(len(drafts)), None
