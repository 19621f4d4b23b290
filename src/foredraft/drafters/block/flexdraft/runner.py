"""FlexDraft (Zhang et al., arXiv 2605.20022): the target's last layers predict a block of tokens from mask tokens.

The masks never attend to the last committed token, so they can run in the pass that generates it (see `parallel`).
Otherwise they get a pass of their own here. In both cases a small calibration network then conditions on that token.
"""

from collections.abc import Callable, Sequence

from foredraft.drafters.block.blocks import Blocks, packed
from foredraft.drafters.block.flexdraft.model import FlexModel
from foredraft.drafters.block.runner import BlockRunner, Filled, Parents, Scores
from foredraft.drafters.grow.growth import Growth
from foredraft.drafters.loading.timing import TimedPass, from_state, timed_transient
from foredraft.ops.arrays import Array, Arrays
from foredraft.ops.row_arrays import RowArrays

_HEAD_SHARE = 0.2  # The fraction of a drafting pass's time that the calibration and the output head take.


class FlexRunner(BlockRunner):
    """Runs FlexDraft's masks and its calibration."""

    def __init__(self, model: FlexModel, target_vocabulary: int) -> None:
        self.model = model
        self.backend, self.target_vocabulary = model.backend, target_vocabulary
        self.block_size, self.vocabulary = model.config.block_size, model.vocabulary
        if model.config.from_previous:
            self.reads_parents, self.level_share = True, _HEAD_SHARE

    def fill(self, growth: Growth, blocks: Blocks) -> Filled:
        return self.from_states(growth, blocks, self.mask_states(growth, blocks, charges=True))

    def mask_states(self, growth: Growth, blocks: Blocks, *, charges: bool) -> Array:
        """Run the masks in a pass of their own, and return their hidden states [blocks, depth, hidden]."""
        rows, positions = blocks.rows(growth, mask_tokens(growth.xp, len(blocks.depths), 1 + blocks.depth))
        if charges:
            growth.charge(len(rows.tokens))
        sequences = growth.sequences
        rows = rows._replace(states=sequences.states, most_replayed=sequences.most_replayed, whole_trees=True)
        return self.model.run_masks(rows)[positions]

    def from_states(self, growth: Growth, blocks: Blocks, states: Array) -> Filled:
        """Calibrate such states by the last committed token, unless each position waits for the token before it."""
        entries, positions = packed(growth.xp, growth.xp.arange(blocks.depth) < blocks.depths[:, None])
        values = states.reshape(-1, states.shape[2])[entries]
        if not self.reads_parents:
            requests = blocks.requests[entries // blocks.depth]
            values = self.model.calibrate(values, growth.sequences.last_tokens[requests])
        return Filled([values], positions)

    def score(self, values: Sequence[Array], parents: Parents) -> Scores:
        if not self.reads_parents:
            return super().score(values, parents)
        return Scores(self.model.calibrate(values[0][parents.positions], parents.tokens), self.vocabulary)

    def timed_pass(self, *, masks_only: bool) -> TimedPass:
        """A whole drafting pass, or only its part in the tuned layers."""
        model = self.model

        def prepare(pages: int) -> Callable[[RowArrays], object]:
            transient = timed_transient(model.weights.cache, pages)
            scratch = model.with_cache(pages, transient)
            return from_state(model.backend.arrays, scratch.run_masks if masks_only else scratch.run, transient)

        return TimedPass(
            name="flexdraft-masks" if masks_only else "flexdraft",
            shape=(model.config.hidden_size, len(model.weights.layers), model.nbytes),
            weight_bytes=sum(layer.active_bytes for layer in model.weights.layers),
            backend=model.backend,
            prepare=prepare,
            vocab_size=self.block_size,
        )


def mask_tokens(xp: Arrays, branches: int, masks: int) -> Array:
    """[branches, masks]: a mask's token is its slot in its branch."""
    return (xp.arange(branches * masks) % masks).reshape(branches, masks)
