"""Describes running requests to a launch. What changes little from step to step is kept by seat."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from foredraft.cache.table import pages_for
from foredraft.drafters.grow.sequences import LatestTokens, Sequences
from foredraft.engine.request import Request
from foredraft.models.decoder import Decoder
from foredraft.ops.row_arrays import padded_lists, replay_room, table_width
from foredraft.ops.rows import PAGE_SIZE

_PADDING = (0, 1, 0, PAGE_SIZE, 0, 0)


class Seats:
    def __init__(self, target: Decoder, count: int, latest: LatestTokens | None) -> None:
        """`latest` is given if the host may run a step ahead."""
        self.latest = latest
        self._target = target
        self._pages = np.zeros((count, 0), np.int64)
        # For each seat, the list that its row of `_pages` copies, and how many of those pages can no longer change.
        self._copied: list[tuple[list[int], int]] = [([], 0)] * count

    def sequences(self, requests: Sequence[Request], max_depths: Sequence[int] = ()) -> Sequences:
        """The decoding requests, padded as the target's back end wants. Their slots must have been reserved."""
        backend, transient = self._target.backend, self._target.cache.transient
        padding = backend.padded(len(requests)) - len(requests)
        columns = [
            (each.seat, len(each.tokens), each.tokens[-1], len(each.table.pages) * PAGE_SIZE, depth, each.in_flight)
            for each, depth in zip(requests, max_depths or [0] * len(requests), strict=True)
        ]
        seats, lengths, last_tokens, capacities, *rest = np.array(columns + [_PADDING] * padding).T
        width = table_width(backend.arrays, max(capacities.tolist()) // PAGE_SIZE)
        transient_tables = None
        if transient:
            transient.lend(
                {page for each in requests for page in each.table.pages[(len(each.tokens) - 1) // PAGE_SIZE :]}
            )
            translated = [transient.translate(each.table.pages) for each in requests]
            transient_tables = padded_lists(translated + [[]] * padding, 0, width)
        max_depths, in_flight = rest
        tables = self._tables(requests, width)[seats, :width]
        sequences = Sequences(
            seats, lengths, last_tokens, capacities, max_depths, in_flight, tables, transient_tables, self.latest
        )
        if not (transient and transient.size.states):
            return sequences
        states = np.array([transient.start_state(each.table.pages) for each in requests] + [(0, 0)] * padding)
        replayed = int((lengths + in_flight - 1 - states[:, 0]).max())
        return sequences._replace(states=states[:, None], most_replayed=replay_room(replayed))

    def _tables(self, requests: Sequence[Request], width: int) -> NDArray[np.int64]:
        """Copy only the pages that have changed, so that a step's cost does not grow with the context."""
        if width > self._pages.shape[1]:
            self._pages = np.pad(self._pages, ((0, 0), (0, width)))
        for request in requests:
            pages, (copied, settled) = request.table.pages, self._copied[request.seat]
            if pages is not copied or len(pages) > settled:
                start = settled if pages is copied else 0
                self._pages[request.seat, start : len(pages)] = pages[start:]
                self._copied[request.seat] = pages, pages_for(len(request.tokens))
        return self._pages
