"""Puts the draft tokens that are found on the host, by lookup, by a grammar or by a user's drafter, into the arrays."""

from collections.abc import Iterator, Mapping, Sequence

from foredraft.drafters.base import Context
from foredraft.drafters.draft import Draft, Node
from foredraft.drafters.grow.rates import agreement_of
from foredraft.drafters.lookup.drafter import LookupDrafter
from foredraft.ops.arrays import HOST
from foredraft.ops.tree import FORCED, LEAST_PATH_PROB, Frontier, RankedNodes, Tree, room_for, roots

_Entry = tuple[int, Node, tuple[int, ...]]
"""A request's index, one of its nodes, and the columns on that node's path."""


class Seeds:
    """The host's drafts for some of a batch's contexts. All the arrays that it takes and returns are NumPy's."""

    def __init__(
        self, contexts: Sequence[Context], drafts: Mapping[Context, Draft], lookup: LookupDrafter | None = None
    ) -> None:
        self._contexts = contexts
        self._drafts = {index: drafts[context] for index, context in enumerate(contexts) if context in drafts}
        self._lookup = lookup
        self._continued: set[tuple[int, int]] = set()  # the nodes that have children, or can get none from the host
        self.columns = 1 + max((len(draft.draft_nodes) for draft in self._drafts.values()), default=0)
        """How many columns the largest tree fills."""
        self.depth = max((len(node.path) for draft in self._drafts.values() for node in draft.draft_nodes), default=0)

    def __bool__(self) -> bool:
        return bool(self._drafts)

    def tree(self, requests: int, columns: int, depth: int) -> Tree:
        """The drafts as arrays. A GPU cannot ask for hints as it goes, so the nodes bring those that are known."""
        tree, entries = roots(HOST, requests, depth, columns), []
        for request, draft in self._drafts.items():
            if draft.draft_nodes:
                entries += self._entries(request, draft.root, (), draft.draft_nodes, 1)
                tree.hints[request, 0], tree.agreements[request, 0] = _hint(draft.root)
        _plant(tree, entries)
        return tree

    def hint(self, tree: Tree, frontier: Frontier) -> None:
        """Note in the tree what lookup drafts, or a grammar forces, after the frontier's nodes."""
        fields = frontier.requests, frontier.nodes, frontier.depths, frontier.path_tokens
        for request, node, depth, tokens in zip(*(field.tolist() for field in fields), strict=True):
            if request not in self._drafts:
                continue
            draft, path = self._drafts[request], tuple(tokens[:depth])
            match = self._lookup and self._lookup.find(self._contexts[request], path)
            if draft.is_forced_after(path):
                tree.agreements[request, node] = FORCED
            elif match and draft.allows(path, match.token):
                tree.hints[request, node], tree.agreements[request, node] = match.token, agreement_of(match)

    def continue_leaves(
        self, tree: Tree, ranking: RankedNodes, min_path_prob: float, first_column: int
    ) -> tuple[Tree, int]:
        """Let grammars and lookup continue the leaves that are likely enough. Returns the columns now filled."""
        entries: list[_Entry] = []
        filled = first_column
        for request, draft in self._drafts.items():
            end = first_column
            for node, path_prob in self._new_leaves(tree, request, ranking, min_path_prob):
                above = tuple(filter(None, tree.ancestors[request, node].tolist()))
                path = tuple(tree.tokens.item(request, column) for column in above)
                known, leaf = len(draft.draft_nodes), draft.graft(path, path_prob)
                if self._lookup:
                    self._lookup.extend(self._contexts[request], draft, leaf, min_path_prob)
                if added := draft.draft_nodes[known:]:
                    entries += self._entries(request, leaf, above, added, end)
                    end += len(added)
            filled = max(filled, end)
        if filled > tree.tokens.shape[1]:
            tree = tree.with_columns(HOST, room_for(filled))
        _plant(tree, entries)
        return tree, filled

    def _new_leaves(
        self, tree: Tree, request: int, ranking: RankedNodes, min_path_prob: float
    ) -> Iterator[tuple[int, float]]:
        """The column and `path_prob` of each leaf that is likely enough, and has not been given before."""
        for node, prob in zip(ranking.columns[request].tolist(), ranking.path_probs[request].tolist(), strict=True):
            if not prob or prob < min_path_prob:
                return
            if (request, node) not in self._continued and tree.orders.item(request, node) < 0:
                self._continued.add((request, node))
                yield node, prob

    def _entries(
        self, request: int, top: Node, above: tuple[int, ...], nodes: Sequence[Node], first_column: int
    ) -> list[_Entry]:
        paths: dict[Node | None, tuple[int, ...]] = {top: above}
        for column, node in enumerate(nodes, first_column):
            paths[node] = (*paths[node.parent], column)
            if node.children:
                self._continued.add((request, column))
        return [(request, node, paths[node]) for node in nodes]


def _hint(node: Node) -> tuple[int, int]:
    """The node's entries of `Tree.hints` and `Tree.agreements`."""
    return (-1, FORCED) if node.forced else (node.match.token, agreement_of(node.match)) if node.match else (-1, 0)


def _plant(tree: Tree, entries: Sequence[_Entry]) -> None:
    """Number by number, which is as fast as gathering the numbers into arrays first, and far faster for a few."""
    tokens, parents, depths, ancestors, path_probs, accept_probs, *_, hints, agreements = tree
    for request, node, path in entries:
        at, depth = (request, path[-1]), len(path)
        tokens[at], parents[at], depths[at] = node.path[-1], path[-2] if depth > 1 else 0, depth
        ancestors[request, path[-1], :depth] = path
        path_probs[at], accept_probs[at] = max(node.path_prob, LEAST_PATH_PROB), node.accept_prob
        hints[at], agreements[at] = _hint(node)
