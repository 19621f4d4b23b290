"""The part of a step that is one round of SMC-SD for all its requests: a draft launch, rows in the pass, one move."""

from collections.abc import Callable, Sequence

import numpy as np

from foredraft.drafters.grow.sequences import Sequences
from foredraft.drafters.small.recurrence import NO_RECURRENCE
from foredraft.engine.smc.drafter import Runs
from foredraft.engine.smc.grid import COMMITTED, Grid, Size
from foredraft.engine.smc.request import Particles, SMCRequest
from foredraft.engine.smc.round_end import RoundEnd
from foredraft.engine.smc.scoring import Outcome, RoundShare
from foredraft.engine.verify import Part
from foredraft.errors import ForedraftError
from foredraft.models.decoder import Decoder
from foredraft.ops.arrays import Array, rounded_up
from foredraft.ops.launch import Handle
from foredraft.ops.protocol import Backend
from foredraft.ops.row_arrays import padded_lists
from foredraft.sampling.batch import batch_sampler
from foredraft.sampling.protocol import BatchSampler

_LEAST_LAG = 16  # A GPU has room for no lag or for at least this one, so that few graphs serve all rounds.


class Round(Part):
    """It changes no request before `commit`, so it can be abandoned."""

    requests: Sequence[SMCRequest]

    def __init__(self, target: Decoder, requests: Sequence[SMCRequest], sequences: Sequences) -> None:
        xp, padding = target.backend.arrays, sequences.count - len(requests)
        self.requests, self.size = requests, sequences.count
        self.drafting = [request for request in requests if request.next_depth]
        self.can_capture = not any(request.sampler.grammar for request in requests)
        self.is_last = True
        """Whether no other part's rows follow its own."""
        self._target, self._drafter = target, requests[0].drafter
        self._tables = [request.table for request in requests]
        self._depth = max((each.next_depth if xp.on_host else each.depth for each in self.drafting), default=0)
        self._guarded = any(request.smc.guard for request in requests)

        lag, widest = max(each.lag for each in requests), max(each.smc.particles for each in requests)
        lag = lag if xp.on_host or not lag else max(_LEAST_LAG, rounded_up(xp, lag))
        self._particles = Particles.empty(self.size, widest, COMMITTED + lag + self._depth + 1)
        for index, request in enumerate(requests):
            for batch, own in zip(self._particles, request.particles, strict=True):
                batch[(index, *map(slice, own.shape))] = own
        numbers = [(each.lag, each.held, each.smc.particles, each.next_depth, each.remaining) for each in requests]
        lags, held, widths, depths, remaining = np.array(numbers + [(0,) * 5] * padding).T
        stop_tokens = [list(request.stop_tokens) for request in requests] + [[]] * padding
        self._grid = Grid(
            tokens=self._particles.tokens,
            slots=self._particles.slots,
            reach=self._particles.reach,
            origins=sequences.lengths - COMMITTED,
            ends=COMMITTED - 1 + lags,
            free_slots=COMMITTED + held,
            widths=widths,
            depths=depths,
            rooms=remaining - lags,
            stop_tokens=padded_lists(stop_tokens, -1, rounded_up(xp, max(map(len, stop_tokens)))),
            guards=self._column(lambda request: request.smc.guard or 0.0),
            tables=sequences.tables,
            transient_tables=sequences.transient_tables,
        )
        self._starts = np.maximum(self._column(lambda request: request.computed) - self._grid.origins, COMMITTED - 1)
        self._draft_computed = self._column(lambda request: request.draft_computed)
        self._recurrence = NO_RECURRENCE

    def serves(self, requests: Sequence[SMCRequest]) -> bool:
        """Whether it is for just these requests, none of which has been preempted since."""
        pairs = zip(self.requests, self._tables, strict=True)
        return set(requests) == set(self.requests) and all(request.table is table for request, table in pairs)

    def draft(self) -> Handle[Runs]:
        """Launch the drafter. The requests in `drafting` must have been shown to it."""
        drafter, grid, depth = self._drafter, self._grid, self._depth
        starts = self._prepare_drafter()
        widths = grid.widths * (grid.depths > 0)
        first = self._size(self._pending(starts, COMMITTED) * (widths > 0), widths)
        sizes = first, *[self._size(widths, widths)] * (depth - 1)
        keys = self._keys(depth, lambda each, particle, level: (f"draft {each.rounds} {particle}", each.lag + level))
        inputs = grid._replace(transient_tables=None), self._sampler(drafter.backend), starts, self._recurrence, keys
        return drafter.backend.launch(drafter.propose, *inputs, self._guarded, sizes, capture=self.can_capture)[0]

    def adopt(self, drafted: Handle[Runs] | None) -> int:
        """Take the drafts, and return how many rows they add. Without any, each particle gets only the bonus token."""
        grid, self.drafted = self._grid, drafted
        if drafted is None:
            self._grid = grid._replace(depths=0 * grid.depths)
            return 0
        if not self._target.backend.arrays.on_host:
            return int((grid.widths * (1 + grid.depths)).sum()) - len(self.requests)
        slots = drafted.read().slots + grid.tokens[0].size * np.arange(self.size)[:, None, None]
        columns = np.arange(slots.shape[2])
        wanted = (self._starts[:, None, None] <= columns) & (columns < drafted.read().reach[:, :, None])
        return len(np.unique(slots[wanted])) - len(self.requests)

    def share(self) -> RoundShare:
        def bonus(request: SMCRequest, particle: int, is_late: int) -> tuple[str, int]:
            is_shared = not request.rounds and request.smc.power == 1  # One first token streams at once.
            return f"bonus {request.rounds} {'all' if is_shared else particle}", request.lag + is_late * depths[request]

        grid, backend = self._grid, self._target.backend
        depths = dict(zip(self.requests, grid.depths.tolist(), strict=False))
        pending, drafts = self._pending(self._starts, 1), grid.widths * self._depth * (grid.depths > 0)
        drafts = np.minimum(drafts, grid.widths * self._column(lambda request: request.depth))
        size = self._size(pending + drafts, np.minimum(pending, grid.widths) + drafts)
        has_power = any(request.smc.power != 1 for request in self.requests)
        return RoundShare(
            grid=grid,
            sampler=self._sampler(backend),
            starts=self._starts,
            powers=self._column(lambda request: request.smc.power)[:, None] if has_power else None,
            keys=self._keys(2, bonus),
            guarded=self._guarded,
            has_logprobs=any(request.params.logprobs is not None for request in self.requests),
            depth=self._depth,
            size=size if self.is_last else size._replace(most_rows=size.rows),
        )

    def spans(self) -> list[tuple[int, int]]:
        return [(len(request.tokens), len(request.tokens)) for request in self.requests]

    def commit(self, outcome: Outcome) -> None:
        try:
            selection = RoundEnd(self.requests, self._grid, self._particles, outcome)
            self._move(*selection.compact())
            for request, depth in zip(self.requests, self._grid.depths.tolist(), strict=False):
                end = len(request.tokens) + request.lag + depth - 1  # A late drafter may still write to any slot.
                request.draft_computed = end if depth else min(request.draft_computed, len(request.tokens) - 1)
            selection.commit()
        except BaseException:  # Half a round cannot be undone.
            for request in (each for each in self.requests if not each.done):
                request.fail(
                    ForedraftError("The step was interrupted in the middle of a round; send the request again.")
                )
            raise

    def _prepare_drafter(self) -> Array:
        """Bring its cache up to the grid's first column, and return the first column that it lacks of each request."""
        model, batch = self._drafter.model, [request.context for request in self.requests]
        ends = {each.context: len(each.tokens) + each.lag + each.next_depth - 1 for each in self.drafting}
        lost = model.resume(ends)
        model.catch_up({context: len(context.tokens) - COMMITTED for context in ends})
        self._recurrence = model.recurrence([*batch, *[None] * (self.size - len(batch))], ends)
        kept = self._draft_computed * self._column(lambda request: request.context not in lost)
        cached = np.maximum(kept, self._column(lambda request: request.context.table.num_draft_computed_tokens))
        return np.clip(cached - self._grid.origins, 0, self._grid.ends)

    def _move(self, requests: Array, sources: Array, destinations: Array) -> None:
        """Close the gaps that dropped tokens have left in both models' caches."""
        grid, count = self._grid, len(requests)
        caches = [(self._target, grid.transient_tables, np.full(count, True))]
        if self.drafted:
            caches += [(self._drafter.model.decoder, self._recurrence.transient_tables, grid.depths[requests] > 0)]
        for model, transient_tables, has_run in caches if count else ():
            moves = np.full((3, count if model.backend.arrays.on_host else 1 << max(6, count.bit_length())), -1)
            origins = grid.origins[requests]
            moves[:, :count] = requests, origins + sources, np.where(has_run, origins + destinations, -1)
            model.backend.launch(model.cache.move_slots, grid.tables, transient_tables, *moves)

    def _pending(self, starts: Array, usual: int) -> Array:
        """A bound on each request's rows before its drafts, which stays the same while they take the usual columns."""
        grid = self._grid
        distinct = np.where(grid.guards > 0, 1, grid.widths)
        return np.where(grid.ends - starts < usual, usual * distinct, grid.free_slots)

    def _size(self, rows: Array, outputs: Array) -> Size:
        return Size(*(self._target.backend.padded(int(each)) for each in (rows.sum(), outputs.sum(), rows.max())))

    def _column(self, value: Callable[[SMCRequest], float]) -> Array:
        return np.array([value(request) for request in self._padded()])

    def _keys(self, count: int, describe: Callable[[SMCRequest, int, int], tuple[str, int]]) -> Array | None:
        """[requests, particles, count], from the arguments of `Sampler.own_key`. A guard needs no such keys."""
        keys = None
        for index, request in enumerate(self.requests):
            if not request.smc.guard:
                particles, key = range(request.smc.particles), request.sampler.own_key
                own = b"".join([key(*describe(request, each, place)) for each in particles for place in range(count)])
                keys = np.zeros((*self._grid.reach.shape, count), np.int64) if keys is None else keys
                keys[index, : len(particles)] = np.frombuffer(own, ">i8").reshape(-1, count)
        return keys

    def _sampler(self, backend: Backend) -> BatchSampler:
        samplers = [request.sampler for request in self._padded()]
        return batch_sampler(samplers, backend, self._target.config.vocab_size, self._depth)

    def _padded(self) -> list[SMCRequest]:
        return [*self.requests, *[self.requests[-1]] * (self.size - len(self.requests))]
