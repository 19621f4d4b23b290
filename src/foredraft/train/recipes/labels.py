"""What the slots of each block should guess, and what their guesses cost."""

from collections.abc import Sequence

import torch

from foredraft.train.data.batches import AnchoredSample
from foredraft.train.recipes.teacher import Teacher


class Labels:
    """For blocks of `size` slots, the first of which lies on an anchor."""

    def __init__(self, batch: Sequence[AnchoredSample], size: int, teacher: Teacher) -> None:
        self._teacher = teacher
        self._seen = torch.cat([item.sample.tokens for item in batch])
        # The replies end to end, with the target's last state before each of their tokens.
        replies = [item.sample.tokens[item.sample.reply_start :] for item in batch]
        target_states = torch.cat([item.sample.states[item.sample.reply_start - 1 :] for item in batch])
        self._target_states = teacher.states_at(target_states, [teacher.source.config.layers - 1]).to(teacher.device)
        ends = torch.tensor([len(reply) for reply in replies]).cumsum(0)
        anchors = torch.cat([v.anchors + end - len(v.sample.tokens) for v, end in zip(batch, ends, strict=True)])
        self._places = anchors[:, None] + torch.arange(size)
        end = ends.repeat_interleave(torch.tensor([len(item.anchors) for item in batch]))[:, None]
        self.tokens = torch.cat(replies)[self._places.minimum(end - 1)]
        self.within = self._places < end
        """Which of `tokens` [anchors, size] lie inside their reply."""

    def loss(self, draft_states: torch.Tensor, counted: torch.Tensor) -> torch.Tensor:
        """`guesses` are what the head is given at the `counted` slots."""
        device = self._teacher.device
        losses = self._teacher.losses(draft_states, self._target_states, self._places[counted].to(device), self._seen)
        weights = _slot_weights(losses.detach(), counted.to(device))
        return (losses * weights).sum() / weights.sum().clamp_min(1e-9)


def _slot_weights(losses: torch.Tensor, counted: torch.Tensor) -> torch.Tensor:
    """A mask counts for the drafts that depend on it, each by a softened chance of being reached (arXiv 2605.18810)."""
    probs = losses.new_ones(counted.shape).masked_scatter(counted, 0.5 + 0.5 * (-losses).exp())
    return (probs.cumprod(1) * counted).flip(1).cumsum(1).flip(1)[counted]
