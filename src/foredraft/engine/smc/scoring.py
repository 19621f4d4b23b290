"""A round's share of the target's pass. It turns the logits into the few numbers that the host needs."""

import math
from typing import NamedTuple

from foredraft.engine.smc.drafter import Runs
from foredraft.engine.smc.grid import Grid, Size
from foredraft.engine.verify import Layout, States
from foredraft.models.decoder import Decoder
from foredraft.ops.arrays import Array, Arrays
from foredraft.sampling.protocol import BatchSampler, Distributions, Logprobs


class Verdict(NamedTuple):
    """What the target says of the runs. Stop strings are not known yet."""

    survivors: Array
    """[requests, particles]: False for those that a guard has dropped."""
    logprobs: Array
    """[requests, particles, depth]: log p of each draft token in the paper's form, and otherwise 0."""
    kept: Array
    """[requests]: after how many draft tokens the bonus token comes."""
    bonuses: Array
    """[requests, particles]: the target's own token, or -1."""
    bonus_gains: Array
    """What that token adds to the log-weight."""
    replaced: Array
    """[requests, depth]: where a guard took a draft token in place of the target's draw."""


class Outcome(NamedTuple):
    runs: Runs
    verdict: Verdict
    logprobs: Logprobs | None
    """For each particle's draft tokens, and then for its bonus token."""


class RoundShare(NamedTuple):
    grid: Grid
    sampler: BatchSampler
    starts: Array
    """The target's cache lacks the columns from these on."""
    powers: Array | None
    """[requests, 1], or None if all are 1."""
    keys: Array | None
    """[requests, particles, 2]: for a bonus token before and after the run. None if every request has a guard."""
    guarded: bool
    has_logprobs: bool
    depth: int
    size: Size

    def lay_out(self, target: Decoder, drafted: Runs | None) -> Layout:
        xp, grid, depth = target.backend.arrays, self.grid, self.depth
        runs = drafted or Runs(grid.tokens, grid.slots, grid.reach, xp.full((*grid.reach.shape, depth), 0.0))
        grid = grid._replace(tokens=runs.tokens, slots=runs.slots, reach=runs.reach)
        rows, paths, places = grid.lay_out(xp, self.starts, self.size)

        def accept(logits: Array, states: States | None) -> tuple[Outcome, None]:
            after, tokens = grid.run(xp, places, 0, depth + 1), grid.run(xp, grid.tokens, 1, depth)
            distributions, has_guard = self.sampler.distributions(logits, paths), grid.guards[:, None, None] > 0
            verdicts = [walk(xp, grid, distributions, xp.where(has_guard, after, -1), tokens)] if self.guarded else []
            if self.keys is not None:
                verdicts.append(self._weigh(xp, grid, distributions, xp.where(has_guard, -1, after), tokens))
            verdict = verdicts[0]
            if verdicts[1:]:
                pairs = zip(*verdicts, strict=True)
                verdict = Verdict(*(xp.where(has_guard.reshape(-1, *[1] * (a.ndim - 1)), a, b) for a, b in pairs))
            if not self.has_logprobs:
                return Outcome(runs, verdict, None), None

            is_kept = verdict.survivors[:, :, None] & (~has_guard | (xp.arange(depth) < verdict.kept[:, None, None]))
            scored = xp.concat([xp.where(is_kept, tokens, -1), verdict.bonuses[:, :, None]], 2).reshape(-1)
            parents = xp.concat([after[:, :, :depth], after[xp.arange(len(after)), :, verdict.kept][:, :, None]], 2)
            owners = xp.arange(len(scored)) // (len(scored) // len(after))
            return Outcome(runs, verdict, self.sampler.logprobs(logits, parents.reshape(-1), owners, scored)), None

        return Layout(rows, grid.origins + grid.free_slots + grid.depths * grid.widths, accept, whole_trees=False)

    def _weigh(self, xp: Arrays, grid: Grid, distributions: Distributions, after: Array, tokens: Array) -> Verdict:
        """The paper's form. If the drafts would leave no particle any weight, the bonus token takes their place."""
        assert self.keys is not None
        parents = xp.where(xp.arange(self.depth) < grid.depths[:, None, None], after[:, :, :-1], -1)
        is_alive, parts = grid.reach > 0, [xp.full((*grid.reach.shape, 0), 0.0)]
        # The host goes level by level, and so skips the rows after a token that is ruled out.
        for levels in [slice(level, level + 1) for level in range(self.depth)] if xp.on_host else [slice(None)]:
            rows = xp.where(is_alive[:, :, None], parents[:, :, levels], -1)
            parts.append(xp.where(rows >= 0, distributions.logprob(rows, tokens[:, :, levels]), 0.0))
            is_alive = is_alive & (parts[-1] > -math.inf).all(2)
        logprobs = xp.concat(parts, 2)
        kept = grid.depths * is_alive.any(1)
        is_early = kept[:, None] == 0
        rows = xp.where(is_alive | is_early, after[xp.arange(len(kept)), :, kept], -1)
        bonuses = distributions.draw(rows, xp.where(is_early, self.keys[:, :, 0], self.keys[:, :, 1]), self.powers)
        gains = xp.full(rows.shape, 0.0) if self.powers is None else distributions.log_power_sum(rows, self.powers)
        return Verdict(
            xp.full(rows.shape, True), logprobs, kept, bonuses, gains, xp.full((len(kept), self.depth), False)
        )


def walk(xp: Arrays, grid: Grid, distributions: Distributions, after: Array, tokens: Array) -> Verdict:
    """SMC-SD with a guard, which leaves one particle. `after` has the rows that predict `tokens`, and one more.

    At each position the target draws with the noise of exact decoding. If no particle has that token, but the
    particles' tokens hold at least `guard` of the probability, one of those is drawn instead. The walk goes on with
    the particles that have the token, and ends if there are none.
    """
    count, _, depth = tokens.shape
    distinct = xp.where(grid.run(xp, grid.distinct_drafts(xp), 1, depth), tokens, -1)
    on_path, kept, bonuses = after[:, :, 0] >= 0, xp.full((count,), 0), xp.full((count,), -1)
    replaced = xp.full((count, depth), False)
    for level in range(depth + 1):
        rows = xp.where(kept == level, xp.max(xp.where(on_path, after[:, :, level], -1), 1), -1)
        if xp.on_host and rows.max() < 0:
            break
        drawn = distributions.draw(rows)
        if level < depth:
            own = tokens[:, :, level]
            drafts = xp.where(on_path, distinct[:, :, level], -1)
            missed = xp.where((drafts == drawn[:, None]).any(1) | (grid.guards == 1), -1, rows)
            covered = xp.exp(distributions.logprob(missed[:, None], drafts)).sum(1) >= grid.guards
            replaced[:, level] = covered = covered & (missed >= 0)
            drawn = xp.where(covered, distributions.draw_among(xp.where(covered, rows, -1), drafts), drawn)
            matches = on_path & (own == drawn[:, None]) & (own >= 0)
            on_path, kept = xp.where(matches.any(1)[:, None], matches, on_path), kept + matches.any(1)
        bonuses = xp.where(kept == level, drawn, bonuses)
    survives = on_path & (on_path.cumsum(1) == 1)
    bonuses = xp.where(survives, bonuses[:, None], -1)
    return Verdict(survives, xp.full(tokens.shape, 0.0), kept, bonuses, xp.full(survives.shape, 0.0), replaced)
