"""FlexDraft (Zhang et al., arXiv 2605.20022): the target's last layers fill a block of masks.

The masks never see the newest token, so the pass that makes that token can carry them. If it did not, they get a pass
of their own here. Either way the calibration then brings the token in.
"""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from foredraft.drafters.base import Budget, Context
from foredraft.drafters.blocks import Block, BlockProposer, parts
from foredraft.drafters.dflash.drafter import DFlashDrafter
from foredraft.drafters.draft import Draft, Node
from foredraft.drafters.flexdraft.model import FlexModel
from foredraft.drafters.lookup import LookupDrafter
from foredraft.ops.logits import Logits
from foredraft.ops.protocol import Floats
from foredraft.ops.rows import Rows

_REMEMBERED_RUNNERS_UP = 3 * 32
_HOPED_CHANCE = 0.55  # of a guess that has not been made yet
_HEADS_SHARE = 0.2  # of a whole draft's time


class FlexProposer(BlockProposer[FlexModel]):
    def __init__(self, model: FlexModel, vocabulary: int, *, width: int, lookup: LookupDrafter | None) -> None:
        super().__init__(model, vocabulary, width=width, lookup=lookup)
        self.carried: WeakKeyDictionary[Context, tuple[int, Floats]] = WeakKeyDictionary()
        """A branch's states from the target's last pass, and the length of the text that they are for."""

    def has_branch(self, context: Context) -> bool:
        return context in self.carried and self.carried[context][0] == len(context.tokens)

    def fill(self, blocks: Sequence[Block], budget: Budget) -> Sequence[Logits]:
        with self._branches(blocks, budget) as states:
            bonuses = [block.context.tokens[-1] for block, own in zip(blocks, states, strict=True) for _ in own]
            logits = self._for_sampler(self.model.calibrate(np.concatenate(states), bonuses))
            return [logits[part] for part in parts(list(map(len, states)))]

    def draft(self, blocks: Sequence[Block], min_path_prob: float, budget: Budget) -> list[list[Node]]:
        """If each slot is calibrated by the token before it, the trees grow a level at a time, while that pays."""
        if not self.model.config.from_previous:
            return super().draft(blocks, min_path_prob, budget)
        chains: list[list[Node]] = [[] for _ in blocks]
        level = [(place, block.anchor) for place, block in enumerate(blocks)]
        with self._branches(blocks, budget) as states:
            while level:
                before = [node.path[-1] if node.path else blocks[place].context.tokens[-1] for place, node in level]
                stacked = np.stack([states[place][len(node.path)] for place, node in level])
                logits = self._for_sampler(self.model.calibrate(stacked, before))
                for (place, node), row in zip(level, logits, strict=True):
                    self._expect(blocks[place].context, row, len(node.path), None)
                for (place, node), row in zip(level, logits, strict=True):
                    self._branch_out(blocks[place], node, row, chains[place])
                level = self._next_level(blocks, 1 + len(level[0][1].path), budget)
        if lookup := self._lookup:
            for block in blocks:
                for leaf in [node for node in block.draft.best() if not node.children]:
                    lookup.extend(block.context, block.draft, leaf, min_path_prob)
        return chains

    def _branch_out(self, block: Block, node: Node, logits: Logits, chain: list[Node]) -> None:
        on_chain = node is (chain[-1] if chain else block.anchor)
        judge = self._after_other if not on_chain else self._after_favourite if chain else self._first
        if probs := self._probs(block.context, logits, node, None):
            top1, *_ = judge.add(block.context, block.draft, node, probs)
            chain += [top1] * on_chain

    def _next_level(self, blocks: Sequence[Block], depth: int, budget: Budget) -> list[tuple[int, Node]]:
        """The guesses at this depth whose children could earn a row, if together they pay for the head."""
        min_path_prob = budget.min_path_prob([block.draft for block in blocks])
        level = [
            (place, node)
            for place, block in enumerate(blocks)
            for node in (block.draft.best()[: block.draft.max_rows - 1] if depth < block.depth else ())
            if len(node.path) == depth and _HOPED_CHANCE * node.path_prob > min_path_prob
        ]
        promise = sum(_HOPED_CHANCE * node.path_prob - min_path_prob for _, node in level)
        return level if promise >= _HEADS_SHARE * budget.pass_price(max(1, len(level))) else []

    @contextmanager
    def _branches(self, blocks: Sequence[Block], budget: Budget) -> Iterator[list[Floats]]:
        """The states of each block's masks. If none was carried, the time until the end is charged as a pass."""
        started = time.perf_counter()
        states = {b.context: self.carried[b.context][1][: b.depth] for b in blocks if self.has_branch(b.context)}
        rows = Rows()
        if missing := [block for block in blocks if block.context not in states]:
            for block in missing:
                bonus = len(block.context.tokens) - 1
                rows.add_sequence(block.context.table.pages)
                rows.add_masks(1 + block.depth, bonus, bonus)
            fresh, places = self.model.run_masks(rows), parts([block.depth for block in missing])
            states |= {block.context: fresh[place] for block, place in zip(missing, places, strict=True)}
        yield [states[block.context] for block in blocks]
        if len(missing) == len(blocks):
            budget.charge(len(rows), time.perf_counter() - started)


class FlexDrafter(DFlashDrafter):
    """Verifies only the guesses whose chance of being kept is at least `threshold`."""

    def __init__(self, filler: FlexProposer, lookup: LookupDrafter | None, *, threshold: float) -> None:
        super().__init__(filler, lookup)
        self._flex = filler
        self._threshold = threshold
        self._runners_up: deque[float] = deque(maxlen=_REMEMBERED_RUNNERS_UP)
        self.scratch_slots = filler.model.config.block_size

    def propose(self, drafts: dict[Context, Draft], budget: Budget) -> None:
        super().propose(drafts, budget)
        for draft in drafts.values():
            if draft.root.children:
                scores = sorted((node.path_prob for node in draft.root.children.values()), reverse=True)
                self._runners_up += [*scores, 0.0, 0.0, 0.0][1:4]
            draft.max_rows = min(draft.max_rows, sum(node.path_prob >= self._threshold for node in draft.draft_nodes))

    def carry(self, context: Context, length: int, states: Floats) -> None:
        """Keep the states of the branch that fits the text, now that it has this length."""
        self._flex.carried[context] = length, states

    def _gains(self, sequences: int, min_path_prob: float) -> NDArray[np.float64]:
        """A draft is dear, and may pay only with its first slot's three runners-up. A batch has rows for one set."""
        spare = (
            3
            * sum(path_prob - min_path_prob for path_prob in self._runners_up if path_prob > min_path_prob)
            / max(1, len(self._runners_up))
        )
        return super()._gains(sequences, min_path_prob) + spare

    def _choose(self, drafts: dict[Context, Draft], min_path_prob: float, budget: Budget) -> list[Block]:
        """A branch that was carried is paid for already, so it is used even where a pass would not be made."""
        chosen = {block.context: block for block in super()._choose(drafts, min_path_prob, budget)}
        for context, draft in drafts.items():
            if self._flex.has_branch(context):
                depth = min(draft.max_depth, len(self._flex.carried[context][1]))
                chosen[context] = Block(context, draft, draft.root, depth)
        return list(chosen.values())
