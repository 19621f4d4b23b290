"""Drafts with a small model that has the target's vocabulary."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from foredraft.drafters.base import Budget, Context
from foredraft.drafters.grow.drafter import Batch, Order, StepwiseDrafter
from foredraft.drafters.grow.growth import Growth
from foredraft.drafters.grow.payoff import INVERSE_TEMPERATURE, Prices
from foredraft.drafters.grow.sequences import Sequences
from foredraft.drafters.lookup.drafter import LookupDrafter
from foredraft.drafters.small.excerpts import Excerpts
from foredraft.drafters.small.runner import Backlog, DraftModelRunner
from foredraft.ops.arrays import Array
from foredraft.ops.row_arrays import padded_lists
from foredraft.ops.tree import Candidates, Frontier


class Cuts(NamedTuple):
    """Where a batch's excerpts differ from its sequences."""

    skipped: Array
    """[requests]: how many tokens each leaves out."""
    tables: Array

    def apply(self, sequences: Sequences) -> Sequences:
        lengths, capacities = sequences.lengths - self.skipped, sequences.capacities - self.skipped
        return sequences._replace(lengths=lengths, capacities=capacities, tables=self.tables)


class TreeDrafter(StepwiseDrafter):
    """A node's children are the model's likeliest tokens after it, under the request's own sampling noise.

    A chain is the tree of width 1. The model's KV cache may lag behind the target's. With `excerpts`, it reads only
    a window of a long sequence. A reduced vocabulary, token recycling, wider trees and a drafter for the drafter would
    each gain at most 1% on a CPU.
    """

    draft_kind = "small_model"

    def __init__(
        self,
        model: DraftModelRunner,
        *,
        width: int = 1,
        lookup: LookupDrafter | None = None,
        excerpts: Excerpts | None = None,
    ) -> None:
        super().__init__(model.decoder.backend, model.target_vocabulary, width=width, lookup=lookup)
        self._model = model
        self._excerpts = excerpts
        self._cut: dict[Context, Context] = {}

    def forget(self) -> None:
        super().forget()
        if self._excerpts:
            self._excerpts.cache.pool.forget_prefixes()

    def read_prompts(self, contexts: Sequence[Context], budget: Budget) -> None:
        """Prefill along with the target if the drafts will repay that. Otherwise a prompt waits until they would."""
        with self._cutting(contexts):
            paying = (
                each for each in contexts if self.payoff.repays_prompt(each, len(self._read(each).tokens), budget)
            )
            self._model.read_prompts(paying, self._cut)

    def order(self, batch: Batch, min_path_prob: float, prices: Prices) -> Order | None:
        with self._cutting(batch.drafting):
            return super().order(batch, min_path_prob, prices)

    def lag(self, context: Context) -> int | None:
        read = self._read(context)
        self._model.resume([read])
        fits = len(read.tokens) + read.in_flight < self._model.context_limit
        return max(1, len(read.tokens) - read.table.num_draft_computed_tokens) if fits else None

    def prepare(self, batch: Batch, contexts: Sequence[Context]) -> tuple[Backlog, Cuts | None]:
        read = list(map(self._read, batch.contexts))
        backlog = self._model.backlog(read, list(map(self._read, contexts)), batch.size)
        if not self._cut:
            return backlog, None
        skipped = [len(whole.tokens) - len(part.tokens) for whole, part in zip(batch.contexts, read, strict=True)]
        tables, padding = [each.table.pages for each in read], batch.size - len(read)
        return backlog, Cuts(np.pad(skipped, (0, padding)), padded_lists([*tables, *[[0]] * padding], 0))

    def fill(self, growth: Growth, inputs: tuple[Backlog, Cuts | None]) -> None:
        backlog, cuts = inputs
        if cuts:
            growth.sequences = cuts.apply(growth.sequences)
        xp, sequences, backlogs = growth.xp, growth.sequences, [backlog]

        def predict(frontier: Frontier) -> Candidates:
            rows = growth.rows(frontier)
            rows = backlogs.pop().before(xp, sequences, rows) if backlogs else rows
            growth.charge(len(rows.tokens))
            logits = self._model.forward(rows, backlog.recurrence)
            return Candidates(*growth.top_k(logits, frontier, self.width, INVERSE_TEMPERATURE))

        growth.grow(predict, needs_parents=False, max_depths=self._model.context_limit - sequences.lengths)

    @contextmanager
    def _cutting(self, contexts: Sequence[Context]) -> Iterator[None]:
        """Within this, `_read` gives the excerpts of the long ones among these sequences."""
        self._cut = self._excerpts.of(contexts) if self._excerpts else {}
        yield
        if self._excerpts:
            self._excerpts.publish(self._cut.values())
        self._cut = {}

    def _read(self, context: Context) -> Context:
        return self._cut.get(context, context)
