"""DFlash (Chen, Liang and Liu, arXiv 2602.06036): one pass of a small model guesses a whole block."""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from foredraft.drafters.base import Budget, Context, Drafter, VerifiedTokens
from foredraft.drafters.blocks import Block, BlockProposer, parts
from foredraft.drafters.dflash.model import BlockModel
from foredraft.drafters.draft import Draft, Node
from foredraft.drafters.lookup import LookupDrafter
from foredraft.ops.logits import Logits
from foredraft.ops.rows import Rows

_REMEMBERED_BLOCKS = 64


class DFlashProposer(BlockProposer[BlockModel]):
    def observe(self, all_verified: Sequence[VerifiedTokens]) -> None:
        rows = Rows(input_embeds=np.concatenate([verified.states for verified in all_verified]))
        for verified in all_verified:
            rows.add_sequence(verified.pages, [0] * len(verified.states), verified.start)
        self.model.write_kv(rows)

    def fill(self, blocks: Sequence[Block], budget: Budget) -> Sequence[Logits]:
        """Adjacent blocks of a sequence share one reading of its cache."""
        rows, counts = Rows(), []
        context, slot = None, 0
        for block in blocks:
            if block.context is not context:
                context, slot = block.context, len(block.context.tokens) - 1
                rows.add_sequence(context.table.pages)
            masks = block.depth - len(block.anchor.path)
            tokens = [context.tokens[-1], *block.anchor.path, *[self.model.config.mask_token] * masks]
            rows.add_block(tokens, len(context.tokens) - 1, slot)
            rows.outputs += range(len(rows) - masks, len(rows))
            slot += len(tokens)
            counts.append(masks)
        started = time.perf_counter()
        logits = self._for_sampler(self.model.run(rows))
        budget.charge(len(rows), time.perf_counter() - started)
        return [logits[part] for part in parts(counts)]


class DFlashDrafter(Drafter):
    def __init__(self, filler: BlockProposer[Any], lookup: LookupDrafter | None = None) -> None:
        self._filler = filler
        self._lookup = lookup
        # What the favourite at each depth scored in recent blocks. They begin as a spread from poor to sure.
        depths = np.arange(1, filler.model.config.block_size)
        self._scores = np.resize(np.linspace(0.2, 0.95, 8), _REMEMBERED_BLOCKS)[:, None] ** depths
        self._blocks = 0
        self.best_depth, self.pays = len(depths), True
        """What the last step's prices said: how deep a block should be, and whether it was worth its pass."""

    @property
    def accuracy(self) -> float:
        return float(self._scores[:, 0].mean())

    def observe(self, all_verified: Sequence[VerifiedTokens]) -> None:
        self._filler.observe(all_verified)

    def propose(self, drafts: dict[Context, Draft], budget: Budget) -> None:
        self._draft(drafts, budget)

    def _draft(self, drafts: dict[Context, Draft], budget: Budget) -> list[tuple[Block, list[Node]]]:
        """Returns each block that was filled, with its chain of favourites."""
        if self._lookup:
            self._lookup.propose(drafts, budget)
        min_path_prob = budget.min_path_prob(list(drafts.values()))
        if not (blocks := self._choose(drafts, min_path_prob, budget)):
            return []
        chains = list(zip(blocks, self._filler.draft(blocks, min_path_prob, budget), strict=True))
        for block, chain in chains:
            scores = self._scores[self._blocks % _REMEMBERED_BLOCKS]
            scores[: block.depth] = 0
            scores[: len(chain)] = [node.path_prob for node in chain]
            self._blocks += 1
        return chains

    def _gains(self, sequences: int, min_path_prob: float) -> NDArray[np.float64]:
        """The tokens that blocks of each depth should bring, beyond what their rows otherwise would."""
        return np.asarray(sequences * np.maximum(self._scores - min_path_prob, 0).mean(0).cumsum())

    def _choose(self, drafts: dict[Context, Draft], min_path_prob: float, budget: Budget) -> list[Block]:
        """Blocks of the size that should leave the most tokens after paying for the pass, or none."""
        gains = self._gains(len(drafts), min_path_prob)
        profits = [gain - budget.pass_price(len(drafts) * rows) for rows, gain in enumerate(gains.tolist(), 2)]
        profit, depth = max((profit, depth) for depth, profit in enumerate(profits, 1))
        self.best_depth, self.pays, deepest = depth, profit >= 0, len(profits)
        worth_a_look = 1 - min_path_prob > budget.pass_price(2)  # a sure drafter would pay at this load
        if (profit < 0 or depth < deepest) and worth_a_look and budget.may_probe(1 + deepest):
            drafts, depth = drafts if profit >= 0 else dict([next(iter(drafts.items()))]), deepest
        elif profit < 0:
            return []
        return [Block(context, draft, draft.root, min(depth, draft.max_depth)) for context, draft in drafts.items()]
