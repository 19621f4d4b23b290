"""The part of the target's head that the MTP head computes. The whole head has five times the weights of its layer."""

from collections import OrderedDict
from collections.abc import Iterable

from foredraft.drafters.state.partial_head import block_count
from foredraft.ops.rows import BLOCK_OUTPUTS

_FIRST, _LAST, _RECENT = 1024, 16, 512  # in blocks


class Shortlist:
    """Blocks of tokens: the first, which a BPE vocabulary gives to its commonest tokens, the last, which hold its
    control tokens, and those in which recent text has had a token. The recent ones adapt it to the language."""

    def __init__(self, vocab_size: int) -> None:
        every = range(block_count(vocab_size))
        self._fixed = {*every[:_FIRST], *every[-_LAST:]}
        self._recent: OrderedDict[int, None] = OrderedDict()
        self.most = min(len(every), len(self._fixed) + _RECENT)

    def add(self, tokens: Iterable[int]) -> None:
        for token in tokens:
            if (block := token // BLOCK_OUTPUTS) not in self._fixed:
                self._recent[block] = None
                self._recent.move_to_end(block)
        while len(self._recent) > _RECENT:
            self._recent.popitem(last=False)

    def blocks(self) -> list[int]:
        return sorted([*self._fixed, *self._recent])

    def forget(self) -> None:
        self._recent.clear()
