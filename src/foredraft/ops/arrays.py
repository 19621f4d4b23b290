"""The array functions with which a step is written once, for NumPy on the host and for PyTorch on a GPU.

Such code may also use what the two libraries spell alike: operators, indexing, `shape`, `reshape`, and `sum`, `cumsum`,
`prod`, `any` and `all` along a given axis. Integers are int64 and floats are float32. So that a GPU can replay the code
as a graph, no shape or branch may depend on a value unless `on_host` is set, and only arrays may be assigned to arrays.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = Any
"""An array of a back end: NumPy's on the host, and PyTorch's on a GPU."""
Floats = NDArray[np.float32]


class Arrays:
    """The functions for NumPy's arrays, which also specify those of other back ends."""

    on_host = True
    """Whether reading a value is free. Code may then skip work, where a GPU would pad it to a fixed shape."""

    def upload(self, values: NDArray[Any]) -> Array:
        """The back end's copy of an array. A graph cannot do this, so give a launch its inputs as arguments."""
        return values

    def read(self, values: Array) -> NDArray[Any]:
        """An array's values on the host. A GPU makes the host wait for them, and a graph cannot do this."""
        return np.asarray(values)

    def full(self, shape: tuple[int, ...], value: float) -> Array:
        """The array holds booleans, integers or floats, as `value` is one."""
        values = np.empty(shape, np.float32 if isinstance(value, float) else type(value))
        values.fill(value)  # `np.full` takes three times as long.
        return values

    def arange(self, count: int) -> Array:
        return np.arange(count)

    def where(self, condition: Array, chosen: Array | float, other: Array | float) -> Array:
        return np.where(condition, chosen, other)

    def minimum(self, values: Array, most: Array | float) -> Array:
        return np.minimum(values, most)

    def maximum(self, values: Array, least: Array | float) -> Array:
        return np.maximum(values, least)

    def max(self, values: Array, axis: int) -> Array:
        return values.max(axis)

    def concat(self, parts: Sequence[Array], axis: int = 0) -> Array:
        return np.concatenate(parts, axis)

    def argsort(self, values: Array) -> Array:
        """The stable, rising order along the last axis. The values must be numbers, and not booleans."""
        return values.argsort(kind="stable")

    def largest(self, values: Array, count: int) -> Array:
        """The indices of the `count` largest values along the last axis, in any order."""
        return values.argpartition(-count)[..., -count:]

    def searchsorted(self, rising: Array, values: Array) -> Array:
        """For each value, how many entries of the one-dimensional `rising` are no larger."""
        return rising.searchsorted(values, side="right")

    def floats(self, values: Array) -> Array:
        return values.astype(np.float32, copy=False)

    def exp(self, values: Array) -> Array:
        return np.exp(values)

    def log(self, values: Array) -> Array:
        return np.log(values)

    def tanh(self, values: Array) -> Array:
        return np.tanh(values)


HOST = Arrays()


def needed(xp: Arrays, wanted: Array) -> Array:
    """The indices of the entries to compute: on the host those that are wanted, and on a GPU all."""
    return wanted.nonzero()[0] if xp.on_host else xp.arange(len(wanted))


def rounded_up(xp: Arrays, size: int) -> int:
    """On a GPU, the next power of two, so that few graphs serve all steps."""
    return size if xp.on_host or size < 2 else 1 << (size - 1).bit_length()
