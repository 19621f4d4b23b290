"""Gives a draft model the target's hidden states. While it rests on the host, several steps' states share one pass."""

from typing import Any

import numpy as np

from foredraft.drafters.grow.drafter import ModelDrafter
from foredraft.drafters.grow.sequences import Verified
from foredraft.ops.launch import Handle

_MOST_HELD_ROWS = 256


class Absorber:
    """A pass over one step's few rows would spend its time reading the model's weights.

    States are never dropped or reordered, so after `flush` the model is as if each had been absorbed at once.
    """

    def __init__(self, model: ModelDrafter) -> None:
        self._model = model
        self._held: list[Verified] = []

    def absorb(self, verified: Handle[Verified], *, capture: bool, may_wait: bool) -> None:
        """`may_wait` is for a step in which each sequence has only its last token's row."""
        if not (may_wait and self._model.backend.arrays.on_host):
            self.flush()
            self._model.backend.launch(self._model.absorb, verified, capture=capture)
            return
        held, own = self._held, verified.read()
        if held and (len(held) * len(own.seats) >= _MOST_HELD_ROWS or held[0].seats.tolist() != own.seats.tolist()):
            self.flush()
        self._held.append(own)

    def flush(self) -> None:
        """The model may draft only after this."""
        held, self._held = self._held, []
        if held:
            self._model.backend.launch(self._model.absorb, _joined(held))


def _joined(steps: list[Verified]) -> Verified:
    """Consecutive steps that have one row for each of the same sequences, as one step."""
    rows, seats = steps[-1]
    names = "tokens", "positions", "sequences", "slots", "prefixes", "input_embeds"
    count = len(steps) * len(seats)
    stacked: dict[str, Any] = {name: np.stack([getattr(step.rows, name) for step in steps], 1) for name in names}
    rows = rows._replace(
        **{name: values.reshape(count, *values.shape[2:]) for name, values in stacked.items()},
        ancestor_slots=np.zeros((count, 0), np.int64),
        outputs=np.arange(len(steps) - 1, count, len(steps)),
        most_rows=len(steps),
    )
    return Verified(rows, seats)
