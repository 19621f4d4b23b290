"""DFlash (Chen, Liang and Liu, arXiv 2602.06036): one pass of a small model drafts a whole block of tokens."""

from collections.abc import Sequence

from foredraft.drafters.block.blocks import Blocks
from foredraft.drafters.block.dflash.model import BlockModel
from foredraft.drafters.block.runner import BlockRunner, Filled, Parents, Scores
from foredraft.drafters.grow.growth import Growth
from foredraft.drafters.grow.sequences import Verified
from foredraft.ops.arrays import Array
from foredraft.ops.row_arrays import widened


class DFlashRunner(BlockRunner):
    """Runs DFlash's model, whose KV cache is computed from the target's hidden states."""

    def __init__(self, model: BlockModel, target_vocabulary: int) -> None:
        self.model = model
        self.backend, self.target_vocabulary = model.backend, target_vocabulary
        self.block_size, self.vocabulary = model.config.block_size, model.vocabulary
        # With calibration, it is the levels of the tree that apply the LM head, and not the masks.
        self.has_cheap_masks = bool(model.config.calibration_size)
        if head := model.previous_token_head:
            self.reads_parents, self.memory_size = True, head.memory_size
            self.level_share = head.level_bytes / (model.nbytes + head.level_bytes)

    def absorb(self, verified: Verified) -> None:
        self.model.write_kv(verified.rows)

    def fill(self, growth: Growth, blocks: Blocks) -> Filled:
        """With shifted slots, each row predicts the token after its own, so a block has one row fewer."""
        xp, config = growth.xp, self.model.config
        masks = blocks.depth - config.shifted
        shown = widened(xp, blocks.shown[:, :masks], masks, -1)
        last_tokens = growth.sequences.last_tokens[blocks.requests, None]
        rows, positions = blocks.rows(
            growth, xp.concat([last_tokens, xp.where(shown < 0, config.mask_token, shown)], 1)
        )
        growth.charge(len(rows.tokens))
        values, head = self.model.forward(rows), self.model.previous_token_head
        return Filled(head.prepare(values) if head else values, positions)

    def score(self, values: Sequence[Array], parents: Parents) -> Scores:
        head = self.model.previous_token_head
        return head.score(values, parents) if head else super().score(values, parents)
