"""A small model that reads drafts as they grow. Its keys and values lie in the sequences' own pages."""

import time
from dataclasses import dataclass, field

from foredraft.drafters.base import Budget, Context
from foredraft.drafters.draft import Draft, Node
from foredraft.models.decoder import Decoder
from foredraft.ops.logits import Logits, with_width
from foredraft.ops.rows import Rows

_CATCH_UP_ROWS = 256


@dataclass(eq=False)
class DraftState:
    """How much of one draft the small model has read in this step."""

    context: Context
    draft: Draft
    slots: dict[Node, tuple[int, ...]] = field(default_factory=dict)
    """For each node that it has read, the slots of the drafts down to it."""

    @property
    def lag(self) -> int:
        """How many committed tokens it has yet to read."""
        return len(self.context.tokens) - self.context.table.num_draft_computed_tokens

    @property
    def free_slots(self) -> int:
        """How many more nodes it can read. The root has its own slot."""
        return self.context.free_slots - len(self.slots)


class DraftModelRunner:
    def __init__(self, decoder: Decoder, target_vocabulary: int) -> None:
        self._decoder = decoder
        self._target_vocabulary = target_vocabulary
        self.move = decoder.move
        self.context_limit = decoder.config.context_limit(None)

    def catch_up(self, context: Context, length: int) -> None:
        """Read committed tokens until `length` of them are in the cache."""
        while context.table.num_draft_computed_tokens < length:
            end = min(length, context.table.num_draft_computed_tokens + _CATCH_UP_ROWS)
            rows = Rows()
            self._add_committed(rows, context, end)
            self._run(rows)
            context.table.num_draft_computed_tokens = end

    def read(self, nodes: dict[DraftState, list[Node]], budget: Budget) -> Logits:
        """Read nodes in one pass, and return the logits after each. A parent comes before its children.

        Accepted drafts are read again with the next root. That is a few rows, which cost less than moving them.
        """
        rows = Rows()
        for reading, unread in nodes.items():
            length = len(reading.context.tokens)
            self.begin(rows, reading.context, length, len(nodes))
            for node in unread:
                if node.parent is None:
                    reading.slots[node] = ()
                else:
                    reading.slots[node] = (*reading.slots[node.parent], length + len(reading.slots) - 1)
                    rows.add_node(node.path[-1], length, reading.slots[node])
                rows.want_logits()
        logits = self.run(rows, budget)
        for reading in nodes:
            reading.context.table.num_draft_computed_tokens = len(reading.context.tokens)
        return logits

    def begin(self, rows: Rows, context: Context, end: int, sequences: int) -> None:
        """Start a sequence, one of so many in a pass, with its unread tokens up to `end`. A backlog is read first."""
        self.catch_up(context, end - _CATCH_UP_ROWS // sequences - 1)
        self._add_committed(rows, context, end)

    def run(self, rows: Rows, budget: Budget) -> Logits:
        started = time.perf_counter()
        logits = self._run(rows)
        budget.charge(len(rows), time.perf_counter() - started)
        return logits

    def _add_committed(self, rows: Rows, context: Context, end: int) -> None:
        start = context.table.num_draft_computed_tokens
        rows.add_sequence(context.table.pages, context.tokens[start:end], start)

    def _run(self, rows: Rows) -> Logits:
        """Runs in the target's vocabulary, which may be padded more or less than this model's."""
        vocabulary = self._decoder.config.vocab_size
        rows.tokens = [token if token < vocabulary else 0 for token in rows.tokens]
        return with_width(self._decoder.run(rows), self._target_vocabulary)


SmallModel, Reading = DraftModelRunner, DraftState  # Released names.
