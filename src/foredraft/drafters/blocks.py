"""A block-diffusion model at work: many blocks in one pass, and the tree that grows from each."""

import heapq
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, count
from typing import TYPE_CHECKING, Generic, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from foredraft.drafters.acceptance import RateCorrection
from foredraft.drafters.base import Budget, Context, VerifiedTokens
from foredraft.drafters.draft import Draft, Node
from foredraft.drafters.estimator import AcceptanceEstimator
from foredraft.drafters.lookup import LookupDrafter
from foredraft.ops.logits import Logits, OnDevice


@dataclass(frozen=True)
class Block:
    """A sequence's newest token, then the drafts down to `anchor`, then masks down to `depth`."""

    context: Context
    draft: Draft
    anchor: Node
    depth: int
    excluded: Node | None = None
    """A guess that the block stands in for. The block matters only if that is wrong, so it is not guessed again."""


def parts(counts: Sequence[int]) -> list[slice]:
    """Where each of several runs of rows lies, once they are put end to end."""
    return [slice(end - rows, end) for rows, end in zip(counts, accumulate(counts), strict=True)]


class _BlockModel(Protocol):
    draft_vocab: NDArray[np.int64] | None
    """The token id of each logit, or None if the model's head covers the whole vocabulary."""


_Model = TypeVar("_Model", bound=_BlockModel)


class BlockProposer(ABC, Generic[_Model]):
    def __init__(self, model: _Model, vocabulary: int, *, width: int, lookup: LookupDrafter | None) -> None:
        self.model: _Model = model
        self._vocabulary = vocabulary
        self._width = width
        self._lookup = lookup
        # A slot does not see the guesses before it. It does better than it expects to where those were its
        # model's favourites and proved right, and worse after a runner-up.
        form = RateCorrection()
        self._first, self._after_favourite, self._after_other = (AcceptanceEstimator(lookup, form) for _ in range(3))

    def observe(self, all_verified: Sequence[VerifiedTokens]) -> None:
        """See `Drafter.observe`."""

    @abstractmethod
    def fill(self, blocks: Sequence[Block], budget: Budget) -> Sequence[Logits]:
        """For each block, logits [masks, shortlist]."""

    def draft(self, blocks: Sequence[Block], min_path_prob: float, budget: Budget) -> list[list[Node]]:
        """Fill the blocks and grow their trees. Returns each one's chain of favourites."""
        filled = list(zip(blocks, self.fill(blocks, budget), strict=True))
        for block, logits in filled:
            for slot, row in enumerate(logits if isinstance(logits, OnDevice) else ()):
                self._expect(block.context, row, len(block.anchor.path) + slot, None if slot else block.excluded)
        return [self.grow(block, logits, min_path_prob) for block, logits in filled]

    def grow(self, block: Block, logits: Logits, min_path_prob: float) -> list[Node]:
        """Hang the block's guesses from its stem, and return the chain of each slot's favourite.

        Runners-up are followed best first, as in DDTree (arXiv 2604.12989).
        """
        context, draft, excluded = block.context, block.draft, block.excluded
        slots: list[dict[int, float]] = []
        chain: list[Node] = []
        others: list[Node] = []
        for row in logits:
            parent = chain[-1] if chain else block.anchor
            if not (probs := self._probs(context, row, parent, None if chain else excluded)):
                break
            top1, *rest = (self._after_favourite if chain else self._first).add(context, draft, parent, probs)
            slots.append(probs)
            chain.append(top1)
            others += [node for node in rest if node is not excluded]

        order, end = count(), len(block.anchor.path) + len(slots)
        heap = [
            (-node.path_prob, next(order), node) for node in (*others, *chain[-1:]) if node.path_prob > min_path_prob
        ]
        heapq.heapify(heap)
        for _ in range(draft.max_rows):
            if not heap:
                break
            *_, node = heapq.heappop(heap)
            if len(node.path) < end:
                for child in self._after_other.add(context, draft, node, slots[len(node.path) - end]):
                    if child.path_prob > min_path_prob:
                        heapq.heappush(heap, (-child.path_prob, next(order), child))
            elif self._lookup:
                self._lookup.extend(context, draft, node, min_path_prob)
        return chain

    def _for_sampler(self, logits: Logits) -> Logits:
        """A shortlist's logits come to the host at once, where they may have to be spread over the vocabulary."""
        return logits if self.model.draft_vocab is None else np.asarray(logits)

    def _expect(self, context: Context, logits: Logits, depth: int, excluded: Node | None) -> None:
        context.sampler.expect(logits, depth, self._width + bool(excluded))

    def _probs(self, context: Context, logits: Logits, parent: Node, excluded: Node | None) -> dict[int, float]:
        """The best tokens for one slot, each with the model's estimate of its chance."""
        sampler, draft_vocab, wanted = context.sampler, self.model.draft_vocab, self._width + bool(excluded)
        if draft_vocab is not None and not sampler.is_argmax:
            spread = np.full(self._vocabulary, -np.inf, np.float32)
            spread[draft_vocab] = logits
            logits, draft_vocab = spread, None
        tokens, values = sampler.guess(logits, parent.path, wanted)
        probs = dict(zip(tokens if draft_vocab is None else draft_vocab[tokens].tolist(), values, strict=True))
        if excluded is None:
            return probs
        scale = (1 - excluded.accept_prob) / max(1e-6, 1 - probs.pop(excluded.path[-1], 0.0))
        return {token: share * scale for token, share in list(probs.items())[: self._width]}


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Released name: `BlockFiller`. It is looked up late, since the module that defines it imports this one."""
        if name == "BlockFiller":
            from foredraft.drafters.dflash.drafter import DFlashProposer

            return DFlashProposer
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
