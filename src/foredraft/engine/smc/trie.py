"""Where particles keep their tokens: a trie, in the slots that follow their request's committed text.

All particles are rows of one sequence, so attention reads their common prefix once. A slot lasts for as long as some
particle holds it, and a copy of a particle costs nothing.
"""

from collections import Counter
from collections.abc import Sequence

from foredraft.drafters.particles import ParticleNode


class ParticleTrie:
    def __init__(self, root: ParticleNode) -> None:
        self.root = root
        self.links: list[ParticleNode] = []
        """In the order of their slots, which have no gaps. A parent comes before its children."""

    def unread(self, *, by_drafter: bool) -> list[ParticleNode]:
        """Nothing follows a link that ends its particles, so no model reads that."""
        everything = (self.root, *self.links)
        return [link for link in everything if link.sampler and not (link.draft_read if by_drafter else link.read)]

    def forget(self, *, target_too: bool) -> None:
        for link in (self.root, *self.links):
            link.read, link.draft_read = link.read and not target_too, False

    def holders(self, ends: Sequence[ParticleNode]) -> Counter[ParticleNode]:
        """How many of these particles have each link."""
        counts = Counter(ends)
        for link in reversed(self.links):
            if counts[link] and link.parent:
                counts[link.parent] += counts[link]
        return counts

    def settle(self, ends: Sequence[ParticleNode], length: int) -> tuple[list[ParticleNode], list[int]]:
        """Free the links that none of these particles holds, and take out those that all of them hold.

        Returns the latter, which are final, and the slots that must move into line after the `length` committed ones.
        """
        counts = self.holders(ends)
        held = [link for link in self.links if counts[link]]
        slots = [link.slots[-1] for link in held]
        final = [link for link in held if counts[link] == len(ends)]
        if final:
            self.root = final[-1]
            self.root.parent, self.root.slots = None, ()
        self.links = held[len(final) :]
        for slot, link in enumerate(self.links, length + len(final)):
            assert link.parent
            link.slots = (*link.parent.slots, slot)
        return final, slots
