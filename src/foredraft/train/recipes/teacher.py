"""The frozen parts of the target that a drafter borrows, and the loss that draws a drafter towards the target."""

from collections.abc import Sequence

import torch
from torch.nn import functional

from foredraft.drafters.identity import Identity
from foredraft.models.source import ModelSource
from foredraft.models.weights import EMBEDDING, head_name
from foredraft.ops.protocol import Norm
from foredraft.ops.reference.ops import Pointwise
from foredraft.train.data.corpus import Entry

_COMMON, _SAMPLED = 2560, 768
_DRAFT_VOCAB_SIZE = 16_384
_ROUNDED_TO = 256  # so that the products have few shapes
_SPREAD = 1.5
_TEMPERATURE = 0.6  # a draft is kept for being the target's favourite, not for being likely


class Teacher:
    def __init__(
        self,
        source: ModelSource,
        identity: Identity,
        layers: Sequence[int],
        entries: Sequence[Entry],
        device: torch.device,
        pointwise: Pointwise,
    ) -> None:
        """`layers` are those whose states the samples hold. The target's last is among them."""
        self.source = source
        self.identity = identity
        self.device = device
        self.pointwise = pointwise
        config, checkpoint = source.config, source.weights()
        shape = [config.vocab_size, config.hidden_size]
        names = EMBEDDING, head_name(config, checkpoint)
        tables = {name: checkpoint.read(f"{name}.weight", shape).to(device, pointwise.dtype) for name in set(names)}
        self.embedding, head = (tables[name] for name in names)
        self.head = head - head.mean(0)  # the same softmax, from logits that are small enough for 16 bits
        self.norm = Norm(checkpoint.read("model.norm.weight", shape[1:]).float().to(device), config.norm_eps)
        self._layers = list(layers)
        counts = _counts(entries, config.vocab_size)
        self.by_frequency = counts.argsort(descending=True, stable=True)
        """Every token, the commonest first. Among unseen ones, a tokenizer's lower ids are the commoner."""
        self.draft_vocab: list[int] = self.by_frequency[:_DRAFT_VOCAB_SIZE].tolist()
        self.unseen = (counts == 0).nonzero()[:, 0]

    def states_at(self, states: torch.Tensor, layers: Sequence[int]) -> torch.Tensor:
        """Some of the layers of a sample's states."""
        if list(layers) == self._layers:
            return states
        return torch.cat([states.chunk(len(self._layers), 1)[self._layers.index(each)] for each in layers], 1)

    def gentle_norm(self) -> torch.Tensor:
        """The target's final norm, scaled so that a random state's logits have a modest spread."""
        rows = self.head[self.by_frequency[:_COMMON]].float() * self.norm.weight
        return self.norm.weight * _SPREAD / rows.var(0).sum().sqrt()

    def losses(
        self, draft_states: torch.Tensor, target_states: torch.Tensor, places: torch.Tensor, tokens: torch.Tensor
    ) -> torch.Tensor:
        """The cross-entropy of each row of `guesses`, which are normalised states, against `truths[places]`.

        `truths` are the target's last states, and `tokens` are likely to be among their favourites. The whole head
        would cost several times the drafter, so the softmax is over those tokens, the commonest, and a sample that
        is weighted to stand for the rest.
        """
        sure = torch.zeros(len(self.head), dtype=torch.bool)
        sure[self.by_frequency[:_COMMON]] = sure[tokens] = True
        rest = (~sure).nonzero()[:, 0]
        drawn = rest[torch.randperm(len(rest))[: _SAMPLED + -int(sure.sum()) % _ROUNDED_TO]]
        head = self.head[torch.cat([sure.nonzero()[:, 0], drawn]).to(self.device)]
        weights = head.new_zeros(len(head))
        weights[len(head) - len(drawn) :] = torch.tensor(len(rest) / max(1, len(drawn))).log()

        with torch.no_grad():
            states = Pointwise(head.dtype).rms_norm(target_states, self.norm)
            probabilities = functional.linear(states / _TEMPERATURE, head, weights).softmax(-1)
        logits = functional.linear(draft_states, head, weights)
        # Each drawn token has only a part of the mass that it stands for.
        spread_out = (probabilities @ weights)[places]
        return spread_out - (logits.log_softmax(-1) * probabilities[places]).sum(-1).float()


def _counts(entries: Sequence[Entry], vocabulary: int) -> torch.Tensor:
    """Replies count for more than prompts."""
    counts = torch.zeros(vocabulary, dtype=torch.long)
    for entry in entries:
        tokens = entry.tokens()
        counts[tokens[: entry.reply_start].unique()] += 1
        counts[tokens[entry.reply_start :].unique()] += 3
    return counts
