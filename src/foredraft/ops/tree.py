"""The draft trees of a batch as arrays, and the operations that grow them."""

from typing import NamedTuple

from foredraft.ops.arrays import Array, Arrays, needed
from foredraft.ops.row_arrays import widened

LEAST_PATH_PROB = 1e-30
"""Every node has at least this `path_prob`, since 0 marks a column that holds no node."""
FORCED = -1


class RankedNodes(NamedTuple):
    """Each array is [requests, ranks]: a tree's root and then its likeliest nodes. The lower column wins a tie."""

    columns: Array
    path_probs: Array
    """0 beyond a request's nodes, and beyond its limit."""


class Tree(NamedTuple):
    """Each array is [requests, nodes]. Column 0 is the root, and a parent's column comes before its children's."""

    tokens: Array
    parents: Array
    """The root and the empty columns have -1."""
    depths: Array
    ancestors: Array
    """[requests, nodes, depth]: the columns on the path down to each node, without the root and padded with 0."""
    path_probs: Array
    """The probability that a node is accepted, which is the product of `accept_probs` along its path."""
    accept_probs: Array
    """The probability that a node is accepted, given that its parent is."""
    rate_ids: Array
    """The entry of `Rates` that gave that probability, or -1 if the host rated the node."""
    first_choices: Array
    """The number of the round, counting from 1, in which a draft model chose the node first among its siblings."""
    orders: Array
    """How many nodes of its tree were expanded before this one in the current round, or -1 if it has not been."""
    outputs: Array
    """For an expanded node, its place in all the current round's frontiers, end to end."""
    hints: Array
    """The token that prompt lookup drafts after the node, or -1."""
    agreements: Array
    """How strong lookup's match for that token is, or `FORCED` if a grammar allows only one token there."""

    def with_columns(self, xp: Arrays, columns: int) -> "Tree":
        requests, filled, depth = self.ancestors.shape
        if columns == filled:
            return self
        tree = _empty(xp, requests, depth, columns)
        for field, own in zip(tree, self, strict=True):
            field[:, :filled] = own
        return tree

    def take(self, xp: Arrays, requests: Array) -> "Tree":
        """The trees of these requests. For -1 there is one with no draft tokens."""
        empty = roots(xp, 1, self.ancestors.shape[2], self.tokens.shape[1])
        return Tree(*(xp.concat([own, last])[requests] for own, last in zip(self, empty, strict=True)))

    def path_tokens(self, xp: Arrays, requests: Array, nodes: Array) -> Array:
        """[nodes, depth]: the draft tokens down to each of these nodes, padded with -1."""
        ancestors = self.ancestors[requests, nodes]
        return xp.where(ancestors > 0, self.tokens[requests[:, None], ancestors], -1)

    def along_paths(self, xp: Arrays, values: Array) -> Array:
        """[requests, nodes, depth]: the `values` [requests, nodes] along each path, padded with the root's."""
        return values[xp.arange(len(values))[:, None, None], self.ancestors]

    def ranked(self, xp: Arrays, limits: Array, most: int) -> RankedNodes:
        """Each root and its `most` likeliest nodes. No child is likelier than its parent, so every prefix is a tree."""
        columns = xp.argsort(-self.path_probs)[:, : 1 + most]
        probs = self.path_probs[xp.arange(len(columns))[:, None], columns]
        return RankedNodes(columns, probs * (xp.arange(columns.shape[1]) <= limits[:, None]))

    def first_chain(self, xp: Arrays) -> Array:
        """[requests, depth]: the columns of the first round's chain of first choices, padded with 0."""
        (requests, nodes, depth), first = self.ancestors.shape, self.along_paths(xp, self.first_choices == 1).all(2)
        chain = xp.full((requests, 1 + depth), 0)
        chain[xp.arange(requests)[:, None], xp.where(first, self.depths, 0)] = xp.arange(nodes)
        return chain[:, 1:]


def room_for(columns: int) -> int:
    """How many columns to give a tree that needs so many, so that it is seldom widened and has one of few shapes."""
    return max(32, 1 << (columns - 1).bit_length())


def roots(xp: Arrays, requests: int, depth: int, columns: int = 1) -> Tree:
    """Trees with no draft tokens, in which paths may grow to `depth` tokens."""
    tree = _empty(xp, requests, depth, columns)
    tree.path_probs[:, 0] += 1
    tree.first_choices[:, 0] += 1
    return tree


def _empty(xp: Arrays, requests: int, depth: int, columns: int) -> Tree:
    """The arrays that begin with the same value are filled together, as each call takes longer than its work."""
    shape = requests, columns
    unset, zeros = xp.full((5, *shape), -1), xp.full((4, *shape), 0)
    return Tree(
        tokens=unset[0],
        parents=unset[1],
        depths=zeros[0],
        ancestors=xp.full((*shape, depth), 0),
        path_probs=xp.full(shape, 0.0),
        accept_probs=xp.full(shape, 1.0),
        rate_ids=unset[2],
        first_choices=zeros[1],
        orders=unset[3],
        outputs=zeros[2],
        hints=unset[4],
        agreements=zeros[3],
    )


class Frontier(NamedTuple):
    """The nodes that one level expands, sorted by request and with parents first. Each array has an entry for each."""

    requests: Array
    nodes: Array
    places: Array
    """How many nodes of the same request come before it."""
    tokens: Array
    depths: Array
    orders: Array
    """Its entry of `Tree.orders`, which numbers the free slots. Padding has 0 or more."""
    parent_outputs: Array
    """Its parent's entry of `Tree.outputs`, by which a model finds what it computed there. A root has its own."""
    path_tokens: Array
    """[nodes, depth]: the draft tokens down to it, padded with -1."""
    path_orders: Array
    """[nodes, depth]: their `orders`, with 0 for padding and for a node that has not been expanded."""
    real: Array
    """False for padding, which stands at its request's root."""
    most: int
    """No request has more nodes than this."""


class Bounds(NamedTuple):
    """What limits a round of growth. Each array has an entry for each request."""

    depths: Array
    """Nodes at this depth get no children."""
    rows: Array
    """How many draft tokens may be verified. A node is expanded only if it is so likely that a child could be."""
    slots: Array
    """How many nodes may be expanded."""
    most_rows: int
    """No entry of `rows` is larger."""
    needs_parents: bool
    """Whether a node must wait for a level after its parent's."""


class Candidates(NamedTuple):
    """What a draft model offers after each node of a frontier."""

    tokens: Array
    """[nodes, width], all different, best first and padded with -1."""
    probs: Array
    classes: Array | int = 0
    """[nodes, 1]: which of the drafter's classes of acceptance rates applies to a node's children."""


class RateTable(NamedTuple):
    edges: Array
    """The edges of the bins into which tokens are sorted by their probability under the draft model."""
    accept_probs: Array
    """[classes, agreements, bins]. A rate's id is its index in the flattened array."""


class TreeOps:
    """A level is `frontier` and then `expand`. This form is their specification, and runs on any back end's arrays.

    The host calls the three parts of `frontier` one by one, so that it can leave out the nodes that would not pay.
    """

    def __init__(self, xp: Arrays) -> None:
        self._xp = xp

    def frontier(
        self,
        tree: Tree,
        bounds: Bounds,
        *,
        width: int,
        first_output: int,
        covered: Array | None = None,
        starts: Array | None = None,
    ) -> Frontier:
        """Choose each request's `width` likeliest nodes that are still to be expanded, and mark them as expanded.

        `covered` and `starts` are masks [requests, nodes] of the nodes that may be chosen, and of those that need no
        expanded parent. A GPU pads each request's nodes to `width`, or to as many as a tree could offer.
        """
        width = min(width, bounds.most_rows, tree.tokens.shape[1])
        ranking = self.rank(tree, bounds.rows, bounds.most_rows)
        chosen = self.expandable(tree, ranking, bounds, width, covered, starts)
        return self.take(tree, ranking, chosen, width, first_output)

    def rank(self, tree: Tree, limits: Array, most: int) -> RankedNodes:
        return tree.ranked(self._xp, limits, most)

    def expandable(
        self, tree: Tree, ranking: RankedNodes, bounds: Bounds, width: int, covered: Array | None, starts: Array | None
    ) -> Array:
        """The mask [requests, ranks] of the nodes that `frontier` chooses."""
        xp, each = self._xp, self._xp.arange(len(tree.tokens))[:, None]
        is_expanded = tree.orders >= 0
        is_open = ~is_expanded & (tree.depths < bounds.depths[:, None])
        if covered is not None:
            is_open = is_open & covered
        if bounds.needs_parents:
            is_open = is_open & (is_expanded[each, xp.maximum(tree.parents, 0)] if starts is None else starts)
        leaves_a_row = xp.arange(ranking.columns.shape[1]) < bounds.rows[:, None]
        chosen = is_open[each, ranking.columns] & (ranking.path_probs > 0) & leaves_a_row
        return chosen & (chosen.cumsum(1) <= xp.minimum(bounds.slots - is_expanded.sum(1), width)[:, None])

    def take(self, tree: Tree, ranking: RankedNodes, chosen: Array, width: int, first_output: int) -> Frontier:
        """Mark the nodes of the mask `chosen` [requests, ranks] as expanded, and list them."""
        xp, each, counts = self._xp, self._xp.arange(len(chosen))[:, None], chosen.sum(1)[:, None]
        most, firsts = (int(counts.max()), counts.cumsum(0) - counts) if xp.on_host else (width, each * width)
        ranked, before = (each, ranking.columns), chosen.cumsum(1) - 1
        tree.orders[ranked] = xp.where(chosen, (tree.orders >= 0).sum(1)[:, None] + before, tree.orders[ranked])
        tree.outputs[ranked] = xp.where(chosen, first_output + firsts + before, tree.outputs[ranked])

        real = (xp.arange(most) < counts).reshape(-1)
        entries = needed(xp, real)
        requests, places, real = entries // most, entries % most, real[entries]
        nodes = ranking.columns[requests, xp.argsort(xp.where(chosen, 0, 1))[requests, places]] * real
        ancestors, orders = tree.ancestors[requests, nodes], xp.maximum(tree.orders, 0)
        return Frontier(
            requests=requests,
            nodes=nodes,
            places=places,
            tokens=tree.tokens[requests, nodes],
            depths=tree.depths[requests, nodes],
            orders=orders[requests, nodes],
            parent_outputs=tree.outputs[requests, xp.maximum(tree.parents[requests, nodes], 0)],
            path_tokens=tree.path_tokens(xp, requests, nodes),
            path_orders=orders[requests[:, None], ancestors] * (ancestors > 0),
            real=real,
            most=most,
        )

    def expand(
        self,
        tree: Tree,
        frontier: Frontier,
        candidates: Candidates,
        rates: RateTable,
        *,
        first_column: int,
        round_number: int,
        merges: bool,
    ) -> None:
        """Give the frontier's nodes their children, in the empty columns from `first_column` on.

        With `merges`, a child that is there already is rated anew, and a hint that the model does not offer is added
        as a token to which it gave no probability. Each node then takes one column more than it has candidates.
        """
        xp, requests, nodes = self._xp, frontier.requests[:, None], frontier.nodes[:, None]
        (tokens, probs, classes), agreements, real = candidates, 0, frontier.real[:, None]
        if merges:
            hints, hinted = tree.hints[requests, nodes], tree.agreements[requests, nodes]
            tokens = xp.concat([tokens, xp.where((tokens != hints).all(1)[:, None], hints, -1)], 1)
            probs, real = widened(xp, probs, tokens.shape[1], 0.0), real & (hinted != FORCED)
            agreements = hinted * (tokens == hints)
        real, width = real & (tokens >= 0), tokens.shape[1]
        _, kinds, bins = rates.accept_probs.shape
        rate_ids = (classes * kinds + agreements) * bins + xp.searchsorted(rates.edges, probs)
        columns = first_column + frontier.places[:, None] * width + xp.arange(width)
        if merges:
            is_same = (tree.parents[requests] == nodes[:, None]) & (tree.tokens[requests] == tokens[:, :, None])
            known = xp.max(is_same * xp.arange(tree.tokens.shape[1]), 2) * real
            columns = xp.where(known > 0, known, columns)

        children, depths = (requests, columns), frontier.depths[:, None]
        is_own = xp.arange(tree.ancestors.shape[2]) == depths[:, :, None]
        ancestors = xp.where(is_own, columns[:, :, None], tree.ancestors[requests, nodes])
        tree.ancestors[children] = ancestors * real[:, :, None]
        tree.tokens[children] = xp.where(real, tokens, -1)
        tree.parents[children] = xp.where(real, nodes, -1)
        tree.depths[children] = (depths + 1) * real
        tree.rate_ids[children] = xp.where(real, rate_ids, -1)
        tree.first_choices[frontier.requests, columns[:, 0]] = real[:, 0] * round_number
        tree.accept_probs[children] = xp.where(real, rates.accept_probs.reshape(-1)[rate_ids * real], 1.0)
        path_probs = xp.maximum(tree.along_paths(xp, tree.accept_probs).prod(2), LEAST_PATH_PROB)
        tree.path_probs[:, 1:] = (path_probs * (tree.parents >= 0))[:, 1:]
