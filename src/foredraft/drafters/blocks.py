"""A block-diffusion model at work: many blocks in one pass, and the tree that grows from each."""

import heapq
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, count
from typing import Generic, TypeVar

import numpy as np

from foredraft.drafters.base import Budget, Context, Passage
from foredraft.drafters.draft import Draft, Node
from foredraft.drafters.hit_rates import Form
from foredraft.drafters.judge import Judge
from foredraft.drafters.lookup import LookupDrafter
from foredraft.model.block import BlockModel
from foredraft.model.flex import FlexModel
from foredraft.ops.results import OnDevice, Results
from foredraft.ops.rows import Rows


@dataclass(frozen=True)
class Block:
    """A sequence's newest token, then the drafts down to `stem`, then masks down to `depth`."""

    context: Context
    draft: Draft
    stem: Node
    depth: int
    rival: Node | None = None
    """A guess that the block stands in for. The block matters only if that is wrong, so it is not guessed again."""


def parts(counts: Sequence[int]) -> list[slice]:
    """Where each of several runs of rows lies, once they are put end to end."""
    return [slice(end - rows, end) for rows, end in zip(counts, accumulate(counts), strict=True)]


_Model = TypeVar("_Model", BlockModel, FlexModel)


class Filler(ABC, Generic[_Model]):
    def __init__(self, model: _Model, vocabulary: int, *, width: int, lookup: LookupDrafter | None) -> None:
        self.model: _Model = model
        self._vocabulary = vocabulary
        self._width = width
        self._lookup = lookup
        # A slot does not see the guesses before it. It does better than it expects to where those were its
        # model's favourites and proved right, and worse after a runner-up.
        form = Form()
        self._first, self._after_favourite, self._after_other = (Judge(lookup, form) for _ in range(3))

    def observe(self, passages: Sequence[Passage]) -> None:
        """See `Drafter.observe`."""

    @abstractmethod
    def fill(self, blocks: Sequence[Block], budget: Budget) -> Sequence[Results]:
        """For each block, logits [masks, shortlist]."""

    def draft(self, blocks: Sequence[Block], bar: float, budget: Budget) -> list[list[Node]]:
        """Fill the blocks and grow their trees. Returns each one's chain of favourites."""
        filled = list(zip(blocks, self.fill(blocks, budget), strict=True))
        for block, logits in filled:
            for slot, row in enumerate(logits if isinstance(logits, OnDevice) else ()):
                self._expect(block.context, row, len(block.stem.path) + slot, None if slot else block.rival)
        return [self.grow(block, logits, bar) for block, logits in filled]

    def grow(self, block: Block, logits: Results, bar: float) -> list[Node]:
        """Hang the block's guesses from its stem, and return the chain of each slot's favourite.

        Runners-up are followed best first, as in DDTree (arXiv 2604.12989).
        """
        context, draft, rival = block.context, block.draft, block.rival
        slots: list[dict[int, float]] = []
        chain: list[Node] = []
        others: list[Node] = []
        for row in logits:
            parent = chain[-1] if chain else block.stem
            if not (shares := self._shares(context, row, parent, None if chain else rival)):
                break
            favourite, *rest = (self._after_favourite if chain else self._first).add(context, draft, parent, shares)
            slots.append(shares)
            chain.append(favourite)
            others += [node for node in rest if node is not rival]

        order, end = count(), len(block.stem.path) + len(slots)
        heap = [(-node.score, next(order), node) for node in (*others, *chain[-1:]) if node.score > bar]
        heapq.heapify(heap)
        for _ in range(draft.max_rows):
            if not heap:
                break
            *_, node = heapq.heappop(heap)
            if len(node.path) < end:
                for child in self._after_other.add(context, draft, node, slots[len(node.path) - end]):
                    if child.score > bar:
                        heapq.heappush(heap, (-child.score, next(order), child))
            elif self._lookup:
                self._lookup.extend(context, draft, node, bar)
        return chain

    def _for_sampler(self, logits: Results) -> Results:
        """A shortlist's logits come to the host at once, where they may have to be spread over the vocabulary."""
        return logits if self.model.shortlist is None else np.asarray(logits)

    def _expect(self, context: Context, logits: Results, depth: int, rival: Node | None) -> None:
        context.sampler.expect(logits, depth, self._width + bool(rival))

    def _shares(self, context: Context, logits: Results, parent: Node, rival: Node | None) -> dict[int, float]:
        """The best tokens for one slot, each with the model's estimate of its chance."""
        sampler, shortlist, wanted = context.sampler, self.model.shortlist, self._width + bool(rival)
        if shortlist is not None and not sampler.is_argmax:
            spread = np.full(self._vocabulary, -np.inf, np.float32)
            spread[shortlist] = logits
            logits, shortlist = spread, None
        tokens, values = sampler.guess(logits, parent.path, wanted)
        shares = dict(zip(tokens if shortlist is None else shortlist[tokens].tolist(), values, strict=True))
        if rival is None:
            return shares
        scale = (1 - rival.chance) / max(1e-6, 1 - shares.pop(rival.path[-1], 0.0))
        return {token: share * scale for token, share in list(shares.items())[: self._width]}


class BlockFiller(Filler[BlockModel]):
    def observe(self, passages: Sequence[Passage]) -> None:
        rows = Rows(vectors=np.concatenate([passage.states for passage in passages]))
        for passage in passages:
            rows.add_sequence(passage.pages, [0] * len(passage.states), passage.start)
        self.model.remember(rows)

    def fill(self, blocks: Sequence[Block], budget: Budget) -> Sequence[Results]:
        """Adjacent blocks of a sequence share one reading of its cache."""
        rows, counts = Rows(), []
        context, slot = None, 0
        for block in blocks:
            if block.context is not context:
                context, slot = block.context, len(block.context.tokens) - 1
                rows.add_sequence(context.table.pages)
            masks = block.depth - len(block.stem.path)
            tokens = [context.tokens[-1], *block.stem.path, *[self.model.config.mask_token] * masks]
            rows.add_block(tokens, len(context.tokens) - 1, slot)
            rows.outputs += range(len(rows) - masks, len(rows))
            slot += len(tokens)
            counts.append(masks)
        started = time.perf_counter()
        logits = self._for_sampler(self.model.run(rows))
        budget.charge(len(rows), time.perf_counter() - started)
        return [logits[part] for part in parts(counts)]
