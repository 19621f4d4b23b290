"""SMC-SD with a guard: particles are reweighted only where they have found enough of the target's probability.

A round is walked position by position. The particles' tokens there are weighted by the target's probabilities, and the
round goes on with the particles of the one that is drawn. If those tokens together hold less than `guard` of the
probability, the target's own token is taken instead, and the round ends unless some particle drafted it.

Both models use the request's Gumbel noise, as under exact decoding. The reply is therefore that of plain decoding up
to the first place where a draft token replaces the target's own draw.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from foredraft.engine.smc.drafter import Choice, ParticleNode, SMCDraft
from foredraft.engine.smc.request import SMCRequest
from foredraft.ops.protocol import Floats
from foredraft.results import SMCResult
from foredraft.sampling.sampler import Sampler

_INVERSE_TEMPERATURE = 0.5  # This turns the drafter's noisy logits into its belief about the target's draw.


def apportion(probs: Sequence[float], count: int) -> list[int]:
    """Give each of `count` particles an index of `probs`, in proportion to those, by Sainte-Laguë's method."""
    shares, chosen = [0] * len(probs), []
    for _ in range(count):
        chosen.append(index := max(range(len(probs)), key=lambda each: probs[each] / (2 * shares[each] + 1)))
        shares[index] += 1
    return chosen


class GuardedDraft(SMCDraft):
    def _choose(self, sampler: Sampler, logits: Floats, particles: Sequence[int]) -> dict[int, Choice]:
        """Draw tokens without replacement, and spread the particles over them. Unsure positions get more tokens."""
        tokens, probs = sampler.guess(logits, (), len(particles), _INVERSE_TEMPERATURE)
        chosen = apportion(probs, len(particles)) if tokens else []
        return {particle: Choice(tokens[index]) for particle, index in zip(particles, chosen, strict=False)}


class GuardedRequest(SMCRequest):
    """Every round ends with one particle, which replaces all, so each round's tokens are committed at once."""

    _draft_type = GuardedDraft
    _replaced = 0

    def _advance(self, proposal: SMCDraft | None) -> None:
        children: dict[ParticleNode | None, dict[int, ParticleNode]] = defaultdict(dict)
        for child in proposal.nodes if proposal else ():
            children[child.parent][child.token] = child
        node = self.trie.root
        while not node.finish:
            token = self._draw(node, drafted := children[node])
            if token not in drafted:
                self._fallbacks += bool(drafted)
                node = self._add_bonus(node, token)
                break
            self._score(node := drafted[token])
        self.particles = [node] * len(self.particles)

    def _draw(self, node: ParticleNode, drafted: Mapping[int, ParticleNode]) -> int:
        """The token after `node`: the target's own draw, or else a draft token if those cover enough probability."""
        assert node.sampler
        assert self._smc.guard
        token = node.sampler.draw(self._logits[node])
        if token in drafted or not drafted or self._smc.guard == 1:
            return token
        logprobs = {each: self._distribution(node).logprob(each) for each in drafted}
        if sum(map(math.exp, logprobs.values())) < self._smc.guard:
            return token
        self._replaced += 1
        return node.sampler.draw_among(logprobs)

    def _report(self) -> SMCResult:
        report = super()._report()
        survivor = replace(report.particles[0], weight=1.0)
        return replace(
            report, particles=[survivor], effective_sample_size=1.0, resampling_rate=1.0, replaced=self._replaced
        )
