"""Turns the best nodes of a batch's trees into rows for the target, and the target's draws into accepted paths."""

from typing import NamedTuple

from foredraft.drafters.grow.sequences import Sequences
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


def row_limits(xp: Arrays, sequences: Sequences, max_rows: int) -> Array:
    """The most draft tokens that may be verified for each sequence, given its free slots."""
    return xp.minimum(sequences.capacities - sequences.lengths, max_rows)


def select_roots(xp: Arrays, sequences: Sequences) -> Selection:
    """The rows of plain decoding."""
    zeros, none = xp.full((sequences.count,), 0), xp.full((sequences.count, 0), 0)
    return Selection(
        requests=xp.arange(sequences.count),
        places=zeros,
        real=zeros == 0,
        tokens=sequences.last_tokens,
        depths=zeros,
        parents=zeros - 1,
        ancestors=none,
        path_tokens=none,
        sizes=xp.full((sequences.count, 2), 0),
        most=1,
    )


def select(xp: Arrays, tree: Tree, sequences: Sequences, max_rows: int, total: int) -> Selection:
    """The roots and the batch's `total` likeliest nodes, with at most `max_rows` of those for any request."""
    count, each = sequences.count, xp.arange(sequences.count)[:, None]
    columns, probs = tree.ranked(xp, row_limits(xp, sequences, max_rows), max_rows)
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
        tokens=xp.where(places > 0, tree.tokens[requests, nodes], sequences.last_tokens[requests]),
        depths=tree.depths[requests, nodes],
        parents=xp.where(places > 0, starts + place_of[requests, tree.parents[requests, nodes]], -1),
        ancestors=place_of[requests[:, None], tree.ancestors[requests, nodes]],
        path_tokens=tree.path_tokens(xp, requests, nodes),
        sizes=xp.concat([sizes[:, None] - 1, xp.max(tree.depths[each, columns] * is_verified, 1)[:, None]], 1),
        most=min(columns.shape[1], 1 + total),
    )


def accept(xp: Arrays, selection: Selection, drawn: Array, count: int) -> tuple[Array, Array]:
    """A draft token is accepted if it is what the target drew after its parent, and its parent is accepted.

    For any tree, the text is therefore plain decoding's. Returns whether each row is accepted, which a root always is,
    and the accepted rows as [requests, 1 + depth], in order and padded with -1.
    """
    rows, depth = xp.arange(len(drawn)), selection.ancestors.shape[1]
    if not depth:
        return selection.real, rows[:count, None]
    matches = (drawn[selection.parents] == selection.tokens) | (selection.places == 0)
    accepted = matches[(rows - selection.places)[:, None] + selection.ancestors].all(1) & selection.real
    paths = xp.full((count, depth + 2), -1)  # The last column takes the other rows.
    paths[selection.requests, xp.where(accepted, selection.depths, depth + 1)] = rows
    return accepted, paths[:, :-1]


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


def review(xp: Arrays, tree: Tree, tokens: Array) -> Review:
    """`tokens` is [requests, 1 + depth]: what the target drew after each root, padded with -1."""
    each, chain = xp.arange(len(tokens))[:, None], tree.first_chain(xp)
    drawn = tokens[each, tree.depths - 1]
    hits = (tree.tokens == drawn) | (tree.depths == 0)
    judged = tree.along_paths(xp, hits).all(2)[each, tree.parents] & (tree.parents >= 0) & (drawn >= 0)
    chain_probs = tree.path_probs[each, chain] * (chain > 0)
    return Review(judged, hits, tree.depths, tree.path_probs, tree.rate_ids, tree.first_choices, chain_probs)
