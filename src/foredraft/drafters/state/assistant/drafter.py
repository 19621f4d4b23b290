"""Runs an assistant over draft trees as they grow. Its nodes never see one another."""

from collections.abc import Sequence

from foredraft.drafters.base import VerifiedTokens
from foredraft.drafters.draft import Node
from foredraft.drafters.state.assistant.model import AssistantModel
from foredraft.drafters.state.eagle.drafter import EagleDrafter, EagleState, StateRunner
from foredraft.ops.rows import Rows


class AssistantRunner(StateRunner[AssistantModel]):
    def observe(self, verified: Sequence[VerifiedTokens]) -> None:
        for each in verified:
            self._roots[each.context] = each.start + len(each.states) + 1, each.states[-1]

    def _add_rows(self, rows: Rows, state: EagleState, nodes: list[Node]) -> None:
        """Each is like the row of the last token that the target has computed, with another token and position."""
        tokens = state.context.tokens
        rows.add_sequence(state.context.table.pages)
        for node in nodes:
            state.slots[node] = ()
            rows.add_node(node.path[-1] if node.parent else tokens[-1], len(tokens) - 1, ())
            rows.positions[-1] += 1


class AssistantDrafter(EagleDrafter):
    draft_kind = "assistant"
