"""Runs a small model over drafts as they grow. Its KV cache uses the same page ids and slots as the target's."""

import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from foredraft.drafters.base import Budget, Context
from foredraft.drafters.draft import Draft, Node
from foredraft.drafters.grow.sequences import Sequences
from foredraft.drafters.small.recurrence import NO_RECURRENCE, DraftStates, Recurrence
from foredraft.models.decoder import Decoder
from foredraft.ops.arrays import HOST, Array, Arrays, Floats, needed, rounded_up
from foredraft.ops.row_arrays import RowArrays, padded_lists, to_arrays, widened
from foredraft.ops.rows import Rows

_LONGEST_LAG = 17  # A step of the default depth leaves no more. A longer lag is prefilled in passes of its own.


@dataclass(eq=False)
class DraftState:
    """Which nodes of one draft the small model has been run on in this step."""

    context: Context
    draft: Draft
    slots: dict[Node, tuple[int, ...]] = field(default_factory=dict)
    """For each node that has been run, the cache slots of the draft tokens down to it."""

    @property
    def expanded(self) -> Collection[Node]:
        return self.slots

    @property
    def lag(self) -> int:
        """How many committed tokens are not yet in the small model's KV cache."""
        return len(self.context.tokens) - self.context.table.num_draft_computed_tokens

    @property
    def free_slots(self) -> int:
        """How many more nodes the cache has room for. The root counts as one, and uses the last token's slot."""
        return self.context.free_slots - len(self.slots)


class Backlog(NamedTuple):
    """The committed tokens before each root that are not in the small model's KV cache."""

    starts: Array
    """[requests]: the position of the first of them."""
    tokens: Array
    """[requests, width]: those that the host knows, padded with -1. The tokens that it has not read come next."""
    recurrence: Recurrence

    def before(self, xp: Arrays, sequences: Sequences, nodes: RowArrays) -> RowArrays:
        """The pass over `nodes`, with rows for these tokens ahead of each sequence's own."""
        (count, width), tokens = self.tokens.shape, self.tokens
        if not width:
            return nodes
        if sequences.unread is not None:
            places = xp.arange(width) - (tokens >= 0).sum(1)[:, None]
            unread = sequences.unread[xp.arange(count)[:, None], places % sequences.unread.shape[1]]
            tokens = xp.where(places < 0, tokens, unread)
        positions = self.starts[:, None] + xp.arange(width)
        is_real = (positions < sequences.lengths[:, None] - 1).reshape(-1)
        entries = needed(xp, is_real)
        requests = entries // width
        positions = xp.minimum(positions.reshape(-1)[entries], sequences.lengths[requests] - 1)
        order = xp.argsort(xp.concat([requests, nodes.sequences]))

        def merged(own: Array, theirs: Array) -> Array:
            return xp.concat([own, theirs])[order]

        return nodes._replace(
            tokens=merged(xp.maximum(tokens.reshape(-1)[entries], 0), nodes.tokens),
            positions=merged(positions, nodes.positions),
            sequences=merged(requests, nodes.sequences),
            slots=merged(xp.where(is_real[entries], positions, -1), nodes.slots),
            prefixes=merged(positions + 1, nodes.prefixes),
            ancestor_slots=merged(xp.full((len(entries), nodes.ancestor_slots.shape[1]), -1), nodes.ancestor_slots),
            outputs=xp.argsort(order)[len(entries) + nodes.outputs],
            most_rows=width + nodes.most_rows,
        )


class DraftModelRunner:
    """A small model whose vocabulary is the target's, however each model pads it.

    Accepted draft tokens are computed again with the next root. Those few rows cost less than moving their keys and
    values would.
    """

    def __init__(self, decoder: Decoder, target_vocabulary: int) -> None:
        self.decoder = decoder
        self.context_limit = decoder.config.max_positions
        self.target_vocabulary = target_vocabulary
        cache = decoder.cache
        self._states = cache.transient and DraftStates(cache.transient, cache.pages, decoder.backend.arrays)

    def resume(self, contexts: Collection[Context]) -> set[Context]:
        """Lower `num_draft_computed_tokens` to where any recurrent states are. Returns who lost its draft slots."""
        return self._states.resume(contexts) if self._states else set()

    def recurrence(
        self, batch: Sequence[Context | None], ends: Mapping[Context, int], *, drafts: bool = True
    ) -> Recurrence:
        """What `forward` needs for passes over a batch, in which these sequences reach so many tokens."""
        return self._states.plan(batch, ends, drafts=drafts) if self._states else NO_RECURRENCE

    def read_prompts(self, contexts: Iterable[Context], excerpts: Mapping[Context, Context] | None = None) -> None:
        """Prefill as much of each prompt as the target has, or the same share of its excerpt."""
        lengths = {}
        for context in contexts:
            read = excerpts.get(context, context) if excerpts else context
            if (length := len(read.tokens)) < self.context_limit:
                lengths[read] = min(length * context.table.num_computed_tokens // len(context.tokens), length - 1)
        self.catch_up(lengths)

    def catch_up(self, lengths: Mapping[Context, int]) -> None:
        """Prefill, in passes that the sequences share, until so many tokens of each are in the model's KV cache."""
        self.resume(lengths)
        while behind := [each for each, length in lengths.items() if each.table.num_draft_computed_tokens < length]:
            rows, ends = Rows(), {}
            for context in behind:
                if room := self.decoder.cache.prefill_rows - len(rows):
                    ends[context] = min(lengths[context], context.table.num_draft_computed_tokens + room)
                    self._add_committed(rows, context, ends[context])
            recurrence = self.recurrence(list(ends), ends, drafts=False)
            self.decoder.backend.launch(self._prefill, to_arrays(rows), recurrence, capture=False)
            for context, end in ends.items():
                context.table.num_draft_computed_tokens = end

    def backlog(self, batch: Sequence[Context], contexts: Collection[Context], size: int) -> Backlog:
        """What a first pass for these of a batch's contexts must compute before their roots. It must then be run."""
        self._shorten_lags(contexts)
        ends = {context: len(context.tokens) + context.in_flight for context in contexts}
        recurrence = self.recurrence([*batch, *[None] * (size - len(batch))], ends)
        starts, tokens, width = np.full(size, self.context_limit << 8), [()] * size, 0
        for index, context in enumerate(batch):
            if context in ends:
                table, end = context.table, ends[context]
                starts[index] = start = table.num_draft_computed_tokens
                tokens[index], width = context.tokens[start : end - 1], max(width, end - 1 - start)  # type: ignore[call-overload]
                table.num_draft_computed_tokens = end
        return Backlog(starts, padded_lists(tokens, -1, rounded_up(self.decoder.backend.arrays, width)), recurrence)

    def forward(self, rows: RowArrays, recurrence: Recurrence = NO_RECURRENCE) -> Array:
        """Run a pass as part of a launch, and return logits [outputs, the model's own vocabulary]."""
        tokens = rows.tokens * (rows.tokens < self.decoder.config.vocab_size)  # The target may pad further.
        return self.decoder.run(rows._replace(tokens=tokens, **recurrence._asdict()))

    def read(self, nodes: dict[DraftState, list[Node]], budget: Budget) -> Floats:
        """Run the nodes in one pass, and return logits [nodes, vocabulary]. A parent must come before its children."""
        self._shorten_lags([state.context for state in nodes if not state.slots])
        rows = Rows()
        for state, pending in nodes.items():
            length = len(state.context.tokens)
            self._add_committed(rows, state.context, length)
            for node in pending:
                if node.parent is None:
                    state.slots[node] = ()
                else:
                    state.slots[node] = (*state.slots[node.parent], length + len(state.slots) - 1)
                    rows.add_node(node.path[-1], length, state.slots[node])
                rows.want_logits()
        ends = {state.context: len(state.context.tokens) for state in nodes}
        recurrence, started = self.recurrence(list(ends), ends), time.perf_counter()
        logits = self.decoder.backend.launch(self._logits, to_arrays(rows), recurrence, capture=False)[0].read()
        budget.charge(len(rows), time.perf_counter() - started)
        for state in nodes:
            state.context.table.num_draft_computed_tokens = len(state.context.tokens)
        return widened(HOST, logits[:, : self.target_vocabulary], self.target_vocabulary, -np.inf)  # type: ignore[no-any-return]

    def _shorten_lags(self, contexts: Collection[Context]) -> None:
        """Leave each root to be computed, and few enough tokens before it to share a pass with the others'."""
        self.resume(contexts)
        for context in contexts:
            table, last = context.table, len(context.tokens) - (not context.in_flight)
            table.num_draft_computed_tokens = min(table.num_draft_computed_tokens, last)
        self.catch_up(
            {
                each: len(each.tokens) - 1
                for each in contexts
                if len(each.tokens) - each.table.num_draft_computed_tokens > _LONGEST_LAG
            }
        )

    def _add_committed(self, rows: Rows, context: Context, end: int) -> None:
        start = context.table.num_draft_computed_tokens
        rows.add_sequence(context.table.pages, context.tokens[start:end], start)

    def _prefill(self, rows: RowArrays, recurrence: Recurrence) -> tuple[()]:
        self.forward(rows, recurrence)
        return ()

    def _logits(self, rows: RowArrays, recurrence: Recurrence) -> tuple[Array]:
        return (self.forward(rows, recurrence),)
