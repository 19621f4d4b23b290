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

    Each draft comes with the distribution that it was sampled from. `target_probs(node)` is the target's
    distribution after a node and `draw(node)` a sample of it. `uniform(purpose)` is fresh at each position.
    """
    for node, (token, draft_probs) in enumerate(drafts):
        probs = target_probs(node)
        if not uniform("accept") * float(draft_probs[token]) < probs[token]:
            residual = np.maximum(probs - draft_probs, 0).cumsum(dtype=np.float64)
            if not residual[-1] > 0:  # the two differ only by rounding, or one is NaN
                yield draw(node), None
            else:
                yield int(residual.searchsorted(uniform("residual") * residual[-1], side="right")), None
            return
        yield token, node + 1
    yield draw(len(drafts)), None
