"""SMC-SD's drafting: the small model samples a run of tokens for every particle of every request, a pass a token.

Particles that have the same tokens are at the same link of a trie, and so share its row in each model's pass.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from foredraft.drafters.base import Budget, Context
from foredraft.drafters.draft import Draft
from foredraft.drafters.small_model import DraftModelRunner
from foredraft.ops.protocol import Floats
from foredraft.ops.rows import Rows
from foredraft.results import FinishReason, TokenLogprobs
from foredraft.sampling.sampler import Sampler
from foredraft.text.stream import TextStream


@dataclass(eq=False, slots=True)
class ParticleNode:
    """A token that some particles have, with all that follows from the text up to it."""

    token: int
    parent: "ParticleNode | None"
    slots: tuple[int, ...]
    """Of the uncommitted tokens down to this one. The root, which is the last committed token, has none."""
    sampler: Sampler | None = None
    """For the next token. None if there can be no next token."""
    depth: int = 0
    """Its place in the run that was drafted, from 1. The target's own tokens have 0."""
    draft_logprob: float = 0.0
    read: bool = False
    draft_read: bool = False
    """Whether its keys and values are in the target's cache, and in the drafter's."""
    text: TextStream | None = None
    """From when the target has scored it."""
    logprobs: TokenLogprobs | None = None
    finish: FinishReason | None = None

    def lineage(self, after: "ParticleNode | None" = None) -> list["ParticleNode"]:
        """The links down to this one, without the root or `after` and what precedes that."""
        links, link = [], self
        while link is not after and link.parent:
            links.append(link)
            link = link.parent
        return links[::-1]


def add_links(
    rows: Rows, links: Sequence[ParticleNode], length: int, wanted: Collection[ParticleNode]
) -> list[ParticleNode]:
    """Add rows to the latest sequence, which has `length` committed tokens. Returns the links that will get logits."""
    for link in links:
        rows.add_node(link.token, length if link.slots else length - 1, link.slots or (length - 1,))
        if link in wanted:
            rows.want_logits()
    return [link for link in links if link in wanted]


class SMCDraft(Draft):
    """One round's drafts for one request. The drafter only adds links of its own, so it may be given up on."""

    def __init__(
        self,
        ends: Mapping[int, ParticleNode],
        unread: list[ParticleNode],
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
        """Where each unfinished particle has got to."""
        self.links: list[ParticleNode] = []
        """The new ones, in the order of their slots."""
        self.unread = unread
        self.read: list[ParticleNode] = []
        self._first_slot = first_slot
        self._room = room
        self._stop_tokens = stop_tokens
        self._round = round_number

    def extend(self, logits: Mapping[ParticleNode, Floats], depth: int) -> None:
        """Sample one more token for each particle whose end has logits. The new links are then the unread ones."""
        # Truncating would leave tokens that the target allows with no chance of being drafted.
        chances = {end: end.sampler.distribution(z, truncated=False) for end, z in logits.items() if end.sampler}
        children: dict[tuple[ParticleNode, int], ParticleNode] = {}
        for particle, end in self.ends.items():
            if not end.sampler or (distribution := chances.get(end)) is None:
                continue
            token = end.sampler.pick(distribution, f"draft {self._round} {particle}")
            if (end, token) not in children:
                slots = (*end.slots, self._first_slot + len(self.links))
                last = token in self._stop_tokens or len(slots) == self._room
                sampler = None if last else end.sampler.after(token)
                children[end, token] = ParticleNode(token, end, slots, sampler, depth, distribution.logprob(token))
                self.links.append(children[end, token])
            self.ends[particle] = children[end, token]
        self.read += self.unread
        self.unread = [link for link in children.values() if link.sampler]


class ParticleDrafter:
    def __init__(self, model: DraftModelRunner) -> None:
        self.model = model

    def propose(self, proposals: Mapping[Context, SMCDraft], budget: Budget) -> None:
        """A run's last token is read with the next round's first, so a run of K takes K passes."""
        for depth in range(1, 1 + max(proposal.max_depth for proposal in proposals.values())):
            rows, asked = Rows(), {}
            for context, proposal in proposals.items():
                length, ends = len(context.tokens), set(proposal.ends.values())
                reach = length + max(len(end.slots) for end in ends)
                if depth > proposal.max_depth or not proposal.unread or reach >= self.model.context_limit:
                    continue
                self.model.begin(rows, context, length - 1, len(proposals))
                asked[context] = add_links(rows, proposal.unread, length, ends)
            if not asked:
                return
            logits = iter(np.asarray(self.model.run(rows, budget)))
            for context, links in asked.items():
                context.table.num_draft_computed_tokens = len(context.tokens) - 1
                proposals[context].extend({link: next(logits) for link in links}, depth)
