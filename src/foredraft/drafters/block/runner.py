"""What a kind of block model provides, so that `BlockDrafter` can grow trees from it. All of it is array code."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from foredraft.drafters.block.blocks import Blocks
from foredraft.drafters.grow.growth import Growth
from foredraft.drafters.grow.sequences import Verified
from foredraft.ops.arrays import Array
from foredraft.ops.protocol import Backend


class Filled(NamedTuple):
    """The results of a pass over some blocks."""

    values: Sequence[Array]
    """Arrays with a row for each drafted position. Unless the model `reads_parents`, there are only the logits."""
    positions: Array
    """[blocks, depth]: the row that predicts the children of a block's nodes at each depth."""


class Parents(NamedTuple):
    """The nodes whose children are to be scored. Each array has an entry for each node."""

    positions: Array
    """The row of `Filled.values` that predicts its children."""
    tokens: Array
    memories: Array | None
    """What a recurrent head handed on when it scored the node itself, or zeros for a block's anchor."""


class Scores(NamedTuple):
    logits: Array
    """[nodes, width]: the logits of each node's children."""
    vocabulary: Array | None
    """Their tokens, as `BatchSampler.top_k` takes them."""
    confidences: Array | None = None
    """[nodes]: the predicted probability that the best child is accepted."""
    memories: Array | None = None
    """[nodes, memory size]: what a recurrent head hands on to each node's children."""


class BlockRunner(ABC):
    backend: Backend
    target_vocabulary: int
    block_size: int
    """The most positions in a block: the last committed token, and the draft tokens."""
    vocabulary: Array | None
    """The token of each logit, or None if the model's head covers the whole vocabulary."""
    reads_parents = False
    """Whether a head makes each position's scores depend on the token before it."""
    memory_size = 0
    """The width of that head's memory, if it is recurrent."""
    level_share = 0.0
    """The time that the head takes for a level of the trees, as a fraction of the time of a pass with its levels."""
    has_cheap_masks = False
    """Whether a mask costs so little that a block is always filled, and only the tree's depth is chosen."""

    def absorb(self, verified: Verified) -> None:  # noqa: B027
        """Take in the target's hidden states."""

    @abstractmethod
    def fill(self, growth: Growth, blocks: Blocks) -> Filled:
        """Run the model once, and charge its pass."""

    def score(self, values: Sequence[Array], parents: Parents) -> Scores:
        """Score the children of some nodes, from `Filled.values`."""
        return Scores(values[0][parents.positions], self.vocabulary)
