"""Runs the small model over transcripts. Its positions differ from the target's, so it has a page pool of its own."""

import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import numpy as np

from foredraft.drafters.base import Budget
from foredraft.drafters.small.translating.transcript import Transcript
from foredraft.drafters.small.window import WindowCache
from foredraft.ops.arrays import Floats
from foredraft.ops.rows import Rows

Path = tuple[int, ...]


@dataclass(eq=False)
class Branches:
    """The continuations of a transcript's settled tokens that have been computed in this step, as a trie of paths."""

    transcript: Transcript
    slots: dict[Path, Path] = field(default_factory=lambda: {(): ()})
    """For each path, the cache slots of its tokens."""
    logits: dict[Path, Floats] = field(default_factory=dict)
    """For some of the paths, the logits [drafter's vocabulary] after them."""


class TranscriptRunner(WindowCache):
    def prefill(self, transcript: Transcript, length: int) -> None:
        """Compute settled tokens until the first `length` are in the KV cache, if there is room for them."""
        table = transcript.table
        while table.num_computed_tokens < length and self.reserve(transcript, length, ()):
            start, rows = table.num_computed_tokens, Rows()
            end = min(length, start + self.decoder.cache.prefill_rows)
            rows.add_sequence(table.pages, transcript.tokens[start:end], start)
            self.decoder.run(rows)
            self.mark_computed(transcript, end)

    def read(self, wanted: Mapping[Branches, list[Path]], budget: Budget, busy: Collection[Transcript]) -> None:
        """Find the logits after these paths in one pass. A sequence for which there is no room gets none.

        The pages of the `busy` transcripts are not taken to make room.
        """
        rows, outputs = Rows(), []
        for branches, paths in wanted.items():
            transcript, paths = branches.transcript, [path for path in paths if path not in branches.logits]
            length = len(transcript.tokens)
            if paths and self.reserve(transcript, length + len(branches.slots) + sum(map(len, paths)), busy):
                self.prefill(transcript, length - self.decoder.cache.prefill_rows // len(wanted))
                _add_rows(rows, branches, paths)
                outputs += [(branches, path) for path in paths]
        if not outputs:
            return
        started = time.perf_counter()
        logits = np.asarray(self.decoder.run(rows))
        budget.charge(len(rows), time.perf_counter() - started)
        for (branches, path), row in zip(outputs, logits, strict=True):
            branches.logits[path] = row
            self.mark_computed(branches.transcript, len(branches.transcript.tokens))


def _add_rows(rows: Rows, branches: Branches, paths: list[Path]) -> None:
    """Add one sequence: its uncached settled tokens, and whatever rows are needed for logits after each path."""
    tokens, table, slots = branches.transcript.tokens, branches.transcript.table, branches.slots
    start = min(table.num_computed_tokens, len(tokens) - (() in paths))
    rows.add_sequence(table.pages, tokens[start:], start)
    row_of: dict[Path, int] = {(): len(rows) - 1}
    for path in paths:
        for prefix in (path[:end] for end in range(1, len(path) + 1)):
            if prefix not in slots or (prefix == path and path not in row_of):
                slots.setdefault(prefix, (*slots[prefix[:-1]], len(tokens) + len(slots) - 1))
                rows.add_node(prefix[-1], len(tokens), slots[prefix])
                row_of[prefix] = len(rows) - 1
        rows.outputs.append(row_of[path])
