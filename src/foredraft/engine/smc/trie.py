"""The particles' uncommitted tokens: a trie, kept in the cache slots that follow the request's committed text.

All particles are rows of one sequence, so attention reads their common prefix once. A slot lasts for as long as some
particle holds it, and a copy of a particle costs nothing.
"""

from collections import Counter
from collections.abc import Sequence

from foredraft.engine.smc.drafter import ParticleNode


class ParticleTrie:
    def __init__(self, root: ParticleNode) -> None:
        self.root = root
        self.nodes: list[ParticleNode] = []
        """Every node but the root, in the order of their slots, which have no gaps. Parents precede children."""

    def pending(self, *, by_drafter: bool) -> list[ParticleNode]:
        """The nodes that are missing from one model's KV cache, except those after which no token can follow."""
        everything = (self.root, *self.nodes)
        return [
            node for node in everything if node.sampler and not (node.draft_computed if by_drafter else node.computed)
        ]

    def forget(self, *, target_too: bool) -> None:
        """Mark every node as missing from the drafter's KV cache, and if asked from the target's too."""
        for node in (self.root, *self.nodes):
            node.computed, node.draft_computed = node.computed and not target_too, False

    def holders(self, ends: Sequence[ParticleNode]) -> Counter[ParticleNode]:
        """For each node, how many of the particles that end at `ends` pass through it."""
        counts = Counter(ends)
        for node in reversed(self.nodes):
            if counts[node] and node.parent:
                counts[node.parent] += counts[node]
        return counts

    def settle(self, ends: Sequence[ParticleNode], length: int) -> tuple[list[ParticleNode], list[int]]:
        """Free the nodes that none of these particles holds, and take out those that all of them hold.

        Returns the shared nodes, which are final, and the old slots of all the nodes that were not freed. The caller
        must move those slots so that they follow the `length` committed tokens without gaps.
        """
        counts = self.holders(ends)
        held = [node for node in self.nodes if counts[node]]
        slots = [node.slots[-1] for node in held]
        final = [node for node in held if counts[node] == len(ends)]
        if final:
            self.root = final[-1]
            self.root.parent, self.root.slots = None, ()
        self.nodes = held[len(final) :]
        for slot, node in enumerate(self.nodes, length + len(final)):
            assert node.parent
            node.slots = (*node.parent.slots, slot)
        return final, slots
