"""Computes the target's hidden states again for each batch, with the engine's own prefill."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch

from foredraft.cache.table import pages_for
from foredraft.ops.row_arrays import RowArrays, padded_lists
from foredraft.ops.rows import PAGE_SIZE
from foredraft.runtime.footprint import Planned
from foredraft.train.data.states import Text
from foredraft.train.sizing import PREFILL_BYTES

_MOST_GPU_ROWS = 8192  # Even a small model's pass of so many rows takes a GPU longer than its launches take the host.
_WORKING_WIDTHS = 12  # A layer's intermediate values are about this many times as wide as the hidden state.


class RecomputedStates:
    """Each text is prefilled whole, in one pass. Nothing outlasts a pass, so all passes use the same few pages."""

    def __init__(self, target: Planned, layers: Sequence[int], longest: int, device: torch.device) -> None:
        """No text will have more than `longest` tokens. The target's back end should not capture graphs."""
        self.layers = list(layers)
        self._device = device
        spec, backend = target.spec, target.backend
        self._width = len(layers) * spec.hidden_size
        # Activations are fp32, and the states are held twice while they are put side by side.
        row_bytes = 4 * (2 * self._width + _WORKING_WIDTHS * spec.hidden_size)
        fitting = PREFILL_BYTES // (backend.page_bytes(spec.cache) + PAGE_SIZE * row_bytes)
        useful = pages_for(_MOST_GPU_ROWS if backend.accelerated else backend.prefill_rows)
        self._pages = max(pages_for(longest), min(useful, fitting))
        self._decoder = target.decoder(self._pages, self.layers)

    def prepare(self, texts: Sequence[Text]) -> Callable[[], torch.Tensor]:
        passes = list(map(_causal_rows, self._passes(texts)))
        sizes = [len(rows.tokens) for rows in passes]

        def run() -> torch.Tensor:
            states = torch.empty(sum(sizes), self._width, dtype=torch.bfloat16, device=self._device)
            for rows, part in zip(passes, states.split(sizes), strict=True):
                self._launch(rows, part)
            return states

        return run

    def _launch(self, rows: RowArrays, out: torch.Tensor) -> None:
        def prefill(uploaded: RowArrays) -> tuple[()]:
            out.copy_(torch.as_tensor(self._decoder.forward(uploaded)[1]))
            return ()

        self._decoder.backend.launch(prefill, rows, capture=False)

    def _passes(self, texts: Sequence[Text]) -> Iterator[Sequence[Text]]:
        """Cuts the texts into runs that fit the KV cache."""
        first, used = 0, 0
        for index, (_, length) in enumerate(texts):
            if used + pages_for(length) > self._pages:
                yield texts[first:index]
                first, used = index, 0
            used += pages_for(length)
        yield texts[first:]


def _causal_rows(texts: Sequence[Text]) -> RowArrays:
    """Returns the rows that prefill these texts into consecutive pages. None of them asks for logits."""
    lengths = np.array([length for _, length in texts])
    pages = np.array([pages_for(length) for _, length in texts])
    positions = np.concatenate(list(map(np.arange, lengths)))
    return RowArrays(
        tokens=np.concatenate([entry.tokens()[:length].numpy() for entry, length in texts]),
        positions=positions,
        sequences=np.repeat(np.arange(len(texts)), lengths),
        slots=positions,
        prefixes=positions + 1,
        ancestor_slots=np.zeros((len(positions), 0), np.int64),
        tables=padded_lists([range(end - own, end) for own, end in zip(pages, pages.cumsum(), strict=True)], 0),
        outputs=np.zeros(0, np.int64),
        most_rows=int(lengths.max()),
    )
