"""Chunked prefill: how many prompt tokens a step computes. The text never depends on it."""

from collections import deque

STEP_SECONDS = 0.1
"""Requests that are decoding wait for the whole step, so prompts fill it only up to this long."""
LEAST_ROWS = 64
"""However slow the machine is, prompts get so many rows. A smaller chunk would mostly wait for the weights."""


class PrefillPacer:
    """Sizes the chunks from the duration of recent steps that both decoded and prefilled.

    It takes a step's time to be proportional to its rows. Part of the time is really fixed, so the estimate errs on
    the safe side, and the chunks grow to their size within a few steps. Of the last three steps, the fastest counts,
    since a GPU's first pass of each size also compiles kernels and captures a graph.
    """

    def __init__(self, most_rows: int) -> None:
        self.most_rows = most_rows
        self._rows_per_second = deque([0.0], maxlen=3)
        self._draft_rows = 0

    def rows(self, decoding: int) -> int:
        """The prompt tokens for a step in which so many requests decode. Prompts may always have half of the rows."""
        if not decoding:
            return self.most_rows
        others = decoding + self._draft_rows
        in_time = int(min(STEP_SECONDS * max(self._rows_per_second), self.most_rows))
        in_time -= in_time % LEAST_ROWS  # A GPU pads its passes to round sizes.
        return min(max(in_time - others, others, LEAST_ROWS), self.most_rows)

    def observe(self, seconds: float, *, decoding: int, draft_rows: int, prompt_rows: int) -> None:
        """Note a whole step: its drafting, the target's pass and the commit."""
        self._draft_rows = draft_rows
        if decoding and prompt_rows and seconds > 0:
            self._rows_per_second.append((decoding + draft_rows + prompt_rows) / seconds)
