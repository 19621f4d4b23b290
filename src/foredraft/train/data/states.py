"""The target's hidden states for a batch of texts, and the sources that read them from the corpus."""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch

from foredraft.train.data.corpus import Entry

Text = tuple[Entry, int]
"""The first so many tokens of an entry: at most `entry.length - 1`, since the target never runs on the last."""


class TargetStates(Protocol):
    """A source of the hidden states after some of the target's layers."""

    layers: list[int]

    def prepare(self, texts: Sequence[Text]) -> Callable[[], torch.Tensor]:
        """Does the host's work for these texts, which is safe in a loader thread that runs a few steps ahead.

        The result is called on the main thread. It queues the device's work without waiting for it, and returns bf16
        [sum of lengths, len(layers) * hidden] on the training device.
        """


class StoredStates:
    """Reads the hidden states from the shards, which hold those of exactly these layers."""

    def __init__(self, layers: Sequence[int], device: torch.device) -> None:
        self.layers = list(layers)
        self._device = device

    def prepare(self, texts: Sequence[Text]) -> Callable[[], torch.Tensor]:
        states = torch.cat([entry.states(length) for entry, length in texts])
        if self._device.type == "cuda":
            with torch.cuda.device(self._device):  # A new thread would otherwise start a context on the first GPU.
                states = states.pin_memory()
        return lambda: states.to(self._device, non_blocking=True)


class PartlyStoredStates:
    """Reads the hidden states that the shards have, and takes the others from a source with the same layers."""

    def __init__(self, stored: TargetStates, others: TargetStates) -> None:
        self.layers = stored.layers
        self._sources = {True: stored, False: others}

    def prepare(self, texts: Sequence[Text]) -> Callable[[], torch.Tensor]:
        kinds = [entry.shard.has_states for entry, _ in texts]
        groups = {kind: [text for text, own in zip(texts, kinds, strict=True) if own == kind] for kind in set(kinds)}
        prepared = {kind: self._sources[kind].prepare(group) for kind, group in groups.items()}

        def run() -> torch.Tensor:
            parts = {kind: iter(prepared[kind]().split([length for _, length in groups[kind]])) for kind in groups}
            return torch.cat([next(parts[kind]) for kind in kinds])

        return run
