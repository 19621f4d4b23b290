"""A draft: a tree of guesses, each with its chance of being kept."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from foredraft.drafters.acceptance import AcceptanceRate
from foredraft.ops.protocol import Floats
from foredraft.sampling.grammar import Grammar


@dataclass(eq=False, slots=True)
class Node:
    path: tuple[int, ...] = ()
    """The drafted tokens down to this one. The root, which is the last committed token, has none."""
    parent: "Node | None" = None
    children: dict[int, "Node"] = field(default_factory=dict)
    accept_prob: float = 1.0
    """Of being kept if its parent is."""
    path_prob: float = 1.0
    """Of being kept: the product of the chances down to it."""
    rate: AcceptanceRate | None = None
    """The record of guesses like this one, which gave the chance and is told the outcome."""
    probs: Floats | None = None
    """The distribution that the token was sampled from, for rejection sampling."""
    top1: int | None = None
    """A model's first guess at the next token, once it has read this node."""
    forced: "Node | None" = None
    """The only child that the grammar allows."""
    forbidden: bool = False
    """By the grammar. Such a node is in no draft."""


_WORTH_A_MASK = 0.2  # the score from which the grammar is asked what follows a guess


class Draft:
    """The guesses for one sequence. The expected number of drafts kept is the sum of the verified nodes' scores."""

    def __init__(self, max_depth: int, max_rows: int, grammar: Grammar | None = None) -> None:
        """With the root's place in a `grammar`, what that forces is added unasked and what it forbids is left out."""
        self.max_depth = max_depth
        self.max_rows = max_rows
        """How many guesses may be verified. The tree itself may hold more."""
        self.root = Node()
        self.draft_nodes: list[Node] = []
        self._grammar = grammar
        self._add_forced(self.root)

    def add(self, parent: Node, token: int, rate: AcceptanceRate) -> Node:
        """Add a guess, or judge anew one that is there."""
        place = self._grammar.follow(parent.path) if self._grammar else None
        if parent.forbidden or (place and not place.allowed()[token]):
            return Node((*parent.path, token), parent, accept_prob=0, path_prob=0, forbidden=True)
        node = self._child(parent, token)
        if place and place.forced() == token:
            parent.forced, node.rate, node.accept_prob = node, None, 1.0
        else:
            node.rate, node.accept_prob = rate, rate.accept_prob
        _rescore(node, parent.path_prob)
        self._add_forced(node)
        return node

    def best(self) -> list[Node]:
        """Up to `max_rows` guesses, best first. No child outscores its parent, so any leading part is a tree."""
        return sorted(self.draft_nodes, key=lambda node: -node.path_prob)[: self.max_rows]

    def follow(self, tokens: Sequence[int]) -> Iterator[tuple[Node, int]]:
        """Each token that the target went on to produce, with the node before it, for as long as there is one."""
        node: Node | None = self.root
        for token in tokens:
            if node is None:
                return
            yield node, token
            node = node.children.get(token)

    def learn(self, tokens: Sequence[int]) -> None:
        """Record which guesses were right. That is known even of those that the target did not verify."""
        for node, token in self.follow(tokens):
            for guess, child in node.children.items():
                if child.rate:
                    child.rate.record(guess == token)

    def _child(self, parent: Node, token: int) -> Node:
        if token not in parent.children:
            parent.children[token] = Node((*parent.path, token), parent, path_prob=parent.path_prob)
            self.draft_nodes.append(parent.children[token])
        return parent.children[token]

    def _add_forced(self, node: Node) -> None:
        """These need no drafter, and are as sure as the node that they follow."""
        while self._grammar and node.path_prob >= _WORTH_A_MASK and len(node.path) < self.max_depth and not node.forced:
            if not (place := self._grammar.follow(node.path)) or (token := place.forced()) is None:
                return
            node.forced = self._child(node, token)
            node = node.forced


def _rescore(node: Node, parent_score: float) -> None:
    node.path_prob = parent_score * node.accept_prob
    for child in node.children.values():
        _rescore(child, node.path_prob)
