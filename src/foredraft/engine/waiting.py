"""The requests that hold no pages of the KV cache, in the order in which they get their turns."""

from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain

from foredraft.engine.request import Request


class WaitingQueue:
    """Each group of requests has a line of its own, and the lines take turns.

    Any thread may add requests, count them or list them. Only the engine's thread uses the other methods.
    """

    def __init__(self) -> None:
        self._arrivals: deque[Request] = deque()
        self._lines: OrderedDict[object, deque[Request]] = OrderedDict()

    def append(self, request: Request) -> None:
        self._arrivals.append(request)

    def extend(self, requests: Iterable[Request]) -> None:
        self._arrivals.extend(requests)

    def __iter__(self) -> Iterator[Request]:
        return chain(*(line.copy() for line in (*self._lines.values(), self._arrivals)))

    def __len__(self) -> int:
        return sum(map(len, (*self._lines.values(), self._arrivals)))

    def first(self, running: Mapping[object, int]) -> Request | None:
        """The next request of the group that has the fewest `running`. Cancelled requests are dropped on the way."""
        while self._arrivals:
            request = self._arrivals.popleft()
            self._lines.setdefault(request.group, deque()).append(request)
        while self._lines:
            line = self._lines[min(self._lines, key=lambda group: running.get(group, 0))]
            if not line[0].done:
                return line[0]
            self.remove(line[0])
        return None

    def remove(self, request: Request) -> None:
        """Take out the request that `first` returned. The rest of its group goes behind the other groups."""
        line = self._lines[request.group]
        line.popleft()
        if line:
            self._lines.move_to_end(request.group)
        else:
            del self._lines[request.group]

    def put_back(self, request: Request, *, last: bool) -> None:
        """Put a preempted request first in its group, and the group before all others or, if `last`, behind them."""
        self._lines.setdefault(request.group, deque()).appendleft(request)
        self._lines.move_to_end(request.group, last=last)
