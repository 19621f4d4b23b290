"""Cross-entropy between two distributions that one frozen LM head gives, with no array of [tokens, vocabulary].

For a hidden state h, let log Z(h) be the log of the softmax's denominator, and e(h) the mean of the head's rows under
that softmax. The cross-entropy of a draft state d against a target state t is log Z(d) - d . e(t), and its gradient is
e(d) - e(t). So logits are made a chunk at a time, and the backward pass needs none of them.
"""

from typing import NamedTuple

import torch
from torch.nn import functional

from foredraft.ops.reference.ops import Pointwise

COMMON = 2560
"""So many of the most frequent tokens are always in the softmax."""
_FEWEST_OTHERS = 1024
_CHUNKS = 8


class Cap(NamedTuple):
    """A target whose logits are limit * tanh(logits / limit)."""

    limit: float
    head_mean: torch.Tensor
    """[hidden]: what was subtracted from each row of the head. Unlike a softmax, the cap depends on it."""

    def apply(self, logits: torch.Tensor, states: torch.Tensor) -> torch.Tensor:
        """Caps the centred head's logits [rows, tokens] of `states`, and makes each row's largest 0."""
        capped = self.limit * ((logits.float() + (states @ self.head_mean)[:, None]) / self.limit).tanh()
        return (capped - capped.amax(1, keepdim=True)).to(logits.dtype)


class SampledSoftmax:
    """The whole head would cost several times as much as a small drafter, so this softmax covers only some tokens.

    They are the most frequent tokens, those of the batch, and a random sample that is weighted to stand for the rest.
    """

    def __init__(
        self, head: torch.Tensor, by_frequency: torch.Tensor, tokens: torch.Tensor, pointwise: Pointwise
    ) -> None:
        """How many it covers depends only on the number of `tokens`, of which far fewer than half are rare and new."""
        priority = torch.rand(len(head), device=head.device).index_fill_(0, by_frequency[:COMMON], 2)
        priority.index_fill_(0, tokens.flatten(), 2)
        size = min(len(head), COMMON + max(_FEWEST_OTHERS, tokens.numel() // 2))
        chosen_priority, chosen = priority.topk(size, sorted=False)
        drawn = chosen_priority < 2
        self._head = head.index_select(0, chosen)
        self._log_counts = torch.where(drawn, (priority < 2).sum() / drawn.sum(), 1).log()
        self._softmax = pointwise.fuse(_softmax)

    def cross_entropy(
        self, draft_states: torch.Tensor, target_states: torch.Tensor, labels: torch.Tensor, cap: Cap | None = None
    ) -> torch.Tensor:
        """Returns the loss [rows] of each of `draft_states` [rows, hidden] against `target_states[labels]`.

        A `cap` applies only to the target. The drafter's logits are used as they are, so they learn the capped values.
        """
        with torch.no_grad():
            log_totals, expected = self._summarise(draft_states)
            wanted = self._summarise(target_states, cap)[1].index_select(0, labels)
        states = draft_states.float()
        log_totals = log_totals + ((states - states.detach()) * expected).sum(1)  # This adds only the gradient.
        return log_totals - (states * wanted).sum(1)

    def _summarise(self, states: torch.Tensor, cap: Cap | None = None) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns log Z [rows] and e [rows, hidden]."""
        log_totals, expected = [], []
        for chunk in states.to(self._head.dtype).tensor_split(_CHUNKS):
            logits = functional.linear(chunk, self._head)
            log_total, probabilities = self._softmax(cap.apply(logits, chunk) if cap else logits, self._log_counts)
            log_totals.append(log_total)
            expected.append(probabilities @ self._head)
        return torch.cat(log_totals), torch.cat(expected)


def _softmax(logits: torch.Tensor, log_counts: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    scores = logits + log_counts
    probabilities = scores.softmax(1)
    return scores.amax(1) - probabilities.amax(1).log(), probabilities.to(logits.dtype)
