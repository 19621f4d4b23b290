"""The keyed Gumbel noise that sampling adds to logits. Every back end draws these values, up to rounding."""

import numpy as np
from numpy.typing import ArrayLike, NDArray


def gumbel_noise(key: int, tokens: ArrayLike) -> NDArray[np.float64]:
    """The noise of each of these token ids under a 64-bit key."""
    hashed = _scramble(_scramble(np.asarray(tokens, np.uint32) ^ np.uint32(key % 2**32)) + np.uint32(key >> 32))
    uniform = np.minimum(((hashed >> 1) + 0.5) / 2**31, 1 - 2**-24)
    return np.asarray(-np.log(-np.log1p(-uniform)), np.float64)


def _scramble(x: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """Wellons' "lowbias32" integer hash."""
    x = (x ^ x >> 16) * np.uint32(0x7FEB352D)
    x = (x ^ x >> 15) * np.uint32(0x846CA68B)
    return (x ^ x >> 16).astype(np.uint32)
