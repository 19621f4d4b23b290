"""Runs EAGLE-3, or an MTP head, over draft trees as they grow. Its KV cache uses the target's page ids.

Slot t of that cache is made from the target's hidden states at t and from token t + 1. The last slot of a page
therefore depends on the first token of the next page, which is why the kind asks for `Needs.lookahead`.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, TypeVar
from weakref import WeakKeyDictionary

import numpy as np

from foredraft.drafters.base import Budget, Context, VerifiedTokens
from foredraft.drafters.draft import Draft, Node
from foredraft.drafters.lookup.drafter import LookupDrafter
from foredraft.drafters.small.drafter import TopTokensDrafter
from foredraft.drafters.small.runner import DraftState
from foredraft.ops.logits import Logits
from foredraft.ops.protocol import Floats
from foredraft.ops.rows import PAGE_SIZE, Rows


@dataclass(eq=False)
class EagleState(DraftState):
    """Which nodes of one draft the model has been run on in this step, and what it predicted at each."""

    states: dict[Node | None, Floats] = field(default_factory=dict)
    """For each such node, the state [hidden] that its children read. The root's own input is under None."""

    @property
    def lag(self) -> int:
        """Only the root is ever missing, since each pass of the target fills the drafter's cache."""
        return 1


class StateModel(Protocol):
    def run(self, rows: Rows, states: Floats) -> tuple[Logits, Floats]:
        """From each row's state [rows, hidden], return logits [rows, vocabulary] and the state of its children."""


class CachingStateModel(StateModel, Protocol):
    @property
    def window(self) -> int | None: ...

    def write_kv(self, rows: Rows, states: Floats) -> Floats:
        """Cache committed rows from the target's hidden states, and return the states of `rows.outputs`."""


Model = TypeVar("Model", bound=StateModel)


class StateRunner(ABC, Generic[Model]):
    """Runs a model whose row for a node reads the state that it predicted at the node's parent."""

    def __init__(self, model: Model) -> None:
        self._model = model
        # For each sequence, its length at the target's last pass, and the input of the root of its next draft.
        self._roots: WeakKeyDictionary[Context, tuple[int, Floats]] = WeakKeyDictionary()

    @abstractmethod
    def observe(self, verified: Sequence[VerifiedTokens]) -> None:
        """Note the input of each sequence's next root."""

    @abstractmethod
    def _add_rows(self, rows: Rows, state: EagleState, nodes: list[Node]) -> None:
        """Add a sequence with a row for each node, and enter the nodes in `state.slots`."""

    def start(self, context: Context, draft: Draft) -> EagleState | None:
        """None if the target's last hidden state is missing, as when a preempted sequence finds its pages cached."""
        if (root := self._roots.get(context)) and root[0] == len(context.tokens):
            return EagleState(context, draft, states={None: root[1]})
        return None

    def read(self, nodes: dict[EagleState, list[Node]], budget: Budget) -> Logits:
        """Run the nodes in one pass, and return logits [nodes, vocabulary]. A parent must be in an earlier pass."""
        rows = Rows()
        for state, pending in nodes.items():
            self._add_rows(rows, state, pending)
        ran = [(state, node) for state, pending in nodes.items() for node in pending]
        started = time.perf_counter()
        logits, outputs = self._model.run(rows, np.stack([state.states[node.parent] for state, node in ran]))
        budget.charge(len(rows), time.perf_counter() - started)
        for (state, node), output in zip(ran, outputs, strict=True):
            state.states[node] = output
        return logits


class EagleRunner(StateRunner[CachingStateModel]):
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
            self._roots[each.context] = each.start + len(each.next_tokens) + 1, root

    def _add_rows(self, rows: Rows, state: EagleState, nodes: list[Node]) -> None:
        """The root's own slot may lie in a shared page. So it is run in the next slot, where its descendants see it."""
        position, window = len(state.context.tokens) - 2, self._model.window
        # A sliding window moves a page at a time: the rows are given only the pages that reach into it.
        first_page = max(0, position + 1 - window) // PAGE_SIZE if window else 0
        prefix = position - first_page * PAGE_SIZE
        rows.add_sequence(state.context.table.pages[first_page:])
        for node in nodes:
            state.slots[node] = (*(state.slots[node.parent] if node.parent else ()), prefix + 1 + len(state.slots))
            rows.add_node(node.path[-1] if node.parent else state.context.tokens[-1], prefix, state.slots[node])
            rows.positions[-1] = position + len(node.path)


class EagleDrafter(TopTokensDrafter[EagleState]):
    """Grows trees best first, as EAGLE-2 does (arXiv 2406.16858), for as long as another pass is worth its time."""

    draft_kind = "eagle3"

    def __init__(self, runner: StateRunner[Any], *, width: int, lookup: LookupDrafter | None) -> None:
        super().__init__(width=width, lookup=lookup)
        self._runner = runner

    def observe(self, verified: Sequence[VerifiedTokens]) -> None:
        self._runner.observe(verified)

    def _prefill(self, context: Context) -> None:
        """A prompt reaches the drafter's cache through `observe`."""

    def _start(self, context: Context, draft: Draft) -> EagleState | None:
        return self._runner.start(context, draft)

    def _read(self, nodes: dict[EagleState, list[Node]], budget: Budget) -> Logits:
        return self._runner.read(nodes, budget)

    def _expandable(self, state: EagleState) -> list[Node]:
        """A node needs its parent's output, so the tokens of lookup or of a grammar are run one pass after another."""
        return [node for node in super()._expandable(state) if node.parent in state.states]
