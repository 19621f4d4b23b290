"""A request under SMC-SD. Its particles advance in rounds, and what they all agree on is committed and streamed."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import takewhile
from typing import Any

import numpy as np

from foredraft.accept.smc import Population
from foredraft.cache.pages import PageTable
from foredraft.drafters.draft import Draft
from foredraft.drafters.particles import ParticleNode, SMCDraft, add_links
from foredraft.engine.request import Emitted, Request
from foredraft.engine.smc.trie import ParticleTrie
from foredraft.errors import ForedraftError
from foredraft.ops.logits import Logits
from foredraft.ops.protocol import Floats
from foredraft.ops.rows import Rows
from foredraft.params import SamplingParams
from foredraft.results import Particle, SMCResult
from foredraft.sampling.distribution import Distribution

Move = Callable[[Sequence[int], Sequence[int], int], None]
"""See `Decoder.move`."""


class SMCRequest(Request):
    def __init__(self, prompt: list[int], params: SamplingParams, **rest: Any) -> None:
        super().__init__(prompt, params, **rest)
        assert params.smc
        assert params.smc.draft_tokens
        self._smc, self._depth = params.smc, params.smc.draft_tokens
        self.tails = ParticleTrie(ParticleNode(prompt[-1], None, (), self.sampler.fork(), text=self._text.fork()))
        self.particles: list[ParticleNode | None] = [self.tails.root] * params.smc.particles
        """Where each ends. One with no weight holds nothing."""
        self._population = Population(params.smc.particles)
        self._rounds = 0  # the first, which reads the prompt, has no drafts
        self._proposal: SMCDraft | None = None
        self._scored: list[ParticleNode] = []
        self._logits: dict[ParticleNode, Floats] = {}
        self._distributions: dict[ParticleNode, Distribution] = {}
        self._effective_sizes: list[float] = []
        self._resamples = self._collapses = self._fallbacks = 0

    @property
    def replying(self) -> bool:
        return self._rounds > 0 and self.unread == 1

    @property
    def slots(self) -> int:
        """With room for a round in which no two particles agree."""
        pending = len(self._proposal.links) if self._proposal else 0
        return len(self.tokens) + len(self.tails.links) - pending + len(self.particles) * (self._depth + 1)

    @property
    def round_rows(self) -> int:
        return len(self.tails.unread(by_drafter=False)) + len(self.particles) * self._depth

    def start(self, table: PageTable) -> None:
        super().start(table)
        self._proposal = None
        self.tails.settle(list(filter(None, self.particles)), len(self.tokens))  # frees a round that was broken off
        self.tails.forget(target_too=True)

    def proposal(self) -> SMCDraft:
        """For the drafter to fill."""
        return SMCDraft(
            self._unfinished(),
            self.tails.unread(by_drafter=True),
            first_slot=len(self.tokens) + len(self.tails.links),
            depth=self._depth,
            room=self.remaining,
            stop_tokens=self._stop_tokens,
            round_number=self._rounds,
        )

    def adopt(self, draft: Draft) -> int:
        """Returns the rows that the round needs. Without its drafts, each particle gets only the target's token."""
        if isinstance(draft, SMCDraft):
            self._proposal = draft
            self.tails.links += draft.links
            for link in draft.read:
                link.draft_read = True
        else:
            self.tails.forget(target_too=False)
        return len(self.tails.unread(by_drafter=False))

    def add_rows(self, rows: Rows, count: int) -> None:
        """For a pass that may read `count` of the committed tokens. The last of those is the root of the tails."""
        start, length = self.table.num_computed_tokens, len(self.tokens)
        has_round = self.replying or (not self._rounds and start + count == length)
        self.table.num_computed_tokens = min(start + count, length - 1)
        rows.add_sequence(self.table.pages, self.tokens[start : self.table.num_computed_tokens], start)
        if has_round:
            unread = self.tails.unread(by_drafter=False)
            wanted = {*self._unfinished().values(), *(self._proposal.links if self._proposal else ())}
            self._scored = add_links(rows, unread, length, wanted)
            for link in unread:
                link.read = True

    def advance(self, logits: Logits, move_target: Move, move_drafter: Move) -> None:
        """Finish the round, given the logits that `add_rows` asked for."""
        proposal, self._proposal = self._proposal, None
        self._logits = dict(zip(self._scored, np.asarray(logits), strict=True))
        try:
            self._extend(proposal.ends if proposal else {})
            self._select()
            drafted = proposal.links if proposal else []
            self._count(len(drafted), max((link.depth for link in drafted), default=0), 0)
            self._rounds += 1
            self._commit(move_target, move_drafter)
        except ForedraftError as error:
            self.fail(error)
        except BaseException:  # half a round cannot be taken back
            self.fail(ForedraftError("The step was interrupted in the middle of this request's round; send it again."))
            raise
        finally:
            self._logits, self._distributions = {}, {}

    def _unfinished(self) -> dict[int, ParticleNode]:
        return {particle: end for particle, end in enumerate(self.particles) if end and not end.finish}

    def _extend(self, drafted: Mapping[int, ParticleNode]) -> None:
        """Weigh each particle's drafts, and add the target's token. If no weight would be left, drop the drafts."""
        starts, increments = self._unfinished(), [0.0] * len(self.particles)
        ends = {}
        for particle, start in starts.items():
            ends[particle], increments[particle] = self._weigh(start, drafted.get(particle, start))
        if not self._population.reweigh(increments):
            ends, self._fallbacks = starts, self._fallbacks + 1

        power, increments = self._smc.power, [0.0] * len(self.particles)
        bonuses: dict[tuple[ParticleNode, int], ParticleNode] = {}
        for particle, end in ends.items():
            if self._population.log_weights[particle] == -math.inf:
                self.particles[particle] = None
            elif end.finish:
                self.particles[particle] = end
            else:
                assert end.sampler
                distribution = self._distribution(end)
                stream = "all" if not self._rounds and power == 1 else particle  # so that the first token is final
                token = end.sampler.pick(distribution, f"bonus {self._rounds} {stream}", power)
                if (end, token) not in bonuses:
                    bonuses[end, token] = self._add_bonus(end, token)
                self.particles[particle] = bonuses[end, token]
                increments[particle] = distribution.log_power_sum(power)
        self._population.reweigh(increments)

    def _weigh(self, start: ParticleNode, end: ParticleNode) -> tuple[ParticleNode, float]:
        """A particle's end after its drafts, which is at the first stop among them, and its gain in log-weight."""
        gain = 0.0
        for link in end.lineage(after=start):
            assert link.parent
            gain += self._smc.power * self._distribution(link.parent).logprob(link.token) - link.draft_logprob
            if gain == -math.inf or self._score(link):
                return link, gain
        return end, gain

    def _distribution(self, link: ParticleNode) -> Distribution:
        """The target's after a link, under all of the request's settings."""
        if link not in self._distributions:
            assert link.sampler
            if (distribution := link.sampler.distribution(self._logits[link])) is None:
                raise link.sampler.dead_end()
            self._distributions[link] = distribution
        return self._distributions[link]

    def _add_bonus(self, end: ParticleNode, token: int) -> ParticleNode:
        assert end.sampler
        link = ParticleNode(token, end, (*end.slots, len(self.tokens) + len(self.tails.links)))
        self.tails.links.append(link)
        if not self._score(link):
            link.sampler = end.sampler.after(token)
        return link

    def _score(self, link: ParticleNode) -> bool:
        """Returns whether the link ends its particles."""
        if link.text is None:
            assert link.parent
            assert link.parent.text
            link.text = link.parent.text.fork()
            link.finish = self._ending(link.token, link.text, len(self.tokens) + len(link.slots))
            if self.params.logprobs is not None:
                link.logprobs = self.sampler.logprobs(self._logits[link.parent], link.token, self.params.logprobs)
        return link.finish is not None

    def _select(self) -> None:
        """Resample if the weights are uneven, and collapse if the particles have disagreed for too long."""
        population = self._population
        if self._rounds:
            self._effective_sizes.append(population.effective_size)
        if not self._unfinished():
            return
        size, threshold = population.effective_size, self._smc.threshold
        last_one_left = threshold > 0 and size == 1 < len(self.particles)  # which a low threshold would never notice
        if size < threshold * len(self.particles) or last_one_left:
            self.particles = [self.particles[ancestor] for ancestor in population.resample(self._uniform("resample"))]
            self._resamples += 1
        ends = list(filter(None, self.particles))
        if (longest := max(len(end.slots) for end in ends)) > self._smc.max_lag:
            counts = self.tails.holders(ends)
            if longest - sum(counts[link] == len(ends) for link in self.tails.links) > self._smc.max_lag:
                self.particles = [self.particles[each] for each in population.collapse(self._uniform("collapse"))]
                self._collapses += 1

    def _commit(self, move_target: Move, move_drafter: Move) -> None:
        """Every future particle descends from a present one, so what all of these have is final."""
        ends, report = self.particles, None
        if not self._unfinished():
            report, ends = self._report(), [self.particles[self._population.draw(self._uniform("choice"))]]
        table, length, root = self.table, len(self.tokens), self.tails.root
        final, slots = self.tails.settle(list(filter(None, ends)), length)
        move_target(table.pages, slots, length)
        table.num_computed_tokens += len(final)
        if root.draft_read:
            move_drafter(table.pages, slots, length)
            table.num_draft_computed_tokens += len(list(takewhile(lambda link: link.draft_read, [root, *final][:-1])))

        emitted, reason = [], None
        for link in final:
            reason = self._append(link.token)
            emitted.append(Emitted(link.depth > 0, link.token, self._text.take(), link.logprobs))
            if link.depth:
                self._stats.accepted += 1
                self._stats.accepted_by_position[link.depth - 1] += 1
        self._stats.tokens_per_step = max(0, self.generated - 1) / max(1, self._stats.steps)
        self._send(emitted, reason, report)
        self.done |= reason is not None

    def _report(self) -> SMCResult:
        committed, particles = self.tokens[self._stats.prompt_tokens :], []
        for end, weight in zip(self.particles, self._population.weights, strict=True):
            if end:
                assert end.finish
                links = end.lineage()
                text = self._text.released + "".join(link.text.released for link in links if link.text)
                token_ids = committed + [link.token for link in links]
                particles.append(Particle(text=text, token_ids=token_ids, finish_reason=end.finish, weight=weight))
        sizes = self._effective_sizes or [float(len(self.particles))]
        return SMCResult(
            particles=particles,
            log_normaliser=self._population.log_normaliser,
            effective_sample_size=sum(sizes) / len(sizes),
            resampling_rate=self._resamples / len(sizes),
            collapses=self._collapses,
            fallbacks=self._fallbacks,
        )

    def _uniform(self, purpose: str) -> float:
        return self.sampler.uniform(f"{purpose} {self._rounds}")
