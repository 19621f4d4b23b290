"""The target's tokens for each slot of a block, and the weighted loss against the target's distribution there."""

import torch

from foredraft.train.data.packing import Batch
from foredraft.train.recipes.sampled_softmax import Cap, SampledSoftmax
from foredraft.train.recipes.teacher import Teacher

# The target's distribution is sharpened, since a draft token is accepted for being its top-1, not for being likely.
TEMPERATURE = 0.6


class Labels:
    """The labels of a batch, for blocks of `size` slots whose first slot is the anchor."""

    def __init__(self, batch: Batch, size: int, teacher: Teacher) -> None:
        self._batch, self._teacher = batch, teacher
        places = batch.anchors[..., None] + torch.arange(size, device=teacher.device)
        self.tokens = batch.tokens.gather(1, places.clamp(max=batch.tokens.shape[1] - 1).flatten(1)).view(-1, size)
        self.within = (places < batch.ends[..., None]).flatten(0, 1)
        """[blocks, size]: True where the slot, and so its entry in `tokens`, lies within its reply."""

    def loss(self, draft_states: torch.Tensor, counted: torch.Tensor) -> torch.Tensor:
        """Returns the weighted mean cross-entropy over the slots that `counted` [blocks, size - 1] selects.

        `draft_states` [blocks * (size - 1), hidden] is the drafter's input to the LM head at every slot but the first.
        """
        batch, teacher = self._batch, self._teacher
        softmax = SampledSoftmax(teacher.head, teacher.by_frequency, batch.tokens, teacher.pointwise)
        final = teacher.states_at(batch.states.flatten(0, 1), [len(teacher.source.config.layers) - 1])
        target_states = teacher.pointwise.rms_norm(final[batch.label_rows], teacher.norm) / TEMPERATURE
        limit = teacher.source.config.logit_cap
        cap = Cap(limit / TEMPERATURE, teacher.head_mean) if limit else None
        losses = softmax.cross_entropy(draft_states, target_states, batch.labels[:, : counted.shape[1]].flatten(), cap)
        losses = losses.view_as(counted)
        weights = _slot_weights(losses.detach(), counted)
        return (losses * weights).sum() / weights.sum().clamp_min(1e-9)


def _slot_weights(losses: torch.Tensor, counted: torch.Tensor) -> torch.Tensor:
    """Weights each slot by the accepted length that depends on it (D-PACE, arXiv 2605.18810).

    With the smoothed acceptance probability a_i = (1 + exp(-loss_i)) / 2, slot k has the weight sum over j >= k of a_1
    * ... * a_j.
    """
    probs = torch.where(counted, 0.5 + 0.5 * (-losses).exp(), 1)
    return (probs.cumprod(1) * counted).flip(1).cumsum(1).flip(1) * counted
