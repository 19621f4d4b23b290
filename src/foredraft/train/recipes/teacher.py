"""The frozen parts of the target that a drafter shares, and the source of its hidden states."""

from collections.abc import Sequence

import numpy as np
import torch

from foredraft.drafters.loading.identity import Identity
from foredraft.models.source import ModelSource
from foredraft.models.weights import head_name, load_final_norm
from foredraft.ops.reference.ops import Pointwise
from foredraft.train.data.corpus import Entry
from foredraft.train.data.states import TargetStates
from foredraft.train.recipes.loaders import FrozenLoader
from foredraft.train.recipes.sampled_softmax import COMMON

_DRAFT_VOCAB_SIZE = 16_384
_SPREAD = 1.5  # This is the standard deviation of a new drafter's logits.


class Teacher:
    """The target's embedding, final norm and LM head, with the token frequencies of the corpus."""

    def __init__(
        self,
        source: ModelSource,
        identity: Identity,
        states: TargetStates,
        entries: Sequence[Entry],
        device: torch.device,
        pointwise: Pointwise,
    ) -> None:
        """The layers of `states` include the target's last."""
        self.source = source
        self.identity = identity
        self.states = states
        self.device = device
        self.pointwise = pointwise
        config, loader = source.config, FrozenLoader(source, device, pointwise.dtype)
        names = config.names.embedding, head_name(config, source.weights())
        tables = {name: loader.matrix({name: config.vocab_size}, config.hidden_size).weight for name in set(names)}
        self.embedding, head = (tables[name] for name in names)
        # Centring leaves the softmax unchanged, and keeps the logits small enough for bf16.
        self.head_mean = head.mean(0)
        self.head = head - self.head_mean
        self.norm = load_final_norm(loader)
        counts = _counts(entries, config.vocab_size)
        self.by_frequency = counts.argsort(descending=True, stable=True).to(device)
        """All token ids, the most frequent first. Ties go to lower ids, which tokenizers give to commoner tokens."""
        self.draft_vocab: list[int] = self.by_frequency[:_DRAFT_VOCAB_SIZE].tolist()
        self.unseen = (counts == 0).nonzero()[:, 0]

    def states_at(self, states: torch.Tensor, layers: Sequence[int]) -> torch.Tensor:
        """Selects layers from the hidden states of a batch, and returns [..., len(layers) * hidden]."""
        if list(layers) == (held := self.states.layers):
            return states
        return torch.cat([states.chunk(len(held), -1)[held.index(each)] for each in layers], -1)

    def gentle_norm(self) -> torch.Tensor:
        """Returns the target's final norm weight, scaled so that a random hidden state's logits have `_SPREAD`."""
        rows = self.head[self.by_frequency[:COMMON]].float() * self.norm.weight
        return torch.as_tensor(self.norm.weight * _SPREAD / rows.var(0).sum().sqrt())


def _counts(entries: Sequence[Entry], vocabulary: int) -> torch.Tensor:
    """Scores each token id by the samples that hold it: 1 for each prompt and 3 for each reply."""
    counts = np.zeros(vocabulary, np.int64)
    for entry in entries:
        tokens = entry.tokens().numpy()
        counts[tokens[: entry.reply_start]] += 1  # An index that is repeated counts once.
        counts[tokens[entry.reply_start :]] += 3
    return torch.from_numpy(counts)
