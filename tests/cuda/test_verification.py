"""The kernels against the array form, which tests/drafters/test_verification.py checks."""

import numpy as np
import pytest
from padding import FixedShapes
from random_trees import check_verification, random_trees

from foredraft.ops.verification import VerificationOps


def check(backend, *arguments, **settings):
    reference = VerificationOps(FixedShapes())
    return check_verification(backend.arrays, backend.verification, reference, *arguments, **settings)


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
