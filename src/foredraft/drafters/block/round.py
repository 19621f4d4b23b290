"""Grows trees from one pass of a block model. A node's children are the best tokens of the position after it.

Siblings are expanded too, best first, as in DDTree (arXiv 2604.12989).
"""

from collections.abc import Callable

from foredraft.drafters.block.blocks import Blocks, packed
from foredraft.drafters.block.runner import BlockRunner, Filled, Parents
from foredraft.drafters.grow.growth import Growth
from foredraft.ops.arrays import Array, Arrays
from foredraft.ops.tree import Candidates, Frontier, Tree
from foredraft.sampling.protocol import Ranked

CLASSES = 3
"""A position is predicted without seeing the draft tokens before it. Its tokens are accepted more often than the model
expects after a chain of first choices, and less often after a sibling. So there are separate acceptance rates for the
children of an anchor, for those of that chain, and for all others."""

_LEVEL_YIELD = 2  # `Payoff` counts only a first choice. With its siblings and children, a node gains this much more.


class BlockRound:
    """One round of growth, with a block at each request's root."""

    def __init__(self, growth: Growth, runner: BlockRunner, blocks: Blocks, filled: Filled, *, count: int) -> None:
        """The `count` best tokens are ranked after each node."""
        self.filled = filled
        self._growth, self._xp, self._runner, self._blocks, self._count = growth, growth.xp, runner, blocks, count
        self._memories = self._xp.full((1, runner.memory_size), 0.0) if runner.memory_size else None
        # The host ranks for each node, so that penalties and grammars see its path. A GPU saves those kernels.
        self._ranked = None if runner.reads_parents or self._xp.on_host else self._rank_positions()

    def grow(self, *, has_siblings: bool) -> None:
        """`has_siblings` says whether a node may have more than one child."""
        xp, growth = self._xp, self._growth
        numbers = packed(xp, growth.wanted)[1]
        positions = self.filled.positions[numbers]

        def predict(frontier: Frontier) -> Candidates:
            depths = frontier.depths
            ranked, confidences = self._rank(frontier, positions[frontier.requests, depths], depths)
            probs = with_confidence(xp, ranked.probs, confidences)
            return Candidates(ranked.tokens, probs, self._classes(frontier, depths, has_siblings=has_siblings))

        self._run(predict, self._blocks.depths[numbers])

    def _run(
        self,
        predict: Callable[[Frontier], Candidates],
        max_depths: Array,
        starts: Array | None = None,
        covers: Callable[[Tree], Array] | None = None,
    ) -> None:
        self._growth.grow(
            predict,
            pass_share=self._runner.level_share / _LEVEL_YIELD,
            needs_parents=starts is not None or self._memories is not None,
            needs_slots=False,
            least_nodes=self._blocks.most,
            max_depths=max_depths,
            starts=starts,
            covers=covers,
        )

    def _rank(self, frontier: Frontier, positions: Array, offsets: Array) -> tuple[Ranked, Array | None]:
        """The best tokens after nodes that are `offsets` levels below their anchors, and any `Scores.confidences`."""
        if self._ranked:
            return Ranked(self._ranked.tokens[positions], self._ranked.probs[positions]), None
        xp, growth, memories = self._xp, self._growth, self._memories
        if memories is not None:
            memories = memories[xp.where(offsets > 0, 1 + frontier.parent_outputs, 0)]
        scores = self._runner.score(self.filled.values, Parents(positions, frontier.tokens, memories))
        if memories is not None:
            self._memories = xp.concat([self._memories, scores.memories])
        return growth.top_k(scores.logits, frontier, self._count, 1.0, scores.vocabulary), scores.confidences

    def _rank_positions(self) -> Ranked:
        """The noise depends only on a path's length, so the last token id stands in for those not yet drafted."""
        xp, growth, shown, depth = self._xp, self._growth, self._blocks.shown, self._blocks.depth
        entries = xp.arange(len(shown) * depth)
        paths = xp.where(shown >= 0, shown, self._runner.target_vocabulary - 1)[entries // depth]
        paths = xp.where(xp.arange(shown.shape[1]) < (entries % depth)[:, None], paths, -1)
        own = growth.sequences.paths(xp, self._blocks.requests[entries // depth], paths)
        return growth.sampler.top_k(self.filled.values[0], own, self._count, 1.0, self._runner.vocabulary)

    def _classes(self, frontier: Frontier, offsets: Array, *, has_siblings: bool) -> Array:
        tree, classes = self._growth.tree, self._xp.minimum(offsets, 1)
        if has_siblings:
            choices = tree.first_choices[frontier.requests[:, None], tree.ancestors[frontier.requests, frontier.nodes]]
            classes = classes + (choices == 0).any(1)
        return classes[:, None]


def with_confidence(xp: Arrays, probs: Array, confidences: Array | None) -> Array:
    """Move each row's first probability halfway to its confidence, and keep the others within the rest.

    Whether this predicts acceptance better than the probability alone has not been measured.
    """
    if confidences is None:
        return probs
    first = probs[:, :1]
    blended = (first + confidences[:, None]) / 2
    return xp.concat([blended, probs[:, 1:] * xp.minimum((1 - blended) / xp.maximum(1 - first, 1e-6), 1.0)], 1)
