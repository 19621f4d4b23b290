"""The end of a round, on the host and for the whole batch: stops, weights, resampling, and the final tokens."""

from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from foredraft.accept.smc import Populations, total
from foredraft.engine.request import logprobs_at
from foredraft.engine.smc.drafter import Runs
from foredraft.engine.smc.grid import COMMITTED, Grid
from foredraft.engine.smc.request import Particles, SMCRequest
from foredraft.engine.smc.scoring import Outcome, Verdict
from foredraft.ops.arrays import HOST, Array
from foredraft.results import SMCResult

_Nest = TypeVar("_Nest", Grid, Particles, Runs, Verdict)


class RoundEnd:
    """Its arrays leave out a GPU's padding of the batch."""

    def __init__(self, requests: Sequence[SMCRequest], grid: Grid, particles: Particles, outcome: Outcome) -> None:
        count = len(requests)
        grid, particles = _first(grid, count), _first(particles, count)
        runs, verdict = _first(outcome.runs, count), _first(outcome.verdict, count)
        self._requests, self._particles, self._reports = requests, particles, dict[int, SMCResult]()
        self._populations = Populations(particles.log_weights, grid.widths, np.array([r.banked for r in requests]))
        grid = grid._replace(tokens=runs.tokens, slots=runs.slots, reach=runs.reach)
        is_draft = grid.distinct_drafts(HOST)
        self._drafted, self._deepest = is_draft.sum((1, 2)).tolist(), is_draft.any(1).sum(1).tolist()
        self._bonus_logprobs: Array = np.full(grid.reach.shape, None)
        for index, request in enumerate(requests):
            if request.params.logprobs is not None:
                self._note_logprobs(index, grid, verdict, outcome)
        self._add_bonuses(self._keep_drafts(grid, verdict, runs.logprobs), verdict)
        self._select(grid.widths)

    def compact(self) -> tuple[Array, Array, Array]:
        """Renumber the slots that some particle holds. Returns the request, old slot and new slot of each move."""
        slots = self._particles.slots
        each, (is_held, is_cached) = (
            np.arange(len(slots))[:, None, None],
            np.zeros((2, len(slots), slots.max() + 2), int),
        )
        is_held[each, slots] = 1  # The last column takes the padding.
        is_cached[each, np.where(slots[:, :, 1:] >= 0, slots[:, :, :-1], -1)] = 1
        new = is_held.cumsum(1) - 1
        slots[:] = np.where(slots >= 0, new[each, slots], -1)
        requests, old = (is_cached & (new < np.arange(new.shape[1])))[:, :-1].nonzero()
        return requests, old, new[requests, old]

    def commit(self) -> None:
        particles = self._particles._replace(log_weights=self._populations.log_weights)
        spans = zip(self._shared().tolist(), self._lengths().tolist(), strict=True)
        for index, (request, (shared, length)) in enumerate(zip(self._requests, spans, strict=True)):
            if not request.done:
                place, request.banked = (
                    (index, slice(request.smc.particles), slice(length)),
                    self._populations.banked[index],
                )
                own = Particles._make([each[place[: each.ndim]] for each in particles])
                request.end_round(
                    own, shared - COMMITTED, self._drafted[index], self._deepest[index], self._reports.get(index)
                )

    def _note_logprobs(self, index: int, grid: Grid, verdict: Verdict, outcome: Outcome) -> None:
        first, depth, bonuses = grid.ends[index] + 1, verdict.replaced.shape[1], verdict.bonuses[index]
        tokens = np.column_stack([grid.tokens[index, :, first : first + depth], bonuses])
        own = logprobs_at(outcome.logprobs, self._requests[index], tokens.ravel().tolist(), index * tokens.size)
        found = np.array(own).reshape(tokens.shape)
        self._particles.logprobs[index, :, first : first + depth], self._bonus_logprobs[index] = (
            found[:, :-1],
            found[:, -1],
        )

    def _keep_drafts(self, grid: Grid, verdict: Verdict, draft_logprobs: Array) -> Grid:
        """Add sum(power * log p - log q) to each log-weight, up to the particle's first stop, and cut it there.

        If that would leave a request no weight, its drafts are dropped instead.
        """
        particles, first, has_guard = self._particles, grid.ends[:, None] + 1, grid.guards[:, None] > 0
        drafted, levels = (grid.slots >= 0).sum(2), np.arange(draft_logprobs.shape[2])
        lengths = np.where(has_guard, np.minimum(drafted, first + verdict.kept[:, None]), drafted) * verdict.survivors
        texts, stops = self._read(grid.tokens, first, lengths)
        powers = np.array([request.smc.power for request in self._requests])[:, None, None]
        gains = np.where(levels < (stops - first)[:, :, None], powers * verdict.logprobs - draft_logprobs, 0)
        dropped = self._populations.reweigh(np.where(verdict.survivors, total(gains), -np.inf))[:, None]
        lengths = np.minimum(lengths, np.where(dropped, first, stops)) * (self._populations.log_weights > -np.inf)
        reach = np.minimum(np.minimum(grid.reach, lengths), np.where(dropped, first, stops - 1))

        replaced = (verdict.replaced & (levels < lengths.max(1, keepdims=True) - first)).sum(1).tolist()
        fell_back = (
            np.where(has_guard, (reach == lengths) & (lengths > 0) & (lengths < drafted), dropped).any(1).tolist()
        )
        for request, count, is_fallback in zip(self._requests, replaced, fell_back, strict=True):
            request.totals["replaced"] += count
            request.totals["fallbacks"] += is_fallback
        is_kept = (columns := np.arange(grid.slots.shape[2])) < lengths[:, :, None]
        particles.levels[:] += np.maximum(columns - grid.ends[:, None, None], 0) * is_kept
        particles.texts[:] = np.where(dropped, particles.texts, texts)
        return grid._replace(
            tokens=np.where(is_kept, grid.tokens, -1), slots=np.where(is_kept, grid.slots, -1), reach=reach
        )

    def _add_bonuses(self, grid: Grid, verdict: Verdict) -> None:
        """Give each unfinished particle the target's own token."""
        first = (grid.ends + verdict.kept)[:, None] + 1
        is_open = (grid.reach == first) & ((grid.slots >= 0).sum(2) == first)
        for index in (is_open & (verdict.bonuses < 0)).any(1).nonzero()[0].tolist():
            if not (request := self._requests[index]).done:
                request.fail(request.sampler.dead_end())
        self._populations.reweigh(verdict.bonus_gains * is_open)
        grid = grid.extended(HOST, verdict.kept, np.where(is_open, verdict.bonuses, -1))
        texts, stops = self._read(grid.tokens, first, (first + 1) * is_open)
        requests, lines = is_open.nonzero()
        self._particles.logprobs[requests, lines, first[requests, 0]] = self._bonus_logprobs[is_open]
        reach = np.minimum(grid.reach, stops - 1)
        self._particles = self._particles._replace(tokens=grid.tokens, slots=grid.slots, reach=reach, texts=texts)

    def _read(self, tokens: Array, starts: Array, ends: Array) -> tuple[Array, Array]:
        """Look for stop strings in these columns. Returns the new texts, and each particle's length if it has stopped,
        or else more than any."""
        texts, stops = self._particles.texts.copy(), np.full(ends.shape, tokens.shape[2] + 1)
        for index, request in enumerate(self._requests):
            for line in (ends[index] > starts[index]).nonzero()[0] if request.params.stop else ():
                at, start = (index, line), int(starts[index, 0])
                own = [token for token in tokens[at][start : ends[at]].tolist() if token >= 0]
                texts[at], count, reason = request.follow(texts[at], own, start - COMMITTED)
                stops[at] = start + count if reason else stops[at]
        return texts, stops

    def _select(self, widths: Array) -> None:
        """Resample where the weights are uneven or the particles have long disagreed. Draw each finished reply."""
        requests, populations = self._requests, self._populations
        thresholds, max_lags = np.array([(each.smc.threshold, each.smc.max_lag) for each in requests]).T
        sizes, is_open = populations.effective_sizes, self._is_open()
        last_one_left = (thresholds > 0) & (sizes == 1) & (widths > 1)  # A low threshold would miss this.
        self._resample(uneven := is_open & ((sizes < thresholds * widths) | last_one_left), "resample")
        self._resample(lagging := is_open & (self._lengths() - self._shared() > max_lags), "collapse")
        for request, size, *events in zip(requests, sizes.tolist(), uneven.tolist(), lagging.tolist(), strict=True):
            for name, value in zip(
                ("sizes", "resamples", "collapses"), (size * bool(request.rounds), *events), strict=True
            ):
                request.totals[name] += value
        finished = ~self._is_open()
        for index in finished.nonzero()[0].tolist():
            weights, normaliser = populations.weights[index], float(populations.log_normalisers[index])
            self._reports[index] = requests[index].report(self._particles.tokens[index], weights, normaliser)
        self._resample(finished, "choice")

    def _resample(self, wanted: Array, purpose: str) -> None:
        """A fork is a gather of the ancestors' tokens and slots. The final choice counts as a round of its own."""
        if wanted.any():
            uniforms = [
                request.sampler.uniform(f"{purpose} {request.rounds + (purpose == 'choice')}") if own else 0
                for request, own in zip(self._requests, wanted, strict=True)
            ]
            ancestors = self._populations.resample(wanted, np.array(uniforms), to_one=purpose != "resample")
            each = np.arange(len(wanted))[:, None]
            self._particles = Particles._make([values[each, ancestors] for values in self._particles])

    def _lengths(self) -> Array:
        """The columns of each request's longest particle."""
        return (self._particles.slots >= 0).any(1).sum(1)

    def _is_open(self) -> Array:
        """Whether each request has an unfinished particle. No finished one is longer than those."""
        return self._particles.reach.max(1) == self._lengths()

    def _shared(self) -> Array:
        """In how many columns all the particles that have any weight agree."""
        slots = self._particles.slots
        highest = slots.max(1, keepdims=True)
        return (((slots == highest) | (slots[:, :, :1] < 0)) & (highest >= 0)).all(1).sum(1)


def _first(nest: _Nest, count: int) -> _Nest:
    return type(nest)(*[each if each is None else each[:count] for each in nest])
