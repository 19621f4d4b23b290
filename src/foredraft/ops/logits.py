"""The types of logits on the host, and of the best tokens among them."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Ranking = tuple[list[int], list[float]]
"""Tokens, best first, and their probabilities."""
