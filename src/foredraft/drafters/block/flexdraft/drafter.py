"""FlexDraft (Zhang et al., arXiv 2605.20022): the target's last layers predict a block of tokens from mask tokens.

The masks never attend to the last committed token, so they can run in the pass that generates it (see `parallel`).
Otherwise they get a pass of their own here. In both cases a small calibration network then conditions on that token.
"""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from foredraft.drafters.base import Budget, Context
from foredraft.drafters.block.dflash.drafter import DFlashDrafter
from foredraft.drafters.block.flexdraft.model import FlexModel
from foredraft.drafters.block.proposer import Block, BlockProposer, Level, LevelCosts, parts
from foredraft.drafters.draft import Draft, Node
from foredraft.drafters.loading.timing import TimedPass
from foredraft.drafters.lookup.drafter import LookupDrafter
from foredraft.ops.logits import Logits
from foredraft.ops.protocol import Floats
from foredraft.ops.rows import Rows

_SIBLINGS = 3  # How many alternatives to the first top-1 token count towards a draft's expected gain.
_REMEMBERED_DRAFTS = 32
_ASSUMED_ACCEPT_PROB = 0.55  # This stands in for the probability of a token that has not been drafted yet.
_HEAD_SHARE = 0.2  # The fraction of a drafting pass's time that the calibration and the output head take.


class FlexProposer(BlockProposer[FlexModel]):
    """Runs FlexDraft's masks and calibration, and grows a tree from their logits."""

    def __init__(self, model: FlexModel, vocabulary: int, *, width: int, lookup: LookupDrafter | None) -> None:
        super().__init__(model, vocabulary, width=width, lookup=lookup)
        self._cached: WeakKeyDictionary[Context, tuple[int, Floats]] = WeakKeyDictionary()

    def cache_mask_states(self, context: Context, length: int, states: Floats) -> None:
        """Keep hidden states [masks, hidden] from the target's pass. They hold while the text has `length` tokens."""
        self._cached[context] = length, states

    def cached_mask_states(self, context: Context) -> Floats | None:
        length, states = self._cached.get(context, (0, None))
        return states if length == len(context.tokens) else None

    def timed_pass(self, *, masks_only: bool) -> TimedPass:
        """A whole drafting pass, or only its part in the tuned layers."""
        model = self.model

        def prepare(pages: int) -> Callable[[Rows], object]:
            scratch = model.with_cache(pages)
            return scratch.run_masks if masks_only else scratch.run

        return TimedPass(
            name="flexdraft-masks" if masks_only else "flexdraft",
            shape=(model.config.hidden_size, len(model.weights.layers), model.nbytes),
            weight_bytes=sum(layer.nbytes for layer in model.weights.layers),
            backend=model.backend,
            prepare=prepare,
        )

    def fill(self, blocks: Sequence[Block], budget: Budget) -> Sequence[Logits]:
        with self._mask_states(blocks, budget) as states:
            bonuses = [block.context.tokens[-1] for block, own in zip(blocks, states, strict=True) for _ in own]
            logits = self._for_sampler(self.model.calibrate(np.concatenate(states), bonuses))
            return [logits[part] for part in parts(list(map(len, states)))]

    def draft(self, blocks: Sequence[Block], min_path_prob: float, budget: Budget) -> list[list[Node]]:
        """If the calibration conditions each position on the token before it, the trees grow a level at a time."""
        if not self.model.config.from_previous:
            return super().draft(blocks, min_path_prob, budget)
        with self._mask_states(blocks, budget) as states:

            def predict(level: Level, previous: list[int]) -> list[dict[int, float]]:
                stacked = np.stack([states[index][len(node.path)] for index, node in level])
                return self._level_probs(blocks, level, self._for_sampler(self.model.calibrate(stacked, previous)))

            costs = LevelCosts(pass_share=_HEAD_SHARE, accept_prob=_ASSUMED_ACCEPT_PROB)
            return self.grow_by_level(blocks, predict, costs, min_path_prob, budget)

    @contextmanager
    def _mask_states(self, blocks: Sequence[Block], budget: Budget) -> Iterator[list[Floats]]:
        """Yield hidden states [depth, hidden] for each block. If none was cached, the whole time is charged."""
        started = time.perf_counter()
        cached = ((block, self.cached_mask_states(block.context)) for block in blocks)
        states = {block.context: own[: block.depth] for block, own in cached if own is not None}
        rows = Rows()
        if missing := [block for block in blocks if block.context not in states]:
            for block in missing:
                bonus = len(block.context.tokens) - 1
                rows.add_sequence(block.context.table.pages)
                rows.add_masks(1 + block.depth, bonus, bonus)
            fresh, spans = self.model.run_masks(rows), parts([block.depth for block in missing])
            states |= {block.context: fresh[span] for block, span in zip(missing, spans, strict=True)}
        yield [states[block.context] for block in blocks]
        if len(missing) == len(blocks):
            budget.charge(len(rows), time.perf_counter() - started)


class FlexDrafter(DFlashDrafter):
    """FlexDraft in sequential mode. Only draft tokens whose `path_prob` is at least `threshold` are verified."""

    def __init__(self, proposer: FlexProposer, lookup: LookupDrafter | None, *, threshold: float) -> None:
        super().__init__(proposer, lookup)
        self._flex = proposer
        self._threshold = threshold
        self._sibling_probs: deque[float] = deque(maxlen=_SIBLINGS * _REMEMBERED_DRAFTS)
        self.scratch_slots = proposer.model.config.block_size

    def propose(self, drafts: dict[Context, Draft], budget: Budget) -> None:
        super().propose(drafts, budget)
        for draft in drafts.values():
            if draft.root.children:
                probs = sorted((node.path_prob for node in draft.root.children.values()), reverse=True)
                self._sibling_probs += (probs[1:] + [0.0] * _SIBLINGS)[:_SIBLINGS]
            draft.max_rows = min(draft.max_rows, sum(node.path_prob >= self._threshold for node in draft.draft_nodes))

    def _gains(self, sequences: int, min_path_prob: float) -> NDArray[np.float64]:
        """Adds the gain of the first position's siblings, without which so costly a draft might never seem to pay.

        They are counted for one sequence only, since a batch has spare rows for no more.
        """
        surplus = sum(prob - min_path_prob for prob in self._sibling_probs if prob > min_path_prob)
        return super()._gains(sequences, min_path_prob) + _SIBLINGS * surplus / max(1, len(self._sibling_probs))

    def _choose(self, drafts: dict[Context, Draft], min_path_prob: float, budget: Budget) -> list[Block]:
        """Cached mask states are already paid for, so they are used even when a pass would not be worth running."""
        chosen = {block.context: block for block in super()._choose(drafts, min_path_prob, budget)}
        for context, draft in drafts.items():
            if (states := self._flex.cached_mask_states(context)) is not None:
                chosen[context] = Block(context, draft, draft.root, min(draft.max_depth, len(states)))
        return list(chosen.values())
