"""DFlash (Chen, Liang and Liu, arXiv 2602.06036): one pass of a small model drafts a whole block of tokens."""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from foredraft.drafters.base import Budget, Context, VerifiedTokens
from foredraft.drafters.block.dflash.heads import Parents
from foredraft.drafters.block.dflash.model import BlockModel
from foredraft.drafters.block.proposer import Block, BlockProposer, Level, LevelCosts, parts
from foredraft.drafters.draft import Draft, Node
from foredraft.drafters.lookup.drafter import DrafterWithLookup, LookupDrafter
from foredraft.ops.logits import Floats, Logits
from foredraft.ops.rows import Rows

_REMEMBERED_BLOCKS = 64
_ASSUMED_ACCEPT_PROB = 0.85  # A drafter with a previous-token head is about this good on easy text.


class DFlashProposer(BlockProposer[BlockModel]):
    """Runs DFlash's model, whose KV cache is computed from the target's hidden states."""

    @property
    def has_cheap_masks(self) -> bool:
        """With calibration, it is the levels of the tree that apply the LM head, and not the masks."""
        return bool(self.model.config.calibration_size)

    def observe(self, verified: Sequence[VerifiedTokens]) -> None:
        rows = Rows(input_embeds=np.concatenate([each.states for each in verified]))
        for each in verified:
            rows.add_sequence(each.pages, [0] * len(each.states), each.start)
        self.model.write_kv(rows)

    def fill(self, blocks: Sequence[Block], budget: Budget) -> Sequence[Logits]:
        rows, spans = self._rows(blocks)
        started = time.perf_counter()
        logits = self._for_sampler(self.model.run(rows))
        budget.charge(len(rows), time.perf_counter() - started)
        return [logits[span] for span in spans]

    def draft(self, blocks: Sequence[Block], min_path_prob: float, budget: Budget) -> list[list[Node]]:
        """With a head that sees the previous token, the trees grow a level at a time after the model's one pass."""
        if (head := self.model.previous_token_head) is None:
            return super().draft(blocks, min_path_prob, budget)
        rows, spans = self._rows(blocks)
        started = time.perf_counter()
        inputs = list(map(np.asarray, self.model.forward(rows)))
        blank = np.zeros(head.memory_size, np.float32)
        memories: dict[tuple[int, Node | None], Floats] = {}  # Two blocks can hold the same node.

        def predict(level: Level, previous: list[int]) -> list[dict[int, float]]:
            positions = [spans[index].start + blocks[index].offset(node) for index, node in level]
            inherited = np.stack([memories.get((index, node.parent), blank) for index, node in level])
            scores, confidences, handed_on = head.condition(inputs, Parents(positions, previous, inherited))
            if handed_on is not None:
                memories.update(zip(level, handed_on, strict=True))
            probs = self._level_probs(blocks, level, scores)
            if confidences is None:
                return probs
            return [  # A confidence is about the top-1 token, which a branch leaves out at its anchor.
                own if blocks[index].excluded_after(node) else with_confidence(own, confidence)
                for (index, node), own, confidence in zip(level, probs, confidences.tolist(), strict=True)
            ]

        share = head.level_bytes / (self.model.nbytes + head.level_bytes)  # A pass is charged with its levels.
        costs = LevelCosts(pass_share=share, accept_prob=_ASSUMED_ACCEPT_PROB)
        chains = self.grow_by_level(blocks, predict, costs, min_path_prob, budget)
        budget.charge(len(rows), time.perf_counter() - started)
        return chains

    def _rows(self, blocks: Sequence[Block]) -> tuple[Rows, list[slice]]:
        """The rows of the blocks, and each block's share of the outputs, which has one for each drafted position.

        Adjacent blocks of one sequence are one sequence of the pass, so attention reads its KV cache once.
        """
        rows, counts, config = Rows(), [], self.model.config
        context, slot = None, 0
        for block in blocks:
            if block.context is not context:
                context, slot = block.context, len(block.context.tokens) - 1
                rows.add_sequence(context.table.pages)
            drafted = block.depth - len(block.anchor.path)
            masks = drafted - config.shifted  # With shifted slots, the last known token's row predicts the first.
            tokens = [context.tokens[-1], *block.anchor.path, *[config.mask_token] * masks]
            rows.add_block(tokens, len(context.tokens) - 1, slot)
            rows.outputs += range(len(rows) - drafted, len(rows))
            slot += len(tokens)
            counts.append(drafted)
        return rows, parts(counts)


def with_confidence(probs: dict[int, float], confidence: float) -> dict[int, float]:
    """Move the top-1 token's probability halfway to the confidence head's, and keep its siblings within the rest."""
    if not probs:
        return probs
    (top1, prob), *siblings = probs.items()
    blended = (prob + confidence) / 2
    scale = (1 - blended) / (1 - prob) if blended > prob else 1
    return {top1: blended, **{token: scale * own for token, own in siblings}}


class DFlashDrafter(DrafterWithLookup):
    """Chooses a block depth from the step's prices, and drafts one block for each sequence."""

    draft_kind = "dflash"

    def __init__(self, proposer: BlockProposer[Any], lookup: LookupDrafter | None = None) -> None:
        self.proposers = [proposer]
        self._proposer = proposer
        self._lookup = lookup
        # [blocks, depth]: the path_prob of the top-1 chain in recent blocks. The priors range from poor to sure.
        depths = np.arange(1, proposer.model.config.block_size)
        self._path_probs = np.resize(np.linspace(0.2, 0.95, 8), _REMEMBERED_BLOCKS)[:, None] ** depths
        self._blocks = 0
        self._shallowest = len(depths) if proposer.has_cheap_masks else 1
        self.best_depth, self.pays = len(depths), True
        """The most profitable block depth at the last step's prices, and whether such a block was worth its pass."""

    @property
    def accuracy(self) -> float:
        return float(self._path_probs[:, 0].mean())

    def observe(self, verified: Sequence[VerifiedTokens]) -> None:
        self._proposer.observe(verified)

    def propose(self, drafts: dict[Context, Draft], budget: Budget) -> None:
        self._draft(drafts, budget)

    def _draft(self, drafts: dict[Context, Draft], budget: Budget) -> list[tuple[Block, list[Node]]]:
        """Draft the blocks that pay, and return each with its chain of top-1 tokens."""
        if self._lookup:
            self._lookup.propose(drafts, budget)
        min_path_prob = budget.min_path_prob(list(drafts.values()))
        if not (blocks := self._choose(drafts, min_path_prob, budget)):
            return []
        chains = list(zip(blocks, self._proposer.draft(blocks, min_path_prob, budget), strict=True))
        for block, chain in chains:
            path_probs = self._path_probs[self._blocks % _REMEMBERED_BLOCKS]
            path_probs[: block.depth] = 0
            path_probs[: len(chain)] = [node.path_prob for node in chain]
            self._blocks += 1
        return chains

    def _gains(self, sequences: int, min_path_prob: float) -> NDArray[np.float64]:
        """[depth]: the accepted tokens to expect from blocks of each depth, less the price of verifying them."""
        return np.asarray(sequences * np.maximum(self._path_probs - min_path_prob, 0).mean(0).cumsum())

    def _choose(self, drafts: dict[Context, Draft], min_path_prob: float, budget: Budget) -> list[Block]:
        """Blocks of the depth that gains most after paying for the drafter's pass, or none if no depth pays."""
        gains = self._gains(len(drafts), min_path_prob)
        profits = [gain - budget.pass_price(len(drafts) * rows) for rows, gain in enumerate(gains.tolist(), 2)]
        profit, depth = max((profit, depth) for depth, profit in enumerate(profits, 1) if depth >= self._shallowest)
        self.best_depth, self.pays, deepest = depth, profit >= 0, len(profits)
        could_pay = 1 - min_path_prob > budget.pass_price(2)  # A perfect drafter would pay at this load.
        if (profit < 0 or depth < deepest) and could_pay and budget.may_probe(1 + deepest):
            drafts, depth = drafts if profit >= 0 else dict([next(iter(drafts.items()))]), deepest
        elif profit < 0:
            return []
        return [Block(context, draft, draft.root, min(depth, draft.max_depth)) for context, draft in drafts.items()]
