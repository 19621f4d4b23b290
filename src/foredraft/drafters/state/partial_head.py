"""Computes only some blocks of a head's logits. A small drafter would otherwise spend most of its time on its head."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from foredraft.ops.logits import Floats, Logits
from foredraft.ops.rows import BLOCK_OUTPUTS, block_outputs


def block_count(outputs: int) -> int:
    return -(-outputs // BLOCK_OUTPUTS)


def spread(logits: Logits, blocks: Sequence[int], tokens: NDArray[np.int64]) -> Floats:
    """Turn the result of `linear_blocks` into logits [rows, vocabulary] that are -inf for all other tokens.

    `blocks` must rise, and `tokens` gives the token of each of the head's outputs.
    """
    outputs = block_outputs(blocks)
    chosen = tokens[outputs[outputs < len(tokens)]]
    result = np.full((len(logits), len(tokens)), -np.inf, np.float32)
    for row, values in zip(result, np.asarray(logits), strict=True):
        row[chosen] = values[: len(chosen)]
    return result
