"""The part of the target's head that the MTP head computes. The whole head has five times the weights of its layer."""

import numpy as np

from foredraft.ops.arrays import Array, Arrays, needed
from foredraft.ops.rows import BLOCK_OUTPUTS, block_count

_FIRST, _LAST, _RECENT = 1024, 16, 512  # in blocks
FIXED_BLOCKS = _FIRST + _LAST
_ALWAYS = 1 << 62


class Shortlist:
    """Blocks of tokens: the first, which a BPE vocabulary gives to its commonest tokens, the last, which hold its
    control tokens, and those in which recent text has had a token. The recent ones adapt it to the language.

    Its arrays are the back end's and stay in place, so it follows the text without the host.
    """

    def __init__(self, xp: Arrays, vocab_size: int) -> None:
        every = np.arange(block_count(vocab_size))
        is_fixed = (every < _FIRST) | (every >= len(every) - _LAST)
        self.most = min(len(every), FIXED_BLOCKS + _RECENT)
        """The most blocks that it lists."""
        self._xp = xp
        self._vocab_size = vocab_size
        self._fixed = xp.upload(is_fixed * _ALWAYS)
        self._clock = xp.full((1,), 0)  # how many tokens have been added
        self._last_seen = xp.full((len(every),), 0)  # the clock at each block's latest token
        self._blocks = xp.full((self.most,), -1)
        self._tokens = xp.full((self.most, BLOCK_OUTPUTS), -1)
        self._choose()

    def add(self, tokens: Array) -> None:
        self._last_seen[tokens // BLOCK_OUTPUTS] = self._clock + 1 + self._xp.arange(len(tokens))
        self._clock += len(tokens)
        self._choose()

    def listed(self) -> tuple[Array, Array]:
        """`RowArrays.blocks`, and the token of each of their outputs, or -1. Only a GPU's lists are padded."""
        count = len(needed(self._xp, self._blocks >= 0))
        return self._blocks[:count], self._tokens[:count].reshape(-1)

    def forget(self) -> None:
        self._last_seen *= 0
        self._choose()

    def _choose(self) -> None:
        xp, claims = self._xp, self._xp.maximum(self._last_seen, self._fixed)
        best = xp.argsort(-claims)[: self.most]
        self._blocks[:] = xp.where(claims[best] > 0, best, -1)
        tokens = self._blocks[:, None] * BLOCK_OUTPUTS + xp.arange(BLOCK_OUTPUTS)
        self._tokens[:] = xp.where((tokens >= 0) & (tokens < self._vocab_size), tokens, -1)
