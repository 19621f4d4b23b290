"""The target tokens and hidden states for each slot of a block, and the weighted loss against them."""

from collections.abc import Sequence

import torch

from foredraft.train.data.batches import AnchoredSample
from foredraft.train.recipes.teacher import Teacher


class Labels:
    """The labels of a batch, for blocks of `size` slots whose first slot is the anchor."""

    def __init__(self, batch: Sequence[AnchoredSample], size: int, teacher: Teacher) -> None:
        self._teacher = teacher
        self._seen = torch.cat([item.sample.tokens for item in batch])
        # Concatenate the replies, and for each of their tokens take the final hidden state that predicted it.
        replies = [item.sample.tokens[item.sample.reply_start :] for item in batch]
        target_states = torch.cat([item.sample.states[item.sample.reply_start - 1 :] for item in batch])
        self._target_states = teacher.states_at(target_states, [len(teacher.source.config.layers) - 1]).to(
            teacher.device
        )
        ends = torch.tensor([len(reply) for reply in replies]).cumsum(0)
        anchors = torch.cat([v.anchors + end - len(v.sample.tokens) for v, end in zip(batch, ends, strict=True)])
        self._places = anchors[:, None] + torch.arange(size)
        end = ends.repeat_interleave(torch.tensor([len(item.anchors) for item in batch]))[:, None]
        self.tokens = torch.cat(replies)[self._places.minimum(end - 1)]
        self.within = self._places < end
        """[anchors, size]: True where the slot, and so its entry in `tokens`, lies within its reply."""

    def loss(self, draft_states: torch.Tensor, counted: torch.Tensor) -> torch.Tensor:
        """Returns the weighted mean cross-entropy over the slots that `counted` [anchors, size] selects.

        `draft_states` [selected, hidden] is the drafter's input to the LM head at those slots.
        """
        device = self._teacher.device
        losses = self._teacher.losses(draft_states, self._target_states, self._places[counted].to(device), self._seen)
        weights = _slot_weights(losses.detach(), counted.to(device))
        return (losses * weights).sum() / weights.sum().clamp_min(1e-9)


def _slot_weights(losses: torch.Tensor, counted: torch.Tensor) -> torch.Tensor:
    """Weights each slot by the accepted length that depends on it (D-PACE, arXiv 2605.18810).

    With the smoothed acceptance probability a_i = (1 + exp(-loss_i)) / 2, slot k has the weight sum over j >= k of a_1
    * ... * a_j.
    """
    probs = losses.new_ones(counted.shape).masked_scatter(counted, 0.5 + 0.5 * (-losses).exp())
    return (probs.cumprod(1) * counted).flip(1).cumsum(1).flip(1)[counted]
