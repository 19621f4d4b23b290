"""A draft: a tree of draft tokens, each with its probability of being accepted. A chain is a tree with no branches."""

import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from foredraft.drafters.acceptance import AcceptanceRate
from foredraft.drafters.lookup.ngrams import Match
from foredraft.ops.arrays import Floats
from foredraft.sampling.grammar import Grammar

# A grammar's token mask takes time to compute, so forced tokens are sought only after nodes at least this likely.
_MIN_PATH_PROB_FOR_MASK = 0.2

PATH_PROB = operator.attrgetter("path_prob")


@dataclass(eq=False, slots=True)
class Node:
    """One draft token, or the root of a draft, which stands for the last committed token."""

    path: tuple[int, ...] = ()
    """The draft tokens from the root down to and including this one. The root's path is empty."""
    parent: "Node | None" = None
    children: dict[int, "Node"] = field(default_factory=dict)
    accept_prob: float = 1.0
    """The probability that this token is accepted, given that its parent is."""
    path_prob: float = 1.0
    """The probability that this token is accepted: the product of `accept_prob` along its path."""
    rate: AcceptanceRate | None = None
    """The acceptance rate that gave `accept_prob`. It is updated when the outcome is known."""
    probs: Floats | None = None
    """[vocabulary]: the distribution that the token was sampled from. Only rejection sampling sets it."""
    top1: int | None = None
    """The draft model's first choice for the next token, once the model has been run on this node."""
    forced: "Node | None" = None
    """The only child that the grammar allows, if it allows only one."""
    match: Match | None = None
    """What prompt lookup has drafted after this token."""
    forbidden: bool = False
    """True if the grammar forbids this token. Forbidden nodes are never verified."""


class Draft:
    """The draft tokens of one sequence in one step.

    The expected number of accepted tokens is the sum of `path_prob` over the verified nodes. If `grammar` is given,
    it is the grammar's state at the root: tokens that it forces are added, and tokens that it forbids are left out.
    """

    def __init__(self, max_depth: int, max_rows: int, grammar: Grammar | None = None) -> None:
        self.max_depth = max_depth
        self.max_rows = max_rows
        """The most draft tokens that may be verified. The tree itself may hold more."""
        self.root = Node()
        self.draft_nodes: list[Node] = []
        """Every node but the root, in the order in which they were added."""
        self._grammar = grammar
        self._grafts: list[Node] = []
        self._add_forced(self.root)

    def add(self, parent: Node, token: int, rate: AcceptanceRate) -> Node:
        """Add a draft token after `parent`. If it is there already, its probability is replaced by `rate`'s."""
        token = operator.index(token)
        state = self._grammar.follow(parent.path) if self._grammar else None
        if parent.forbidden or (state and not state.allowed()[token]):
            return Node((*parent.path, token), parent, accept_prob=0, path_prob=0, forbidden=True)
        node = self._child(parent, token)
        if state and state.forced() == token:
            parent.forced, node.rate, node.accept_prob = node, None, 1.0
        else:
            node.rate, node.accept_prob = rate, rate.accept_prob
        _update_path_probs(node, parent.path_prob)
        self._add_forced(node)
        return node

    def best(self) -> list[Node]:
        """Up to `max_rows` nodes, likeliest first. No child is likelier than its parent, so every prefix is a tree."""
        return sorted(self.draft_nodes, key=PATH_PROB, reverse=True)[: self.max_rows]

    def graft(self, path: tuple[int, ...], path_prob: float) -> Node:
        """Stand in for a node of a tree that a model grew from this draft, so that tokens can be added after it."""
        self._grafts.append(node := Node(path, path_prob=path_prob))
        self._add_forced(node)
        return node

    def allows(self, path: Sequence[int], token: int) -> bool:
        """False if the grammar is known to forbid this token after these."""
        state = self._grammar and self._grammar.follow(path)
        return not state or bool(state.allowed()[token])

    def is_forced_after(self, path: Sequence[int]) -> bool:
        """Whether the grammar allows only one token after these, and this draft has it."""
        if not self._grammar:
            return False
        tops = (top for top in (self.root, *self._grafts) if tuple(path[: len(top.path)]) == top.path)
        ends = (list(_follow(top, [*path[len(top.path) :], -1]))[-1][0] for top in tops)
        return any(end.forced and len(end.path) == len(path) for end in ends)

    def follow(self, tokens: Sequence[int]) -> Iterator[tuple[Node, int]]:
        """Walk down the tree along `tokens`, yielding each token with the node before it, until the tree ends."""
        return _follow(self.root, tokens)

    def learn(self, tokens: Sequence[int]) -> None:
        """Update the acceptance rates from the committed `tokens`. Nodes that were not verified count too."""
        for top in (self.root, *self._grafts):
            if top.children and tuple(tokens[: len(top.path)]) == top.path:
                for node, token in _follow(top, tokens[len(top.path) :]):
                    for drafted, child in node.children.items():
                        if child.rate:
                            child.rate.record(drafted == token)

    def _child(self, parent: Node, token: int) -> Node:
        if token not in parent.children:
            parent.children[token] = Node((*parent.path, token), parent, path_prob=parent.path_prob)
            self.draft_nodes.append(parent.children[token])
        return parent.children[token]

    def _add_forced(self, node: Node) -> None:
        """Add the tokens that the grammar forces after `node`. They are accepted whenever `node` is."""
        while self._grammar and not node.forced:
            if node.path_prob < _MIN_PATH_PROB_FOR_MASK or len(node.path) >= self.max_depth:
                return
            if not (state := self._grammar.follow(node.path)) or (token := state.forced()) is None:
                return
            node.forced = self._child(node, token)
            node = node.forced


def _follow(top: Node, tokens: Sequence[int]) -> Iterator[tuple[Node, int]]:
    node: Node | None = top
    for token in tokens:
        if node is None:
            return
        yield node, token
        node = node.children.get(token)


def _update_path_probs(node: Node, parent_prob: float) -> None:
    node.path_prob = parent_prob * node.accept_prob
    for child in node.children.values():
        _update_path_probs(child, node.path_prob)
