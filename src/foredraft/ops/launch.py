"""What `Backend.launch` gives back: results that stay where they were computed until the host asks for them."""

import time
from collections.abc import Callable
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")
Work = Callable[..., tuple[Any, ...]]
"""A function of arrays. Its arguments and results are arrays, plain values, or nests of (named) tuples of those."""


class Handle(Generic[Value]):
    """One result of a launch. This base class holds one that is already on the host."""

    def __init__(self, value: Value, seconds: float = 0.0) -> None:
        self._value = value
        self._seconds = seconds

    @property
    def seconds(self) -> float:
        """How long the device worked on the launch. Ask only once this or a later result has been read."""
        return self._seconds

    def prefetch(self) -> None:
        """Queue the copy to the host now, so that `read` need not wait for anything that is launched afterwards."""

    def read(self) -> Value:
        """The result in NumPy's arrays. If it was prefetched before one that has been read, this does not wait."""
        return self._value


def launch_on_host(work: Work, *inputs: object, capture: bool = True) -> tuple[Handle[Any], ...]:
    """`Backend.launch` for the back ends that compute while the caller waits."""
    values = [each.read() if isinstance(each, Handle) else each for each in inputs]
    started = time.perf_counter()
    results = work(*values)
    seconds = time.perf_counter() - started
    return tuple(Handle(result, seconds) for result in results)
