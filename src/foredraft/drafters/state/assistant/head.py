"""An assistant's head, whose tokens lie in equal clusters. Computing all of them would take most of its time."""

from dataclasses import dataclass

from foredraft.cache.kv import KVCache
from foredraft.drafters.loading.draft_vocab import DraftVocab
from foredraft.drafters.state.assistant.config import Clusters
from foredraft.ops.arrays import Array, Arrays
from foredraft.ops.protocol import Matrix
from foredraft.ops.row_arrays import RowArrays
from foredraft.ops.rows import BLOCK_OUTPUTS, block_count

_ROWS_AT_ONCE = 8  # On the host, so many rows compute the clusters that any of them has chosen. On a GPU all rows do.


@dataclass(frozen=True)
class Head:
    matrix: Matrix
    tokens: DraftVocab
    """The token of each of its outputs, which lie cluster after cluster."""


class ClusteredHead:
    def __init__(self, head: Head, clusters: Clusters, hidden_size: int, cache: KVCache, xp: Arrays) -> None:
        self._xp = xp
        self._tokens = xp.upload(head.tokens)
        self._chosen, self._size = clusters.chosen, len(head.tokens) // clusters.total
        self._blocks = block_count(len(head.tokens))
        most_of_a_row = self._chosen * (block_count(self._size) + 1)
        self._most = most = min(self._blocks, _ROWS_AT_ONCE * most_of_a_row) if xp.on_host else self._blocks
        self._run = cache.compile(lambda ops: [ops.linear_blocks(ops.input_embeds(hidden_size), head.matrix, most)])

    def logits(self, rows: RowArrays, hidden: Array, scores: Array) -> tuple[Array, Array]:
        """The logits of the clusters with each row's best `scores` [rows, clusters], and the tokens of those logits."""
        xp, count = self._xp, len(hidden)
        best = xp.argsort(-scores)[:, : self._chosen]
        outputs = (best[:, :, None] * self._size + xp.arange(self._size)).reshape(count, -1)
        step = _ROWS_AT_ONCE if xp.on_host else count
        parts = (slice(first, first + step) for first in range(0, count, step))
        logits = [self._some_logits(rows.take(part), hidden[part], outputs[part]) for part in parts]
        return xp.concat(logits), self._tokens[outputs]

    def _some_logits(self, rows: RowArrays, hidden: Array, outputs: Array) -> Array:
        """One pass, which gives each row's own `outputs` [rows, width] of the head."""
        xp, each, blocks = self._xp, self._xp.arange(len(hidden)), outputs // BLOCK_OUTPUTS
        is_wanted = xp.full((self._blocks,), False)
        is_wanted[blocks] = blocks >= 0
        places = is_wanted.cumsum(0) - 1
        listed = xp.full((self._blocks + 1,), -1)  # The last entry takes the other blocks.
        listed[xp.where(is_wanted, places, self._blocks)] = xp.arange(self._blocks)
        [logits] = self._run(rows._replace(input_embeds=hidden, outputs=each, blocks=listed[: self._most]))
        return logits[each[:, None], places[blocks] * BLOCK_OUTPUTS + outputs % BLOCK_OUTPUTS]
