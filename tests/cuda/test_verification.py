"""The kernels against the array form, which tests/drafters/test_verification.py checks."""

import numpy as np
import pytest
from padding import FixedShapes
from random_trees import as_arrays, assert_same, seeded_root

from foredraft.ops.verification import VerificationOps


def random_trees(rng, count, nodes, depth, vocabulary):
    roots = [seeded_root(rng, rng.integers(nodes // 2, nodes + 1), depth, vocabulary) for _ in range(count)]
    for node in (node for root in roots for node in root.nodes()):
        for choice, child in enumerate(node.children.values()):
            child.first_choice = rng.choice([0, 2] if choice else [1, 1, 1, 2])
    return as_arrays(roots, nodes + 3, depth)


def check(backend, rng, tree, max_rows, total, vocabulary, accuracy=0.9):
    xp, found, expected = backend.arrays, backend.verification, VerificationOps(FixedShapes())
    count, own_tree = len(tree.tokens), tree._make(map(xp.upload, tree))
    inputs = rng.integers(100, size=count), np.minimum(rng.integers(0, 3 * max_rows + 1, count), max_rows)
    selection = expected.select(tree, *inputs, max_rows, total)
    own_selection = found.select(own_tree, *map(xp.upload, inputs), max_rows, total)
    assert_same(xp, own_selection, selection)

    drawn = rng.integers(-1, vocabulary, len(selection.tokens))
    for row in np.nonzero((selection.parents >= 0) & (rng.random(len(drawn)) < accuracy))[0]:
        drawn[selection.parents[row]] = selection.tokens[row]
    accepted = expected.accept(selection, drawn)
    own_accepted = found.accept(own_selection, xp.upload(drawn))
    assert_same(xp, own_accepted, accepted)
    assert_same(xp, found.review(own_tree, own_accepted.tokens), expected.review(tree, accepted.tokens))
    return accepted


@pytest.mark.parametrize("seed", range(20))
def test_the_kernels_select_accept_and_review_as_the_array_form_does(cuda, seed):
    rng = np.random.default_rng(seed)
    tree = random_trees(rng, count=1 + seed % 4, nodes=int(rng.integers(16)), depth=seed % 5, vocabulary=3)
    check(cuda(), rng, tree, int(rng.integers(1, 12)), int(rng.integers(24)), vocabulary=3)


@pytest.mark.parametrize(("count", "nodes", "max_rows", "total"), [(2, 150, 140, 330), (9, 140, 130, 500)])
def test_batches_that_are_larger_than_the_kernels_tiles(cuda, count, nodes, max_rows, total):
    rng = np.random.default_rng(0)
    check(cuda(), rng, random_trees(rng, count, nodes, depth=19, vocabulary=5), max_rows, total, vocabulary=5)


def test_a_chain_that_is_longer_than_a_tile_is_accepted_beyond_the_tile(cuda):
    rng = np.random.default_rng(0)
    tree = random_trees(rng, count=6, nodes=80, depth=20, vocabulary=1)
    assert check(cuda(), rng, tree, 20, 120, vocabulary=1, accuracy=1).counts.max() > 16
