"""SMC-SD's drafting: the small model samples a run of tokens for every particle, with one pass for each token.

Particles that have the same tokens are at the same node of a trie, and so share its row in each model's pass.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from foredraft.drafters.base import Budget, Context, Drafter
from foredraft.drafters.draft import Draft
from foredraft.drafters.small.runner import DraftModelRunner
from foredraft.ops.protocol import Floats
from foredraft.ops.rows import Rows
from foredraft.results import FinishReason, TokenLogprobs
from foredraft.sampling.sampler import Sampler
from foredraft.text.stream import TextStream


@dataclass(eq=False, slots=True)
class ParticleNode:
    """A token that one or more particles share, with the sampler and the text as they stand after it."""

    token: int
    parent: "ParticleNode | None"
    slots: tuple[int, ...]
    """The cache slots of the uncommitted tokens down to this one. The root, the last committed token, has none."""
    sampler: Sampler | None = None
    """The sampler for the next token, or None if no token can follow this one."""
    depth: int = 0
    """Its position in its drafted run, counting from 1. A token that the target sampled has 0."""
    draft_logprob: float = 0.0
    computed: bool = False
    """Whether its keys and values are in the target's KV cache."""
    draft_computed: bool = False
    """Whether its keys and values are in the drafter's KV cache."""
    text: TextStream | None = None
    """The text up to this token. It is set once the target has scored the token."""
    logprobs: TokenLogprobs | None = None
    finish: FinishReason | None = None

    def lineage(self, after: "ParticleNode | None" = None) -> list["ParticleNode"]:
        """The path down to this node, starting below `after`, or else below the root."""
        nodes, node = [], self
        while node is not after and node.parent:
            nodes.append(node)
            node = node.parent
        return nodes[::-1]


class Choice(NamedTuple):
    """One particle's next draft token."""

    token: int
    logprob: float = 0.0
    """Its log-probability under the drafter, if the particle's weight needs that."""


def add_nodes(
    rows: Rows, nodes: Sequence[ParticleNode], length: int, wanted: Collection[ParticleNode]
) -> list[ParticleNode]:
    """Add the nodes to the last sequence of `rows`, which has `length` committed tokens.

    Returns those of them that are `wanted`, in the order in which the pass will give their logits.
    """
    for node in nodes:
        rows.add_node(node.token, length, node.slots)
        if node in wanted:
            rows.want_logits()
    return [node for node in nodes if node in wanted]


class SMCDraft(Draft):
    """One round's draft tokens for one request. The drafter changes no existing node, so a round can be abandoned."""

    def __init__(
        self,
        ends: Mapping[int, ParticleNode],
        pending: list[ParticleNode],
        *,
        first_slot: int,
        depth: int,
        room: int,
        stop_tokens: Collection[int],
        round_number: int,
    ) -> None:
        """`room` is how many more tokens the reply may have than are committed."""
        super().__init__(depth, 0)
        self.ends = dict(ends)
        """The last node of each unfinished particle, by the particle's index."""
        self.nodes: list[ParticleNode] = []
        """The nodes drafted in this round, in the order of their cache slots."""
        self.pending = pending
        """The nodes that the drafter's next pass must compute."""
        self.computed: list[ParticleNode] = []
        self._first_slot = first_slot
        self._room = room
        self._stop_tokens = stop_tokens
        self._round = round_number

    def extend(self, logits: Mapping[ParticleNode, Floats], depth: int) -> None:
        """Sample one more token for each particle whose end has logits. The new nodes become the pending ones."""
        groups: dict[ParticleNode, list[int]] = defaultdict(list)
        for particle, end in self.ends.items():
            groups[end].append(particle)
        choices: dict[int, Choice] = {}
        for end, row in logits.items():
            choices |= self._choose(end.sampler, row, groups[end]) if end.sampler else {}

        children: dict[tuple[ParticleNode, int], ParticleNode] = {}
        for particle, (token, logprob) in sorted(choices.items()):
            end = self.ends[particle]
            if (end, token) not in children:
                assert end.sampler
                slots = (*end.slots, self._first_slot + len(self.nodes))
                last = token in self._stop_tokens or len(slots) == self._room
                sampler = None if last else end.sampler.after(token)
                children[end, token] = ParticleNode(token, end, slots, sampler, depth, logprob)
                self.nodes.append(children[end, token])
            self.ends[particle] = children[end, token]
        self.computed += self.pending
        self.pending = [node for node in children.values() if node.sampler]

    def _choose(self, sampler: Sampler, logits: Floats, particles: Sequence[int]) -> dict[int, Choice]:
        """Sample the next token of each of these particles, which have the same text, independently."""
        # Truncating would leave tokens that the target allows with no probability of being drafted.
        if (distribution := sampler.distribution(logits, truncated=False)) is None:
            return {}
        tokens = {particle: sampler.pick(distribution, f"draft {self._round} {particle}") for particle in particles}
        return {particle: Choice(token, distribution.logprob(token)) for particle, token in tokens.items()}


class ParticleDrafter(Drafter):
    """Drafts for all the SMC-SD requests of a batch together."""

    def __init__(self, model: DraftModelRunner) -> None:
        self.model = model

    def propose(self, drafts: dict[Context, Draft], budget: Budget) -> None:
        """A run's last token is computed in the next round's first pass, so a run of K tokens takes K passes."""
        proposals = {context: draft for context, draft in drafts.items() if isinstance(draft, SMCDraft)}
        for depth in range(1, 1 + max(proposal.max_depth for proposal in proposals.values())):
            rows, asked = Rows(), {}
            for context, proposal in proposals.items():
                length, ends = len(context.tokens), set(proposal.ends.values())
                reach = length + max(len(end.slots) for end in ends)
                if depth > proposal.max_depth or not proposal.pending or reach >= self.model.context_limit:
                    continue
                self.model.begin(rows, context, length - 1, len(proposals))
                asked[context] = add_nodes(rows, proposal.pending, length, ends)
            if not asked:
                return
            logits = iter(np.asarray(self.model.run(rows, budget)))
            for context, nodes in asked.items():
                context.table.num_draft_computed_tokens = len(context.tokens) - 1
                proposals[context].extend({node: next(logits) for node in nodes}, depth)
