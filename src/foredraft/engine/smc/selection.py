"""The end of a round, on the host and for the whole batch: stops, weights, resampling, and the final tokens."""

from collections.abc import Sequence

import numpy as np

from foredraft.accept.smc import Populations, total
from foredraft.engine.request import logprobs_at
from foredraft.engine.smc.grid import COMMITTED, Grid
from foredraft.engine.smc.request import Particles, SMCRequest
from foredraft.engine.smc.scoring import Outcome
from foredraft.ops.arrays import Array, Arrays
from foredraft.results import SMCResult

_NUMPY = Arrays()


class Selection:
    def __init__(self, requests: Sequence[SMCRequest], grid: Grid, particles: Particles, outcome: Outcome) -> None:
        count = len(requests)  # The rest is padding.
        self._requests = requests
        self._grid = grid = Grid._make(each if each is None else each[:count] for each in grid)
        self._particles = Particles._make(each[:count] for each in particles)
        self._populations = Populations(
            particles.log_weights[:count], grid.widths, np.array([request.banked for request in requests])
        )
        self._reports: dict[int, SMCResult] = {}
        self._extend(outcome)
        self._select()

    def compact(self) -> tuple[Array, Array, Array]:
        """Renumber the slots that some particle holds. Returns the request, old slot and new slot of each move."""
        grid, slots = self._grid, self._particles.slots
        each, is_held = np.arange(len(slots))[:, None, None], np.zeros((len(slots), slots.max() + 2), np.bool_)
        is_held[each, slots] = slots >= 0
        new, old = is_held.cumsum(1) - 1, np.arange(is_held.shape[1])
        slots[:] = np.where(slots >= 0, new[each, slots], -1)
        requests, moved = (is_held & (new < old) & (old < grid.own_slots(_NUMPY, grid.depths)[:, :1])).nonzero()
        return requests, moved, new[requests, moved]

    def commit(self) -> None:
        particles, populations = self._particles._replace(log_weights=self._populations.log_weights), self._populations
        columns = self._shared(), self._lengths().max(1), self._drafted, self._deepest, populations.banked
        for index, (shared, length, drafted, depth, banked) in enumerate(
            zip(*(c.tolist() for c in columns), strict=True)
        ):
            if not (request := self._requests[index]).done:
                place = index, slice(request.smc.particles), slice(length)
                own, request.banked = Particles._make(each[place[: each.ndim]] for each in particles), banked
                request.end_round(own, shared - COMMITTED, drafted, depth, self._reports.get(index))

    def _extend(self, outcome: Outcome) -> None:
        """Reweight each particle by its draft tokens up to its first stop, and add those and the bonus token to it."""
        grid, particles, populations, count = self._grid, self._particles, self._populations, len(self._requests)
        runs, verdict = (type(part)(*(each[:count] for each in part)) for part in outcome[:2])
        levels, has_guard = np.arange((depth := runs.logprobs.shape[2]) + 1), grid.guards > 0
        tokens, slots = (grid.run(_NUMPY, each, 1, depth + 1) for each in (runs.tokens, runs.slots))
        drafts, was_open = (tokens >= 0).sum(2), particles.reach > grid.ends[:, None]
        own_slots = grid.own_slots(_NUMPY, 0)[:, :, None] + levels * grid.widths[:, None, None]
        self._drafted, self._deepest = (slots == own_slots).sum((1, 2)), drafts.max(1)

        # The gain in log-weight is sum(power * log p - log q).
        survives = verdict.survivors
        kept = np.where(has_guard[:, None], np.minimum(drafts, verdict.kept[:, None]) * survives, drafts)
        texts, stops = particles.texts.copy(), np.zeros_like(kept)
        self._find_stop_strings(texts, np.where(levels < kept[:, :, None], tokens, -1), stops, 0 * kept)
        powers = np.array([request.smc.power for request in self._requests])[:, None, None]
        terms = np.where(stops[:, :, None] > levels[:-1], True, stops[:, :, None] == 0)
        terms = np.where(terms, powers * verdict.draft_logprobs - runs.logprobs, 0)
        dropped = populations.reweigh(np.where(survives, total(np.dstack([0 * kept, terms])), -np.inf))[:, None]
        is_alive = populations.log_weights > -np.inf
        kept, texts = np.where(stops > 0, stops, kept) * ~dropped, np.where(dropped, particles.texts, texts)
        has_bonus = is_alive & was_open & (dropped | ((stops == 0) & (runs.reach > grid.ends[:, None] + kept)))

        bonuses, stops = np.where(has_bonus, verdict.bonuses, -1), np.zeros_like(kept)
        populations.reweigh(np.where(has_bonus, verdict.bonus_gains, 0))
        self._find_stop_strings(texts, bonuses[:, :, None], stops, kept)
        parents = np.take_along_axis(runs.slots, (grid.ends[:, None] + kept)[:, :, None], 2)[:, :, 0]
        tokens[:, :, -1], slots[:, :, -1] = bonuses, grid.new_slots(_NUMPY, grid.depths, parents, bonuses)
        logprobs = np.full(tokens.shape, None)
        took_draws = (verdict.replaced & (levels[:-1] < (kept * is_alive).max(1, keepdims=True))).sum(1).tolist()
        fell_back = np.where(has_guard, (has_bonus & (drafts > kept)).any(1), dropped[:, 0]).tolist()
        for index, (request, is_stuck) in enumerate(
            zip(self._requests, (has_bonus & (bonuses < 0)).any(1), strict=True)
        ):
            request.totals.update(replaced=took_draws[index], fallbacks=int(fell_back[index]))
            if is_stuck and not request.done:
                request.fail(request.sampler.dead_end())
            if own := logprobs_at(outcome.logprobs, request, tokens[index].ravel().tolist(), index * tokens[0].size):
                logprobs[index].flat = own

        new = *where, level = ((levels < kept[:, :, None]) | ((levels == depth) & has_bonus[:, :, None])).nonzero()
        place = *where, grid.ends[where[0]] + 1 + np.minimum(level, kept[tuple(where)])
        values = tokens[new], slots[new], (level + 1) % (depth + 1), logprobs[new]
        for columns, own in zip(particles, values, strict=False):
            columns[place] = own
        particles.tokens[~is_alive] = particles.slots[~is_alive] = -1
        goes_on = grid.goes_on(bonuses, 0) & (kept + 1 < grid.rooms[:, None]) & (stops == 0)
        particles.reach[:], particles.texts[:] = np.maximum(self._lengths() - ~goes_on, 0), texts

    def _find_stop_strings(self, texts: Array, tokens: Array, stops: Array, before: Array) -> None:
        """Extend `texts` by `tokens`, which follow so many others of the round. `stops` gets where each has ended."""
        for index, request in enumerate(self._requests):
            for particle, line in enumerate(tokens[index].tolist() if request.params.stop else ()):
                if own := [token for token in line if token >= 0]:
                    at = index, particle
                    texts[at], count, reason = request.follow(texts[at], own, request.lag + before[at])
                    stops[at] = count if reason else 0

    def _select(self) -> None:
        """Resample if the weights are uneven, collapse if the particles have disagreed for too long, and draw the reply
        once all have finished."""
        requests, populations, widths = self._requests, self._populations, self._grid.widths
        thresholds, max_lags = np.array([(each.smc.threshold, each.smc.max_lag) for each in requests]).T
        sizes, is_open = populations.effective_sizes, self._is_open()
        last_one_left = (thresholds > 0) & (sizes == 1) & (widths > 1)  # A low threshold would miss this.
        uneven = is_open & ((sizes < thresholds * widths) | last_one_left)
        self._resample(uneven, "resample")
        lagging = is_open & (self._lengths().max(1) - self._shared() > max_lags)
        self._resample(lagging, "collapse")
        for request, *own in zip(requests, sizes.tolist(), uneven.tolist(), lagging.tolist(), strict=True):
            request.totals.update(sizes=own[0] * bool(request.rounds), resamples=int(own[1]), collapses=int(own[2]))
        finished = ~self._is_open()
        if finished.any():
            weights, normalisers = populations.weights, populations.log_normalisers.tolist()
            for index in finished.nonzero()[0].tolist():
                report = requests[index].report(self._particles.tokens[index], weights[index], normalisers[index])
                self._reports[index] = report
            self._resample(finished, "choice")

    def _resample(self, wanted: Array, purpose: str) -> None:
        """A fork is a gather of the ancestors' tokens and slots."""
        if wanted.any():
            pairs = zip(self._requests, wanted, strict=True)
            uniforms = np.array([request.uniform(purpose, purpose == "choice") if own else 0 for request, own in pairs])
            ancestors = self._populations.resample(wanted, uniforms, to_one=purpose != "resample")
            each = np.arange(len(wanted))[:, None]
            self._particles = Particles._make(values[each, ancestors] for values in self._particles)

    def _lengths(self) -> Array:
        return (self._particles.slots >= 0).sum(2)

    def _is_open(self) -> Array:
        """Whether each request has an unfinished particle."""
        reach = self._particles.reach
        return ((reach > 0) & (reach == self._lengths())).any(1)

    def _shared(self) -> Array:
        """In how many columns all the particles that have any weight agree."""
        slots = self._particles.slots
        highest = slots.max(1, keepdims=True)
        return (((slots == highest) | (slots[:, :, :1] < 0)) & (highest >= 0)).all(1).sum(1)
