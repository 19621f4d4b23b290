"""A request under SMC-SD. Its particles advance in rounds, and what they all agree on is committed and streamed."""

import math
from collections.abc import Mapping
from itertools import takewhile
from typing import Any

import numpy as np

from foredraft.accept.smc import Population
from foredraft.cache.pages import PagePool
from foredraft.cache.table import PageTable
from foredraft.drafters.draft import Draft, Node
from foredraft.engine.request import Emitted, Request
from foredraft.engine.smc.drafter import ParticleDrafter, ParticleNode, SMCDraft, add_nodes
from foredraft.engine.smc.trie import ParticleTrie
from foredraft.errors import ForedraftError
from foredraft.models.decoder import Decoder
from foredraft.ops.logits import Logits
from foredraft.ops.protocol import Floats
from foredraft.ops.rows import PAGE_SIZE, Rows
from foredraft.params import SamplingParams, SMCParams
from foredraft.results import Particle, SMCResult
from foredraft.sampling.distribution import Distribution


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


class SMCRequest(Request):
    """Each round drafts a run for every particle, reweights the particles, adds a target token, and may resample."""

    drafter: ParticleDrafter
    _draft_type = SMCDraft

    def __init__(self, drafter: ParticleDrafter, prompt: list[int], params: SamplingParams, **rest: Any) -> None:
        super().__init__(prompt, params, **rest)
        self.drafter = drafter
        assert params.smc
        assert params.smc.draft_tokens
        self._smc, self._depth = params.smc, params.smc.draft_tokens
        self.trie = ParticleTrie(ParticleNode(prompt[-1], None, (), self.sampler.fork(), text=self._text.fork()))
        self.particles: list[ParticleNode | None] = [self.trie.root] * params.smc.particles
        """The last node of each particle, or None for a particle whose weight is zero."""
        self._population = Population(params.smc.particles)
        self._rounds = 0  # The first round ends the prefill, and has no draft tokens.
        self._proposal: SMCDraft | None = None
        self._scored: list[ParticleNode] = []
        self._logits: dict[ParticleNode, Floats] = {}
        self._distributions: dict[ParticleNode, Distribution] = {}
        self._effective_sizes: list[float] = []
        self._resamples = self._collapses = self._fallbacks = 0

    @property
    def is_decoding(self) -> bool:
        return self._rounds > 0 and self.num_pending_tokens == 1

    @property
    def slots(self) -> int:
        """This includes room for a round in which no two particles draft the same token."""
        pending = len(self._proposal.nodes) if self._proposal else 0
        return len(self.tokens) + len(self.trie.nodes) - pending + len(self.particles) * (self._depth + 1)

    @property
    def fixed_draft_rows(self) -> int:
        return len(self.trie.pending(by_drafter=False)) + len(self.particles) * self._depth

    def start(self, table: PageTable) -> None:
        super().start(table)
        self._proposal = None
        self.trie.settle(list(filter(None, self.particles)), len(self.tokens))  # This frees an interrupted round.
        self.trie.forget(target_too=True)

    def new_draft(self) -> SMCDraft:
        return self._draft_type(
            self._unfinished(),
            self.trie.pending(by_drafter=True),
            first_slot=len(self.tokens) + len(self.trie.nodes),
            depth=self._depth,
            room=self.remaining,
            stop_tokens=self._stop_tokens,
            round_number=self._rounds,
        )

    def adopt(self, draft: Draft) -> int:
        """Add the drafted nodes to the trie. If drafting failed, each particle gets only the target's token."""
        if isinstance(draft, SMCDraft):
            self._proposal = draft
            self.trie.nodes += draft.nodes
            for node in draft.computed:
                node.draft_computed = True
        else:
            self.trie.forget(target_too=False)
        return len(self.trie.pending(by_drafter=False)) - 1  # The scheduler has already counted one row.

    def add_rows(self, rows: Rows, count: int) -> None:
        """Add up to `count` committed tokens, and the trie's pending nodes once those reach its root."""
        start, length = self.table.num_computed_tokens, len(self.tokens)
        has_round = self.is_decoding or (not self._rounds and start + count == length)
        self.table.num_computed_tokens = min(start + count, length - 1)
        rows.add_sequence(self.table.pages, self.tokens[start : self.table.num_computed_tokens], start)
        if has_round:
            pending = self.trie.pending(by_drafter=False)
            wanted = {*self._unfinished().values(), *(self._proposal.nodes if self._proposal else ())}
            self._scored = add_nodes(rows, pending, length, wanted)
            for node in pending:
                node.computed = True

    def accept(self, target: Decoder, draft_nodes: list[Node], logits: Logits) -> list[int]:
        """Finish the round, given the logits that `add_rows` asked for. There are no `draft_nodes` to accept."""
        proposal, self._proposal = self._proposal, None
        self._logits = dict(zip(self._scored, np.asarray(logits), strict=True))
        try:
            self._advance(proposal)
            drafted = proposal.nodes if proposal else []
            self._count(len(drafted), max((node.depth for node in drafted), default=0), 0)
            self._rounds += 1
            self._commit(target)
        except ForedraftError as error:
            self.fail(error)
        except BaseException:  # Half a round cannot be undone.
            self.fail(ForedraftError("The step was interrupted in the middle of this request's round; send it again."))
            raise
        finally:
            self._logits, self._distributions = {}, {}
        return []

    def _unfinished(self) -> dict[int, ParticleNode]:
        return {particle: end for particle, end in enumerate(self.particles) if end and not end.finish}

    def _advance(self, proposal: SMCDraft | None) -> None:
        """Move the particles past this round's tokens."""
        self._extend(proposal.ends if proposal else {})
        self._select()

    def _extend(self, drafted: Mapping[int, ParticleNode]) -> None:
        """Reweight each particle by its draft tokens and add the target's token. Drop drafts that zero every weight."""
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
                stream = "all" if not self._rounds and power == 1 else particle  # One first token streams at once.
                token = end.sampler.pick(distribution, f"bonus {self._rounds} {stream}", power)
                if (end, token) not in bonuses:
                    bonuses[end, token] = self._add_bonus(end, token)
                self.particles[particle] = bonuses[end, token]
                increments[particle] = distribution.log_power_sum(power)
        self._population.reweigh(increments)

    def _weigh(self, start: ParticleNode, end: ParticleNode) -> tuple[ParticleNode, float]:
        """A particle's last node, cut at the first stop, and its gain in log-weight: sum(power * log p - log q)."""
        gain = 0.0
        for node in end.lineage(after=start):
            assert node.parent
            gain += self._smc.power * self._distribution(node.parent).logprob(node.token) - node.draft_logprob
            if gain == -math.inf or self._score(node):
                return node, gain
        return end, gain

    def _distribution(self, node: ParticleNode) -> Distribution:
        """The target's distribution of the token after `node`, under all of the request's sampling settings."""
        if node not in self._distributions:
            assert node.sampler
            if (distribution := node.sampler.distribution(self._logits[node])) is None:
                raise node.sampler.dead_end()
            self._distributions[node] = distribution
        return self._distributions[node]

    def _add_bonus(self, end: ParticleNode, token: int) -> ParticleNode:
        assert end.sampler
        node = ParticleNode(token, end, (*end.slots, len(self.tokens) + len(self.trie.nodes)))
        self.trie.nodes.append(node)
        if not self._score(node):
            node.sampler = end.sampler.after(token)
        return node

    def _score(self, node: ParticleNode) -> bool:
        """Give the node its text and log-probabilities, and return whether it ends its particles."""
        if node.text is None:
            assert node.parent
            assert node.parent.text
            node.text = node.parent.text.fork()
            node.finish = self._ending(node.token, node.text, len(self.tokens) + len(node.slots))
            if self.params.logprobs is not None:
                node.logprobs = self.sampler.logprobs(self._logits[node.parent], node.token, self.params.logprobs)
        return node.finish is not None

    def _select(self) -> None:
        """Resample if the weights are uneven, and collapse if the particles have disagreed for too long."""
        population = self._population
        if self._rounds:
            self._effective_sizes.append(population.effective_size)
        if not self._unfinished():
            return
        size, threshold = population.effective_size, self._smc.threshold
        last_one_left = threshold > 0 and size == 1 < len(self.particles)  # A low threshold would miss this.
        if size < threshold * len(self.particles) or last_one_left:
            self.particles = [self.particles[ancestor] for ancestor in population.resample(self._uniform("resample"))]
            self._resamples += 1
        ends = list(filter(None, self.particles))
        if (longest := max(len(end.slots) for end in ends)) > self._smc.max_lag:
            counts = self.trie.holders(ends)
            if longest - sum(counts[node] == len(ends) for node in self.trie.nodes) > self._smc.max_lag:
                self.particles = [self.particles[each] for each in population.collapse(self._uniform("collapse"))]
                self._collapses += 1

    def _commit(self, target: Decoder) -> None:
        """Commit the tokens that all particles share. They are final, as every later particle descends from these."""
        ends, report = self.particles, None
        if not self._unfinished():
            report, ends = self._report(), [self.particles[self._population.draw(self._uniform("choice"))]]
        table, length, root = self.table, len(self.tokens), self.trie.root
        final, slots = self.trie.settle(list(filter(None, ends)), length)
        target.cache.commit(table.pages, slots, length)
        table.num_computed_tokens += len(final)
        if root.draft_computed:
            self.drafter.model.decoder.cache.commit(table.pages, slots, length)
            cached = takewhile(lambda node: node.draft_computed, [root, *final][:-1])
            table.num_draft_computed_tokens += len(list(cached))

        emitted, reason = [], None
        for node in final:
            reason = self._append(node.token)
            emitted.append(Emitted(node.depth > 0, node.token, self._text.take(), node.logprobs))
            if node.depth:
                self._stats.accepted += 1
                self._stats.accepted_by_position[node.depth - 1] += 1
        self._stats.tokens_per_step = max(0, self.generated - 1) / max(1, self._stats.steps)
        self._send(emitted, reason, report)
        self.done |= reason is not None

    def _report(self) -> SMCResult:
        committed, particles = self.tokens[self._stats.prompt_tokens :], []
        for end, weight in zip(self.particles, self._population.weights, strict=True):
            if end:
                assert end.finish
                nodes = end.lineage()
                text = self._text.released + "".join(node.text.released for node in nodes if node.text)
                token_ids = committed + [node.token for node in nodes]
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
