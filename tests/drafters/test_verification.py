"""Selecting and accepting the nodes of a batch's trees, against a walk over the same trees in plain Python."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from padding import FixedShapes

from foredraft.drafters.acceptance import AcceptanceRate, RateCorrection
from foredraft.drafters.base import Context
from foredraft.drafters.draft import Draft
from foredraft.drafters.grow.seeds import Seeds
from foredraft.drafters.grow.sequences import Sequences
from foredraft.ops.arrays import Arrays
from foredraft.ops.verification import VerificationOps

ADDITIONS = st.lists(st.tuples(st.integers(0, 99), st.integers(0, 2), st.sampled_from([0.25, 0.5, 1.0])), max_size=12)
REQUESTS = st.lists(st.tuples(ADDITIONS, st.integers(0, 6)), min_size=1, max_size=4)


def draft_of(additions):
    draft = Draft(99, 99)
    for parent, token, prob in additions:
        nodes = [draft.root, *draft.draft_nodes]
        draft.add(nodes[parent % len(nodes)], token, AcceptanceRate(prob, RateCorrection()))
    return draft


@pytest.mark.parametrize("xp", [Arrays(), FixedShapes()], ids=["host", "padded"])
@given(REQUESTS, st.integers(1, 5), st.integers(0, 14), st.integers(0, 999))
def test_the_likeliest_nodes_are_verified_and_the_targets_path_is_accepted(xp, requests, max_rows, total, seed):
    def draw(request, path):
        return hash((seed, request, path)) % 3

    drafts = {Context([], None, None): draft_of(additions) for additions, _ in requests}
    count, free = len(drafts), np.array([slots for _, slots in requests])
    seeds, ones = Seeds(list(drafts), drafts), np.ones(count, int)
    tree = seeds.tree(count, seeds.columns + 2, seeds.depth + 1)
    ops, sequences = VerificationOps(xp), Sequences(ones, 20 * ones, 7 * ones, 20 + free, ones, 0 * ones, None)
    selection = ops.select(tree, sequences.last_tokens, sequences.row_limits(xp, max_rows), max_rows, total)

    offered = [
        (index, node)
        for index, draft in enumerate(drafts.values())
        for node in draft.best()[: min(max_rows, free[index])]
    ]
    verified = {(index, node.path) for index, node in sorted(offered, key=lambda pair: -pair[1].path_prob)[:total]}
    rows = [
        (int(index), tuple(path[path >= 0].tolist()))
        for index, path in zip(selection.requests, selection.path_tokens, strict=True)
    ]
    real = rows[: selection.real.sum()]
    assert sorted(real) == sorted([*verified, *((index, ()) for index in range(count))])
    assert len(rows) == (len(real) if xp.on_host else count + total)
    for row, (index, path) in enumerate(real):
        assert selection.tokens[row] == (7, *path)[-1]
        assert selection.parents[row] == (rows.index((index, path[:-1])) if path else -1) < row

    drawn = np.array([draw(*row) for row in rows])
    tokens = ops.accept(selection, drawn).tokens
    judged = ops.review(tree, tokens).judged
    for index, draft in enumerate(drafts.values()):
        expected = (draw(index, ()),)
        while (index, expected) in verified:
            expected += (draw(index, expected),)
        assert tuple(tokens[index][tokens[index] >= 0]) == expected
        own = [len(path) for request, path in verified if request == index]
        assert selection.sizes[index].tolist() == [len(own), max(own, default=0)]
        after_right_parents = [
            node.path[:-1] == expected[: len(node.path) - 1] and len(node.path) <= len(expected)
            for node in draft.draft_nodes
        ]
        assert judged[index].nonzero()[0].tolist() == [
            1 + each for each, is_judged in enumerate(after_right_parents) if is_judged
        ]
