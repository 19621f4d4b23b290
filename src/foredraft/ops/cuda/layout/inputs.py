"""The static buffers from which a pass reads its rows."""

from collections.abc import Hashable, Mapping
from itertools import accumulate
from typing import Any

import numpy as np
import torch

from foredraft.ops.cuda.layout.sections import Section, Tokens
from foredraft.ops.logits import Floats

Plans = Mapping[Section, Any]


def sizes_of(plans: Plans) -> Hashable:
    """Plans of equal sizes fit the same `Inputs`."""
    return tuple(getattr(field, "shape", field) for plan in plans.values() for field in plan)


class Inputs:
    """The device's copy of some plans. They share one buffer, so that they take one upload."""

    def __init__(self, plans: Plans, device: torch.device) -> None:
        # Triton would compile a kernel again for a pointer that is not aligned to 16 bytes.
        *self._starts, end = accumulate((array.size + -array.size % 4 for array in _arrays(plans)), initial=0)
        self._buffer, starts = torch.zeros(end, dtype=torch.int32, device=device), iter(self._starts)

        def view(field: Any) -> Any:
            return field if isinstance(field, int) else self._buffer[next(starts) :][: field.size].view(field.shape)

        self.plans: Plans = {section: plan._make(map(view, plan)) for section, plan in plans.items()}
        self.embeds: torch.Tensor | None = None
        """`Rows.input_embeds`. Rows of padding keep zeros, or the values of an earlier pass."""

    def upload(self, plans: Plans, embeds: Floats | None) -> None:
        whole = np.zeros(len(self._buffer), np.int32)
        for start, array in zip(self._starts, _arrays(plans), strict=True):
            whole[start : start + array.size] = array.ravel()
        self._buffer.copy_(torch.from_numpy(whole), non_blocking=True)
        if embeds is not None:
            if self.embeds is None:
                self.embeds = torch.zeros(len(plans[Tokens()].tokens), embeds.shape[1], device=self._buffer.device)
            self.embeds[: len(embeds)].copy_(torch.from_numpy(embeds), non_blocking=True)


def _arrays(plans: Plans) -> list[Any]:
    return [field for plan in plans.values() for field in plan if not isinstance(field, int)]
