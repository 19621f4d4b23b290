"""A request under SMC-SD. Its particles advance in rounds, and what they all agree on is committed and streamed."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from foredraft.cache.pages import PagePool
from foredraft.cache.table import PageTable
from foredraft.engine.request import Request
from foredraft.engine.smc.drafter import ParticleDrafter
from foredraft.engine.smc.grid import COMMITTED
from foredraft.errors import ForedraftError
from foredraft.ops.arrays import Array
from foredraft.ops.rows import PAGE_SIZE
from foredraft.params import SamplingParams, SMCParams
from foredraft.results import FinishReason, Particle, SMCResult
from foredraft.text.stream import TextStream


def max_length_with_particles(smc: SMCParams, prompt_length: int, max_length: int, pool: PagePool) -> int:
    """Lower `max_length` so that the cache holds the sequence together with every particle's uncommitted tokens."""
    lag = 0 if smc.guard else smc.max_lag
    uncommitted = smc.particles * (min(lag, max_length - prompt_length) + (smc.draft_tokens or 0) + 1)
    if (room := pool.size * PAGE_SIZE - uncommitted) <= prompt_length or uncommitted > pool.spare_slots:
        raise ForedraftError(
            f"The particles may need {uncommitted} tokens of cache beside the prompt, which it does not hold; raise "
            "cache_tokens, or lower particles or max_lag."
        )
    return min(max_length, room)


class Particles(NamedTuple):
    """One request's part of a `Grid`, with what only the host needs. For a batch, each array has one more axis."""

    tokens: Array
    slots: Array
    levels: Array
    """Each token's place in its drafted run, counting from 1. A token that the target sampled has 0."""
    logprobs: Array
    """Each token's `TokenLogprobs`, or None."""
    reach: Array
    """[particles], as are the later fields. It is 0 for a particle whose weight is zero."""
    texts: Array
    """Each particle's `TextStream`. They are kept up only to find stop strings."""
    log_weights: Array

    @classmethod
    def empty(cls, *shape: int) -> "Particles":
        columns, each = (np.full(shape, fill) for fill in (-1, -1, 0, None)), shape[:-1]
        return cls(*columns, np.full(each, 0), np.full(each, None), np.full(each, -np.inf))  # type: ignore[call-arg]


class SMCRequest(Request):
    """Its first round ends the prefill, and has no draft tokens."""

    def __init__(self, drafter: ParticleDrafter, prompt: list[int], params: SamplingParams, **rest: Any) -> None:
        super().__init__(prompt, params, **rest)
        assert params.smc
        self.drafter, self.smc, self.depth = drafter, params.smc, params.smc.draft_tokens or 0
        self.particles = own = Particles.empty(params.smc.particles, COMMITTED)
        own.tokens[:], own.slots[:], own.reach[:] = [0, *prompt][-COMMITTED:], range(COMMITTED), COMMITTED
        own.texts[:], own.log_weights[:] = self._text.fork(), 0
        self.held = 0
        """How many slots the particles' own tokens take. Those follow the committed ones without a gap."""
        self.computed = self.draft_computed = 0
        """Up to which position the particles are in the target's and in the drafter's cache."""
        self.rounds = 0
        self.banked = 0.0
        """Its entry of `Populations.banked`."""
        self.totals: Counter[str] = Counter()
        """Sums over the rounds, for the `SMCResult`."""

    @property
    def lag(self) -> int:
        """How many tokens an unfinished particle has beyond the committed ones."""
        return int(self.particles.tokens.shape[1]) - COMMITTED

    @property
    def is_decoding(self) -> bool:
        return self.num_pending_tokens == 1

    @property
    def runs_ahead(self) -> bool:
        return False

    @property
    def slots(self) -> int:
        """This includes room for a round in which no two particles draft the same token."""
        return len(self.tokens) + self.held + self.smc.particles * (self.depth + 1)

    @property
    def fixed_draft_rows(self) -> int:
        pending = min(self.smc.particles, 1 + self.held) if self.computed else 1 + self.held
        return pending + self.smc.particles * self.depth

    @property
    def next_depth(self) -> int:
        """How many tokens each particle can draft in the next round."""
        fitting = min(self.remaining, self.drafter.model.context_limit - len(self.tokens)) - self.lag
        return max(0, min(self.depth, fitting)) if self.rounds else 0

    def start(self, table: PageTable, seat: int) -> None:
        super().start(table, seat)
        self.computed = self.draft_computed = 0

    def follow(self, text: TextStream, tokens: Sequence[int], lag: int) -> tuple[TextStream, int, FinishReason | None]:
        """Continue the text of a particle with `lag` tokens. Returns it, how many tokens it took, and why it ended."""
        text = text.fork()
        for count, token in enumerate(tokens, 1):
            if reason := self._ending(token, text, len(self.tokens) + lag + count):
                return text, count, reason
        return text, len(tokens), None

    def report(self, tokens: Array, weights: Array, log_normaliser: float) -> SMCResult:
        """The result, from the finished particles' `tokens`."""
        committed, particles, totals = self.tokens[self._stats.prompt_tokens :], [], self.totals
        for columns, weight in zip(tokens[:, COMMITTED:], weights.tolist(), strict=True):
            own = columns[columns >= 0].tolist()
            text, _, reason = self.follow(self._text, own, 0)
            if reason:
                whole = self._text.released + text.released
                particles.append(Particle(text=whole, token_ids=committed + own, finish_reason=reason, weight=weight))
        result = SMCResult(
            particles=particles,
            log_normaliser=log_normaliser,
            effective_sample_size=totals["sizes"] / self.rounds if self.rounds else float(self.smc.particles),
            resampling_rate=totals["resamples"] / max(1, self.rounds),
            collapses=totals["collapses"],
            fallbacks=totals["fallbacks"],
        )
        if not self.smc.guard:
            return result
        alone = {"log_normaliser": 0.0, "effective_sample_size": 1.0, "resampling_rate": 1.0}
        return replace(result, replaced=totals["replaced"], **alone)  # type: ignore[arg-type]

    def end_round(self, particles: Particles, shared: int, drafted: int, depth: int, report: SMCResult | None) -> None:
        """Commit the `shared` tokens, which all the particles have. Every later particle descends from these."""
        runs, first = [], particles.reach.argmax()
        self._count(drafted, depth, 0)
        columns = (each[first, COMMITTED : COMMITTED + shared].tolist() for each in particles[:4])
        for from_draft, entries in groupby(zip(*columns, strict=True), lambda entry: entry[2] > 0):
            run, _, levels, records = map(list, zip(*entries, strict=True))
            runs.append(self._append(run, None if self.params.logprobs is None else records, from_draft=from_draft))
            for level in filter(None, levels):
                self._stats.accepted += 1
                self._stats.accepted_by_position[level - 1] += 1
        self._stats.tokens_per_step = max(0, self.generated - 1) / max(1, self._stats.steps)
        tokens, slots, levels, logprobs = (each[:, shared:] for each in particles[:4])
        slots, reach = np.maximum(slots - shared, -1), np.maximum(particles.reach - shared, 0)
        self.particles = Particles(tokens, slots, levels, logprobs, reach, particles.texts, particles.log_weights)
        self.rounds, self.held = self.rounds + 1, int(slots.max()) + 1 - COMMITTED
        self.computed = len(self.tokens) + self.lag - 1
        self.draft_computed = min(self.draft_computed, self.computed)
        self.table.num_computed_tokens = last = len(self.tokens) - 1
        for table in (self.table, self.context.table) if depth else ():
            table.num_draft_computed_tokens = min(self.draft_computed, last)
        self._send(runs, report)
