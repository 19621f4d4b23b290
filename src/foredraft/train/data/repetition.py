"""Detects replies that fall into a loop. They teach a drafter nothing, and they inflate its acceptance rate."""

from collections import defaultdict
from collections.abc import Sequence

_REPEATS = ((16, 3), (48, 2))  # A reply loops if the same 16 tokens occur 3 times, or the same 48 twice.


def loop_start(reply: Sequence[int]) -> int | None:
    """Returns the index at which a looping reply starts to repeat itself, or None if it does not loop."""
    starts = []
    for length, times in _REPEATS:
        places: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for start in range(len(reply) - length + 1):
            seen = places[tuple(reply[start : start + length])]
            seen.append(start)
            if len(seen) == times:
                starts.append(seen[1])
                break
    return min(starts, default=None)
