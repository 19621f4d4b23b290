"""The frozen parts of the target that a drafter shares, and the distillation loss against the target."""

from collections.abc import Sequence

import torch
from torch.nn import functional

from foredraft.drafters.loading.identity import Identity
from foredraft.models.source import ModelSource
from foredraft.models.weights import head_name, load_final_norm
from foredraft.ops.reference.ops import Pointwise
from foredraft.train.data.corpus import Entry
from foredraft.train.recipes.loaders import FrozenLoader

_COMMON, _SAMPLED = 2560, 768  # The sampled softmax covers this many frequent tokens and this many random ones.
_DRAFT_VOCAB_SIZE = 16_384
_ROUNDED_TO = 256  # Its size is rounded to a multiple of this, so that the products have few distinct shapes.
_SPREAD = 1.5  # This is the standard deviation of a new drafter's logits.
# The target's distribution is sharpened, since a draft token is accepted for being its top-1, not for being likely.
_TEMPERATURE = 0.6


class Teacher:
    """The target's embedding, final norm and LM head, with the token frequencies of the corpus."""

    def __init__(
        self,
        source: ModelSource,
        identity: Identity,
        layers: Sequence[int],
        entries: Sequence[Entry],
        device: torch.device,
        pointwise: Pointwise,
    ) -> None:
        """`layers` lists the target's layers whose hidden states the samples hold, which include its last."""
        self.source = source
        self.identity = identity
        self.device = device
        self.pointwise = pointwise
        config, loader = source.config, FrozenLoader(source, device, pointwise.dtype)
        names = config.names.embedding, head_name(config, source.weights())
        tables = {name: loader.matrix({name: config.vocab_size}, config.hidden_size).weight for name in set(names)}
        self.embedding, head = (tables[name] for name in names)
        # Centring leaves the softmax unchanged, and keeps the logits small enough for bf16.
        self.head = head - head.mean(0)
        self.norm = load_final_norm(loader)
        self._layers = list(layers)
        counts = _counts(entries, config.vocab_size)
        self.by_frequency = counts.argsort(descending=True, stable=True)
        """All token ids, the most frequent first. Ties go to lower ids, which tokenizers give to commoner tokens."""
        self.draft_vocab: list[int] = self.by_frequency[:_DRAFT_VOCAB_SIZE].tolist()
        self.unseen = (counts == 0).nonzero()[:, 0]

    def states_at(self, states: torch.Tensor, layers: Sequence[int]) -> torch.Tensor:
        """Selects layers from stored hidden states, and returns [tokens, len(layers) * hidden]."""
        if list(layers) == self._layers:
            return states
        return torch.cat([states.chunk(len(self._layers), 1)[self._layers.index(each)] for each in layers], 1)

    def gentle_norm(self) -> torch.Tensor:
        """Returns the target's final norm weight, scaled so that a random hidden state's logits have `_SPREAD`."""
        rows = self.head[self.by_frequency[:_COMMON]].float() * self.norm.weight
        return torch.as_tensor(self.norm.weight * _SPREAD / rows.var(0).sum().sqrt())

    def losses(
        self, draft_states: torch.Tensor, target_states: torch.Tensor, places: torch.Tensor, tokens: torch.Tensor
    ) -> torch.Tensor:
        """Returns the cross-entropy [rows] of the drafter's distribution against the target's, by sampled softmax.

        `draft_states` [rows, hidden] is already normalised. Row i is compared with `target_states[places[i]]`, a final
        hidden state of the target. The whole LM head would cost several times as much as the drafter, so the softmax
        covers only the batch's `tokens`, the most frequent tokens, and a random sample that is weighted to stand for
        the rest.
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
        # A sampled token's logit includes the log of how many tokens it stands for. This term takes that out again.
        spread_out = (probabilities @ weights)[places]
        return spread_out - (logits.log_softmax(-1) * probabilities[places]).sum(-1).float()


def _counts(entries: Sequence[Entry], vocabulary: int) -> torch.Tensor:
    """Scores each token id by the samples that hold it: 1 for each prompt and 3 for each reply."""
    counts = torch.zeros(vocabulary, dtype=torch.long)
    for entry in entries:
        tokens = entry.tokens()
        counts[tokens[: entry.reply_start].unique()] += 1
        counts[tokens[entry.reply_start :].unique()] += 3
    return counts
