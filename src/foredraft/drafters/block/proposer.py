"""Shared by drafters that predict a block of positions in one pass: grows a draft tree from each block's logits."""

import heapq
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, count
from typing import Generic, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from foredraft.drafters.acceptance import RateCorrection
from foredraft.drafters.base import Budget, Context, VerifiedTokens
from foredraft.drafters.draft import Draft, Node
from foredraft.drafters.lookup.drafter import LookupDrafter
from foredraft.drafters.small.translating.estimator import AcceptanceEstimator
from foredraft.ops.logits import Logits, OnDevice


@dataclass(frozen=True)
class Block:
    """One input of the model: the last committed token, the draft tokens down to `anchor`, and masks up to `depth`."""

    context: Context
    draft: Draft
    anchor: Node
    depth: int
    excluded: Node | None = None
    """A child of `anchor` that is not drafted again, because this block matters only if that child is rejected."""

    def offset(self, node: Node) -> int:
        """How many levels below the anchor a node is. Its children come from that row of the block's logits."""
        return len(node.path) - len(self.anchor.path)

    def excluded_after(self, node: Node) -> Node | None:
        return self.excluded if node is self.anchor else None

    def covers(self, node: Node) -> bool:
        """Whether the block drafts this node's children: it is below the anchor, and not on the excluded path."""
        depth, excluded = len(self.anchor.path), self.excluded
        is_below = node.path[:depth] == self.anchor.path and len(node.path) < self.depth
        return is_below and not (excluded and node.path[: depth + 1] == excluded.path)


Level = list[tuple[int, Node]]
"""Nodes that are all equally far below their blocks' anchors, each with the index of its block."""


@dataclass(frozen=True, kw_only=True)
class LevelCosts:
    """What decides whether trees that grow a level at a time get another level."""

    pass_share: float
    """The time to predict a level, as a fraction of a pass of the drafter."""
    accept_prob: float
    """This stands in for the acceptance probability of a token that has not been drafted yet."""


def parts(counts: Sequence[int]) -> list[slice]:
    """The slices that cut a concatenation back into runs of these lengths."""
    return [slice(end - rows, end) for rows, end in zip(counts, accumulate(counts), strict=True)]


class _BlockModel(Protocol):
    draft_vocab: NDArray[np.int64] | None
    """The token id of each logit, or None if the model's head covers the whole vocabulary."""


_Model = TypeVar("_Model", bound=_BlockModel)


class BlockProposer(ABC, Generic[_Model]):
    """Runs a block model and grows the trees. Each position offers its `width` best tokens."""

    def __init__(self, model: _Model, vocabulary: int, *, width: int, lookup: LookupDrafter | None) -> None:
        self.model: _Model = model
        self._vocabulary = vocabulary
        self._width = width
        self._lookup = lookup
        # A position is predicted without seeing the draft tokens before it. Its tokens are accepted more often than
        # the model expects after a chain of top-1 tokens, and less often after a sibling, so each case has its rates.
        correction = RateCorrection()
        estimators = (AcceptanceEstimator(lookup, correction) for _ in range(3))
        self._first, self._after_top1, self._after_sibling = estimators

    @property
    def has_cheap_masks(self) -> bool:
        """Whether a mask costs so little that a block is always filled, and only the tree's depth is chosen."""
        return False

    def observe(self, verified: Sequence[VerifiedTokens]) -> None:
        """Receive the target's hidden states, as `Drafter.observe` does."""

    @abstractmethod
    def fill(self, blocks: Sequence[Block], budget: Budget) -> Sequence[Logits]:
        """Run the model once, and return logits [masks, draft vocabulary] for each block."""

    def draft(self, blocks: Sequence[Block], min_path_prob: float, budget: Budget) -> list[list[Node]]:
        """Run the model and grow each block's tree. Returns each block's chain of top-1 tokens."""
        filled = list(zip(blocks, self.fill(blocks, budget), strict=True))
        for block, logits in filled:
            for offset, row in enumerate(logits if isinstance(logits, OnDevice) else ()):
                self._expect(block.context, row, len(block.anchor.path) + offset, None if offset else block.excluded)
        return [self.grow(block, logits, min_path_prob) for block, logits in filled]

    def grow(self, block: Block, logits: Logits, min_path_prob: float) -> list[Node]:
        """Add a block's tokens after its anchor, and return the chain of each position's top-1 token.

        The siblings of those tokens are expanded best first, as in DDTree (arXiv 2604.12989).
        """
        context, draft, excluded = block.context, block.draft, block.excluded
        positions: list[dict[int, float]] = []
        chain: list[Node] = []
        siblings: list[Node] = []
        for row in logits:
            parent = chain[-1] if chain else block.anchor
            if not (probs := self._probs(context, row, parent, None if chain else excluded)):
                break
            top1, *rest = (self._after_top1 if chain else self._first).add(context, draft, parent, probs)
            positions.append(probs)
            chain.append(top1)
            siblings += [node for node in rest if node is not excluded]

        order, end = count(), len(block.anchor.path) + len(positions)
        heap = [
            (-node.path_prob, next(order), node) for node in (*siblings, *chain[-1:]) if node.path_prob > min_path_prob
        ]
        heapq.heapify(heap)
        for _ in range(draft.max_rows):
            if not heap:
                break
            *_, node = heapq.heappop(heap)
            if len(node.path) < end:
                for child in self._after_sibling.add(context, draft, node, positions[len(node.path) - end]):
                    if child.path_prob > min_path_prob:
                        heapq.heappush(heap, (-child.path_prob, next(order), child))
            elif self._lookup:
                self._lookup.extend(context, draft, node, min_path_prob)
        return chain

    def grow_by_level(
        self,
        blocks: Sequence[Block],
        predict: Callable[[Level, list[int]], list[dict[int, float]]],
        costs: LevelCosts,
        min_path_prob: float,
        budget: Budget,
    ) -> list[list[Node]]:
        """Grow trees in which a token's probability depends on its parent. Returns each block's chain of top-1 tokens.

        `predict` is given a level and the token of each of its nodes, and returns each node's children.
        """
        chains: list[list[Node]] = [[] for _ in blocks]
        level, offset = [(index, block.anchor) for index, block in enumerate(blocks)], 0
        while level:
            previous = [node.path[-1] if node.path else blocks[index].context.tokens[-1] for index, node in level]
            for (index, node), probs in zip(level, predict(level, previous), strict=True):
                self._add_children(blocks[index], node, probs, chains[index])
            offset += 1
            level = _next_level(blocks, offset, costs, budget)
        if lookup := self._lookup:
            for block in blocks:
                for leaf in [node for node in block.draft.best() if not node.children]:
                    lookup.extend(block.context, block.draft, leaf, min_path_prob)
        return chains

    def _level_probs(self, blocks: Sequence[Block], level: Level, logits: Logits) -> list[dict[int, float]]:
        """The best tokens after each node of a level, from logits [nodes, draft vocabulary]."""
        nodes = [(blocks[index], row, node) for (index, node), row in zip(level, logits, strict=True)]
        for block, row, node in nodes:
            self._expect(block.context, row, len(node.path), block.excluded_after(node))
        return [self._probs(block.context, row, node, block.excluded_after(node)) for block, row, node in nodes]

    def _add_children(self, block: Block, node: Node, probs: dict[int, float], chain: list[Node]) -> None:
        """Add these tokens after `node`, and extend the block's chain of top-1 tokens if it ends at `node`."""
        on_chain = node is (chain[-1] if chain else block.anchor)
        estimator = self._after_sibling if not on_chain else self._after_top1 if chain else self._first
        if probs:
            top1, *_ = estimator.add(block.context, block.draft, node, probs)
            chain += [top1] * on_chain

    def _for_sampler(self, logits: Logits) -> Logits:
        """Logits over a draft vocabulary move to the host, where they may be scattered over the whole vocabulary."""
        return logits if self.model.draft_vocab is None else np.asarray(logits)

    def _expect(self, context: Context, logits: Logits, depth: int, excluded: Node | None) -> None:
        context.sampler.expect(logits, depth, self._width + bool(excluded))

    def _probs(self, context: Context, logits: Logits, parent: Node, excluded: Node | None) -> dict[int, float]:
        """The best tokens for one position, each with its probability under the model, from that position's logits."""
        sampler, draft_vocab, wanted = context.sampler, self.model.draft_vocab, self._width + bool(excluded)
        if draft_vocab is not None and not sampler.is_argmax:
            spread = np.full(self._vocabulary, -np.inf, np.float32)
            spread[draft_vocab] = logits
            logits, draft_vocab = spread, None
        tokens, values = sampler.guess(logits, parent.path, wanted)
        probs = dict(zip(tokens if draft_vocab is None else draft_vocab[tokens].tolist(), values, strict=True))
        if excluded is None:
            parent.top1 = next(iter(probs), None)
            return probs
        scale = (1 - excluded.accept_prob) / max(1e-6, 1 - probs.pop(excluded.path[-1], 0.0))
        return {token: prob * scale for token, prob in list(probs.items())[: self._width]}


def _next_level(blocks: Sequence[Block], offset: int, costs: LevelCosts, budget: Budget) -> Level:
    """The nodes this far below the anchors whose children could be worth verifying, if they pay for being predicted."""
    min_path_prob = budget.min_path_prob(list(dict.fromkeys(block.draft for block in blocks)))
    level = [
        (index, node)
        for index, block in enumerate(blocks)
        for node in block.draft.best()[: block.draft.max_rows - 1]
        if block.offset(node) == offset and block.covers(node) and costs.accept_prob * node.path_prob > min_path_prob
    ]
    gain = sum(costs.accept_prob * node.path_prob - min_path_prob for _, node in level)
    return level if gain >= costs.pass_share * budget.pass_price(max(1, len(level))) else []
