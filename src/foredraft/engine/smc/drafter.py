"""SMC-SD's drafting: the small model samples a run of tokens for every particle, with one pass for each token."""

from typing import NamedTuple

from foredraft.drafters.small.recurrence import Recurrence
from foredraft.drafters.small.runner import DraftModelRunner
from foredraft.engine.smc.grid import Grid, Size
from foredraft.ops.arrays import Array, Arrays
from foredraft.sampling.protocol import BatchSampler, Distributions

_INVERSE_TEMPERATURE = 0.5  # This turns the drafter's noisy logits into its belief about the target's draw.


class Runs(NamedTuple):
    """The fields of a `Grid` that drafting has extended."""

    tokens: Array
    slots: Array
    reach: Array
    logprobs: Array
    """[requests, particles, depth]: log q of each draft token in the paper's form, and otherwise 0."""


class ParticleDrafter:
    def __init__(self, model: DraftModelRunner) -> None:
        self.model = model
        self.backend = model.decoder.backend

    def propose(
        self,
        grid: Grid,
        sampler: BatchSampler,
        starts: Array,
        recurrence: Recurrence,
        keys: Array | None,
        guarded: bool,
        sizes: tuple[Size, ...],
    ) -> tuple[Runs]:
        """The work of a launch, with a pass of each size. The drafter's cache lacks the columns from `starts` on.

        `keys` is [requests, particles, passes], or None if every request has a guard. `guarded` says whether any has.
        """
        xp, (count, particles, width) = self.backend.arrays, grid.tokens.shape
        has_guard, logprobs = grid.guards[:, None] > 0, xp.full((count, particles, len(sizes)), 0.0)
        for level, size in enumerate(sizes):
            starts = xp.where(level < grid.depths, grid.ends + level if level else starts, width)
            rows, paths, places = grid.lay_out(xp, starts, size)
            if not len(rows.tokens):
                break
            logits, places = self.model.forward(rows, recurrence), places[xp.arange(count), :, grid.ends + level]
            tokens = xp.full(places.shape, -1)
            if guarded:
                tokens = spread(xp, sampler.distributions(logits, paths), xp.where(has_guard, places, -1))
            if keys is not None:  # Truncating would leave tokens that the target allows with no chance to be drafted.
                proposals, own = sampler.distributions(logits, paths, truncated=False), xp.where(has_guard, -1, places)
                drawn = proposals.draw(own, keys[:, :, level])
                is_new = (drawn >= 0)[:, :, None] & (xp.arange(len(sizes)) == level)
                logprobs = xp.where(is_new, proposals.logprob(own, drawn)[:, :, None], logprobs)
                tokens = xp.where(has_guard, tokens, drawn)
            grid = grid.extended(xp, level, tokens)
        return (Runs(grid.tokens, grid.slots, grid.reach, logprobs),)


def spread(xp: Arrays, distributions: Distributions, rows: Array) -> Array:
    """Under a guard, the particles that share a row are spread over its likeliest tokens by Sainte-Laguë's method.

    `rows` is [requests, particles]. The noise is the target's, and unsure positions get more different tokens.
    """
    (count, particles), own = rows.shape, xp.arange(rows.shape[1])
    tokens, probs = distributions.top_k(rows, particles, _INVERSE_TEMPERATURE)
    turns = ((rows[:, :, None] == rows[:, None]) & (own < own[:, None])).sum(2)
    order = xp.argsort(-(probs[..., None] / (2 * own + 1)).reshape(count, particles, -1))
    each = xp.arange(count)[:, None]
    return tokens[each, own, order[each, own, turns] // particles]
