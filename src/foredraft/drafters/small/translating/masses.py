"""Spreads the drafter's probability over a tree of the target's tokens, when the two split the text differently."""

from collections import defaultdict

from foredraft.drafters.small.translating.runner import Path

_UNPROPOSED_SHARE = 1e-3


class Masses:
    """The mass of a path of the target's tokens is the drafter's probability that the text goes on with those tokens.

    A path first gets the whole mass of the drafter's token that spells it. Expanding it may show that the text really
    goes on to a longer token, as from "12" to "123", and that part of the mass then moves to the longer token's path.
    """

    def __init__(self) -> None:
        self._total: dict[Path, float] = {(): 1.0}
        self._children: dict[Path, list[Path]] = defaultdict(list)
        self._changed: set[Path] = set()
        self.ending: dict[Path, float] = {(): 1.0}
        """The part of a path's mass for which the drafter's tokens end exactly where the path does."""

    def __contains__(self, path: Path) -> bool:
        return path in self._total

    def adopt(self, path: Path) -> None:
        """Give a nominal mass to a path that lookup or a grammar drafted, so that its children can be rated."""
        if path not in self:
            self.adopt(path[:-1])
            self.move(path[:-1], path, _UNPROPOSED_SHARE * self._total[path[:-1]])

    def move(self, old: Path, new: Path, mass: float) -> None:
        """The text of `old`, with more bytes after it, has the tokens `new`."""
        shared = next((depth for depth, pair in enumerate(zip(old, new, strict=False)) if pair[0] != pair[1]), len(old))
        for depth in range(shared, len(old)):
            self._total[old[: depth + 1]] -= mass
            self._changed.add(old[:depth])
        for depth in range(shared, len(new)):
            if (path := new[: depth + 1]) not in self:
                self._children[new[:depth]].append(path)
            self._total[path] = self._total.get(path, 0.0) + mass
            self._changed.add(new[:depth])
        self.ending[new] = self.ending.get(new, 0.0) + mass

    def take_changes(self) -> list[tuple[Path, dict[int, float]]]:
        """Each path whose children have changed, parents first, with the probability of each next token after it."""
        changed, self._changed = sorted(self._changed, key=len), set()
        return [(path, {child[-1]: self._share(child) for child in self._children[path]}) for path in changed]

    def _share(self, path: Path) -> float:
        parent = self._total[path[:-1]]
        return min(1.0, self._total[path] / parent) if parent > 0 else 0.0
