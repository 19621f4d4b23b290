"""Runs EAGLE-3 over draft trees as they grow. Its KV cache uses the same page ids as the target's.

Slot t of that cache is made from the target's hidden states at t and from token t + 1. The last slot of a page
therefore depends on the first token of the next page, which is why the kind asks for `Needs.lookahead`.
"""

import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import numpy as np

from foredraft.drafters.base import Budget, Context, VerifiedTokens
from foredraft.drafters.draft import Draft, Node
from foredraft.drafters.eagle.model import EagleModel
from foredraft.drafters.lookup import LookupDrafter
from foredraft.drafters.small_model.runner import DraftState
from foredraft.drafters.tree import TreeDrafter
from foredraft.ops.logits import Logits
from foredraft.ops.protocol import Floats
from foredraft.ops.rows import PAGE_SIZE, Rows


@dataclass
class _States:
    """The inputs of the rows of one sequence's next draft, each [hidden]."""

    length: int
    """The number of committed tokens that the draft must follow."""
    root: Floats
    after: dict[Node, Floats] = field(default_factory=dict)
    """For each node that has been run, the input of its children."""


class EagleRunner:
    context_limit = sys.maxsize
    """Checkpoints give the length that they were trained on, and still draft beyond it."""

    def __init__(self, model: EagleModel) -> None:
        self._model = model
        self._states: WeakKeyDictionary[Context, _States] = WeakKeyDictionary()

    def observe(self, verified: Sequence[VerifiedTokens]) -> None:
        """Write the cache from the target's hidden states, which replace those that the drafter had predicted."""
        if not (verified := [each for each in verified if each.next_tokens]):
            return
        rows = Rows()
        for each in verified:
            rows.add_sequence(each.pages, each.next_tokens, each.start)
            rows.want_logits()
        states = np.concatenate([each.states[: len(each.next_tokens)] for each in verified])
        for each, root in zip(verified, self._model.write_kv(rows, states), strict=True):
            self._states[each.context] = _States(each.start + len(each.next_tokens) + 1, root)

    def catch_up(self, context: Context, length: int) -> None:
        """`observe` has already cached every token that the target has."""
        context.table.num_draft_computed_tokens = length

    def is_ready(self, context: Context) -> bool:
        """False if the target's last hidden state is missing, as when a preempted sequence finds its pages cached."""
        return context in self._states and self._states[context].length == len(context.tokens)

    def read(self, nodes: dict[DraftState, list[Node]], budget: Budget) -> Logits:
        """Run the nodes in one pass, and return logits [nodes, vocabulary]. A parent must be in an earlier pass.

        The root's own slot may lie in a shared page. So it is run in the next slot, and its descendants see it there.
        """
        rows, inputs, window = Rows(), [], self._model.config.decoder.sliding_window
        for state, pending in nodes.items():
            own, position = self._states[state.context], len(state.context.tokens) - 2
            # A sliding window moves a page at a time: the rows are given only the pages that reach into it.
            first_page = max(0, position + 1 - window) // PAGE_SIZE if window else 0
            prefix = position - first_page * PAGE_SIZE
            rows.add_sequence(state.context.table.pages[first_page:])
            for node in pending:
                state.slots[node] = (*(state.slots[node.parent] if node.parent else ()), prefix + 1 + len(state.slots))
                rows.add_node(node.path[-1] if node.parent else state.context.tokens[-1], prefix, state.slots[node])
                rows.positions[-1] = position + len(node.path)
                inputs.append(own.after[node.parent] if node.parent else own.root)
        started = time.perf_counter()
        logits, outputs = self._model.run(rows, np.stack(inputs))
        budget.charge(len(rows), time.perf_counter() - started)
        ran = ((state.context, node) for state, pending in nodes.items() for node in pending)
        for (context, node), output in zip(ran, outputs, strict=True):
            self._states[context].after[node] = output
        return logits


class EagleDrafter(TreeDrafter):
    """Grows trees as a small model's drafter does. It never lags, since each pass of the target fills its cache."""

    draft_kind = "eagle3"

    def __init__(self, model: EagleRunner, *, width: int, lookup: LookupDrafter | None) -> None:
        super().__init__(model, width=width, lookup=lookup)  # type: ignore[arg-type]
        self._runner = model

    def observe(self, verified: Sequence[VerifiedTokens]) -> None:
        self._runner.observe(verified)

    def propose(self, drafts: dict[Context, Draft], budget: Budget) -> None:
        for context in drafts:
            self._runner.catch_up(context, len(context.tokens) - 1)
        if ready := {context: draft for context, draft in drafts.items() if self._runner.is_ready(context)}:
            super().propose(ready, budget)

    def _expandable(self, state: DraftState) -> list[Node]:
        """A node needs its parent's output, so the tokens of lookup or of a grammar are run one pass after another."""
        return [node for node in super()._expandable(state) if not node.parent or node.parent in state.slots]
