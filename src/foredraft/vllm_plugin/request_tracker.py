"""Follows the tokens of vLLM's requests from step to step, inside a worker."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray


@dataclass(eq=False)
class TrackedRequest:
    tokens: list[int]
    draft: list[int] = field(default_factory=list)
    """What the target was last given to verify, as far as that is known."""
    continued: bool = False
    """Whether it was in an earlier step too."""


class RequestTracker:
    """vLLM gives a proposer rows without request ids, and moves them between steps."""

    def __init__(self) -> None:
        self._by_content: defaultdict[bytes, list[TrackedRequest]] = defaultdict(list)

    def identify(self, rows: Sequence[NDArray[np.int32]], sampled: Sequence[Sequence[int]]) -> list[TrackedRequest]:
        """The text in each row. A row ends with the tokens just sampled. Texts that are in no row are forgotten."""
        previous, self._by_content = self._by_content, defaultdict(list)
        requests = []
        for row, new in zip(rows, sampled, strict=True):
            if twins := previous[row[: len(row) - len(new)].tobytes()]:
                tracked = twins.pop(0)
                tracked.tokens += new
                tracked.continued = True
            else:
                tracked = TrackedRequest(row.tolist())
            self._by_content[row.tobytes()].append(tracked)
            requests.append(tracked)
        return requests
