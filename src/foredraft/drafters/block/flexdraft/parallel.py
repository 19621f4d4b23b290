"""FlexDraft's parallel mode (arXiv 2605.20022), in which the mask tokens run inside the target's verification pass.

That saves reading again the weights that the masks share with the target. But the pass cannot know which draft token
will be the last one accepted, so it needs a branch of masks after every node.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from foredraft.drafters.base import Context, PassExtension, PassSequence
from foredraft.drafters.block.flexdraft.drafter import FlexDrafter, FlexProposer
from foredraft.drafters.loading.settings import DraftSettings
from foredraft.drafters.loading.timing import Cost, Measure
from foredraft.drafters.lookup.drafter import LookupDrafter
from foredraft.ops.logits import Logits
from foredraft.ops.protocol import Floats
from foredraft.ops.rows import Rows


@dataclass(frozen=True)
class MaskCost:
    """Predicts what mask tokens cost in each mode."""

    alone: Cost
    """The cost of a pass through the tuned layers only."""
    shared: float
    """The fraction of those layers' weights that masks share with the target's rows."""

    def extra_seconds(self, rows: int, masks: int) -> float:
        """How much longer a pass of `rows` rows takes with a branch of `masks` mask tokens after each row."""
        added = rows * masks
        return self.shared * (self.alone(rows + added) - self.alone(rows)) + (1 - self.shared) * self.alone(added)

    def parallel_is_faster(self, requests: int, rows: int, masks: int) -> bool:
        """Compares that with a separate pass, which needs only one branch for each request."""
        return self.extra_seconds(rows, masks) < self.alone(requests * masks)


class ParallelFlexDrafter(FlexDrafter):
    """Adds its masks to every pass in parallel mode. In auto mode, it does so only when that is the faster way."""

    def __init__(self, proposer: FlexProposer, lookup: LookupDrafter | None, settings: DraftSettings) -> None:
        super().__init__(proposer, lookup, threshold=settings.threshold)
        self._max_depth = settings.max_depth
        self._always = settings.mode == "parallel"

    def time_passes(self, measure: Measure) -> None:
        self._cost = MaskCost(measure(self._flex.timed_pass(masks_only=True)), self._flex.model.weights.shared_part)

    def extend_pass(self, decoding: Mapping[Context, int], prefilled: Sequence[Context]) -> PassExtension | None:
        masks, rows = 1 + min(self.best_depth, self._max_depth), len(decoding) + sum(decoding.values())
        if self._always:
            return MaskBranches(self._flex, self._cost, masks, {*decoding, *prefilled})
        if decoding and self.pays and self._cost.parallel_is_faster(len(decoding), rows, masks):
            return MaskBranches(self._flex, self._cost, masks, set(decoding))
        return None


class MaskBranches(PassExtension):
    """A branch of `masks` mask tokens after the root and after each verified node of some sequences."""

    def __init__(self, proposer: FlexProposer, cost: MaskCost, masks: int, contexts: set[Context]) -> None:
        self.contexts = contexts
        self._proposer = proposer
        self._cost = cost
        self._masks = masks
        self._states: dict[Context, Floats] = {}  # [branches, masks - 1, hidden]

    def extra_seconds(self, rows: int) -> float:
        return self._cost.extra_seconds(rows, self._masks)

    def extra_slots(self, draft_tokens: int) -> int:
        return (1 + draft_tokens) * self._masks

    def run(self, rows: Rows, sequences: Sequence[PassSequence]) -> Sequence[Logits]:
        masks = Rows()
        for sequence in sequences:
            masks.add_sequence(sequence.pages)
            first_slot = sequence.length + len(sequence.paths) - 1
            for branch, path in enumerate(sequence.paths):
                masks.add_masks(self._masks, sequence.length, first_slot + branch * self._masks, path)
        *results, last = self._proposer.model.run_with_target(replace(rows, aux_rows=masks))
        states = np.asarray(last)
        branches = states.reshape(-1, self._masks - 1, states.shape[1])
        for sequence in sequences:
            count = len(sequence.paths)
            self._states[sequence.context], branches = branches[:count], branches[count:]
        return results

    def commit(self, context: Context, length: int, node: int) -> None:
        self._proposer.cache_mask_states(context, length, self._states[context][node])
