"""Tracks the tokens of vLLM's requests from step to step, inside a worker."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray


@dataclass(eq=False)
class TrackedRequest:
    """The prompt and output tokens of one request, as a worker has seen them."""

    tokens: list[int]
    draft: list[int] = field(default_factory=list)
    """The draft that the target was last given to verify, as far as the worker knows."""
    continued: bool = False
    """True if the request was also in an earlier step."""


class RequestTracker:
    """Recognises requests by their tokens. vLLM gives a proposer rows without request ids, and reorders them."""

    def __init__(self) -> None:
        self._by_content: defaultdict[bytes, list[TrackedRequest]] = defaultdict(list)

    def identify(self, rows: Sequence[NDArray[np.int32]], sampled: Sequence[Sequence[int]]) -> list[TrackedRequest]:
        """Returns the request in each row, and forgets those in no row. Row i ends with the new tokens `sampled[i]`."""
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
