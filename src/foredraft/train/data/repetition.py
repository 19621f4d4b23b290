"""Detects replies that fall into a loop. They teach a drafter nothing, and they inflate its acceptance rate."""

from collections import defaultdict
from collections.abc import Sequence

_REPEATS = ((16, 3), (48, 2))  # A reply loops if the same 16 tokens occur 3 times, or the same 48 twice.


class LoopFinder:
    """Follows one growing reply, and reads each of its tokens only once."""

    def __init__(self) -> None:
        self.checked = 0
        """How many tokens of the reply it has read."""
        self._places: dict[int, list[int]] = defaultdict(list)  # where each run of tokens starts, by its hash

    def loop_start(self, reply: Sequence[int]) -> int | None:
        """Returns the index at which the reply starts to repeat itself, or None if it has not looped so far."""
        starts = []
        for length, times in _REPEATS:
            for start in range(max(0, self.checked - length + 1), len(reply) - length + 1):
                seen = self._places[hash(tuple(reply[start : start + length]))]
                seen.append(start)
                if len(seen) == times:
                    starts.append(seen[1])
                    break
        self.checked = len(reply)
        return min(starts, default=None)
