"""Runs a small model over drafts as they grow. Its KV cache uses the same page ids and slots as the target's."""

import time
from collections.abc import Collection
from dataclasses import dataclass, field

from foredraft.drafters.base import Budget, Context
from foredraft.drafters.draft import Draft, Node
from foredraft.models.decoder import Decoder
from foredraft.ops.logits import Logits, with_width
from foredraft.ops.rows import Rows


@dataclass(eq=False)
class DraftState:
    """Which nodes of one draft the small model has been run on in this step."""

    context: Context
    draft: Draft
    slots: dict[Node, tuple[int, ...]] = field(default_factory=dict)
    """For each node that has been run, the cache slots of the draft tokens down to it."""

    @property
    def expanded(self) -> Collection[Node]:
        return self.slots

    @property
    def lag(self) -> int:
        """How many committed tokens are not yet in the small model's KV cache."""
        return len(self.context.tokens) - self.context.table.num_draft_computed_tokens

    @property
    def free_slots(self) -> int:
        """How many more nodes the cache has room for. The root counts as one, and uses the last token's slot."""
        return self.context.free_slots - len(self.slots)


class DraftModelRunner:
    """A small model whose logits are as wide as the target's, however each model pads its vocabulary."""

    def __init__(self, decoder: Decoder, target_vocabulary: int) -> None:
        self.decoder = decoder
        self.context_limit = decoder.config.max_positions
        self._target_vocabulary = target_vocabulary

    def catch_up(self, context: Context, length: int) -> None:
        """Prefill committed tokens until the first `length` of them are in the small model's KV cache."""
        while context.table.num_draft_computed_tokens < length:
            end = min(length, context.table.num_draft_computed_tokens + self.decoder.cache.prefill_rows)
            rows = Rows()
            self._add_committed(rows, context, end)
            self._run(rows)
            context.table.num_draft_computed_tokens = end

    def read(self, nodes: dict[DraftState, list[Node]], budget: Budget) -> Logits:
        """Run the nodes in one pass, and return logits [nodes, vocabulary]. A parent must come before its children.

        Accepted draft tokens are computed again with the next root. Those few rows cost less than moving their keys
        and values would.
        """
        rows = Rows()
        for state, pending in nodes.items():
            length = len(state.context.tokens)
            self.begin(rows, state.context, length, len(nodes))
            for node in pending:
                if node.parent is None:
                    state.slots[node] = ()
                else:
                    state.slots[node] = (*state.slots[node.parent], length + len(state.slots) - 1)
                    rows.add_node(node.path[-1], length, state.slots[node])
                rows.want_logits()
        logits = self.run(rows, budget)
        for state in nodes:
            state.context.table.num_draft_computed_tokens = len(state.context.tokens)
        return logits

    def begin(self, rows: Rows, context: Context, end: int, sequences: int) -> None:
        """Start one of a pass's `sequences` sequences, with rows for its uncached committed tokens up to `end`.

        If there are too many for its share of the pass, the earlier ones are prefilled first.
        """
        self.catch_up(context, end - self.decoder.cache.prefill_rows // sequences - 1)
        self._add_committed(rows, context, end)

    def run(self, rows: Rows, budget: Budget) -> Logits:
        """Run a pass, charge its time to the budget, and return logits [outputs, vocabulary]."""
        started = time.perf_counter()
        logits = self._run(rows)
        budget.charge(len(rows), time.perf_counter() - started)
        return logits

    def _add_committed(self, rows: Rows, context: Context, end: int) -> None:
        start = context.table.num_draft_computed_tokens
        rows.add_sequence(context.table.pages, context.tokens[start:end], start)

    def _run(self, rows: Rows) -> Logits:
        vocabulary = self.decoder.config.vocab_size
        rows.tokens = [token if token < vocabulary else 0 for token in rows.tokens]  # The target may pad further.
        return with_width(self.decoder.run(rows), self._target_vocabulary)
