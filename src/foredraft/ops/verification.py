"""Turns the best nodes of a batch's trees into rows for the target, and the target's draws into accepted paths."""

from typing import NamedTuple

from foredraft.ops.arrays import Array, Arrays
from foredraft.ops.tree import Tree


class Selection(NamedTuple):
    """The verified nodes, request by request, each request's root first. Each array has an entry for each row."""

    requests: Array
    places: Array
    """How many rows of the same request come before it. It takes that many slots after the root's."""
    real: Array
    """False for padding, which comes last."""
    tokens: Array
    depths: Array
    parents: Array
    """The parent's row, or -1."""
    ancestors: Array
    """[rows, depth]: the places on its path, without the root's and padded with 0."""
    path_tokens: Array
    """[rows, depth]: the tokens on its path, padded with -1."""
    sizes: Array
    """[requests, 2]: how many draft tokens each request has here, and the depth of the deepest."""
    most: int
    """No request has more rows than this."""


class Accepted(NamedTuple):
    mask: Array
    """Whether each row is accepted, which a root always is."""
    paths: Array
    """[requests, 1 + depth]: the accepted rows, in order and padded with -1."""
    tokens: Array
    """[requests, 1 + depth]: what the target drew after each of them, padded with -1."""
    counts: Array
    """[requests]: how many draft tokens were accepted."""


class Review(NamedTuple):
    """How a step's trees did, which their drafter learns from. Nodes that were not verified count too."""

    judged: Array
    """[requests, nodes]: whether the node's parent was right, and the target drew a token after that."""
    hits: Array
    """Whether the node's token is the one that the target drew at its depth."""
    depths: Array
    path_probs: Array
    rate_ids: Array
    first_choices: Array
    chain_probs: Array
    """[requests, depth]: the `path_probs` along `Tree.first_chain`, padded with 0."""


class VerificationOps:
    """This form is their specification, and runs on any back end's arrays."""

    def __init__(self, xp: Arrays) -> None:
        self._xp = xp

    def select_roots(self, last_tokens: Array) -> Selection:
        """The rows of plain decoding."""
        xp, count = self._xp, len(last_tokens)
        zeros, none = xp.full((count,), 0), xp.full((count, 0), 0)
        return Selection(
            requests=xp.arange(count),
            places=zeros,
            real=xp.full((count,), True),
            tokens=last_tokens,
            depths=zeros,
            parents=xp.full((count,), -1),
            ancestors=none,
            path_tokens=none,
            sizes=xp.full((count, 2), 0),
            most=1,
        )

    def select(self, tree: Tree, last_tokens: Array, limits: Array, max_rows: int, total: int) -> Selection:
        """The roots and the batch's `total` likeliest nodes, within `limits`, none of which is above `max_rows`."""
        xp, count, each = self._xp, len(limits), self._xp.arange(len(limits))[:, None]
        columns, probs = tree.ranked(xp, limits, max_rows)
        flat = probs[:, 1:].reshape(-1)
        best, is_chosen = xp.argsort(-flat)[:total], xp.full((len(flat),), False)
        is_chosen[best] = flat[best] > 0
        sizes = 1 + is_chosen.reshape(count, -1).sum(1)
        ends, is_verified = sizes.cumsum(0), xp.arange(columns.shape[1]) < sizes[:, None]
        rows = xp.arange(ends[-1] if xp.on_host else count + total)

        requests, real = xp.minimum(xp.searchsorted(ends, rows), count - 1), rows < ends[-1]
        starts = (ends - sizes)[requests]
        places = (rows - starts) * real
        nodes, place_of = columns[requests, places], xp.full(tree.tokens.shape, 0)
        place_of[each, columns] = xp.arange(columns.shape[1])
        return Selection(
            requests=requests,
            places=places,
            real=real,
            tokens=xp.where(places > 0, tree.tokens[requests, nodes], last_tokens[requests]),
            depths=tree.depths[requests, nodes],
            parents=xp.where(places > 0, starts + place_of[requests, tree.parents[requests, nodes]], -1),
            ancestors=place_of[requests[:, None], tree.ancestors[requests, nodes]],
            path_tokens=tree.path_tokens(xp, requests, nodes),
            sizes=xp.concat([sizes[:, None] - 1, xp.max(tree.depths[each, columns] * is_verified, 1)[:, None]], 1),
            most=min(columns.shape[1], 1 + total),
        )

    def accept(self, selection: Selection, drawn: Array) -> Accepted:
        """A draft token is accepted if it is what the target drew after its parent, and its parent is accepted.

        For any tree, the text is therefore plain decoding's. `drawn` has the target's token after each row.
        """
        xp, count = self._xp, len(selection.sizes)
        rows, depth = xp.arange(len(drawn)), selection.ancestors.shape[1]
        if not depth:
            return Accepted(selection.real, rows[:count, None], drawn[:count, None], selection.sizes[:, 0])
        matches = (drawn[selection.parents] == selection.tokens) | (selection.places == 0)
        mask = matches[(rows - selection.places)[:, None] + selection.ancestors].all(1) & selection.real
        paths = xp.full((count, depth + 2), -1)  # The last column takes the other rows.
        paths[selection.requests, xp.where(mask, selection.depths, depth + 1)] = rows
        paths = paths[:, :-1]
        return Accepted(mask, paths, xp.where(paths >= 0, drawn[paths], -1), (paths >= 0).sum(1) - 1)

    def review(self, tree: Tree, tokens: Array) -> Review:
        """`tokens` is `Accepted.tokens`."""
        xp, each, chain = self._xp, self._xp.arange(len(tokens))[:, None], tree.first_chain(self._xp)
        drawn = tokens[each, tree.depths - 1]
        hits = (tree.tokens == drawn) | (tree.depths == 0)
        judged = tree.along_paths(xp, hits).all(2)[each, tree.parents] & (tree.parents >= 0) & (drawn >= 0)
        chain_probs = tree.path_probs[each, chain] * (chain > 0)
        return Review(judged, hits, tree.depths, tree.path_probs, tree.rate_ids, tree.first_choices, chain_probs)
