"""The C++ form against the array form, which tests/drafters/test_verification.py checks."""

from contextlib import suppress

import numpy as np
import pytest
from random_trees import check_verification, random_trees

from foredraft.ops.arrays import Arrays
from foredraft.ops.cpu.verification import CpuVerificationOps
from foredraft.ops.verification import VerificationOps

HOST = Arrays()
NATIVE = CpuVerificationOps(HOST)


def test_the_native_form_selects_accepts_and_reviews_as_the_array_form_does():
    for seed in range(300):
        rng = np.random.default_rng(seed)
        tree = random_trees(rng, count=1 + seed % 4, nodes=int(rng.integers(30)), depth=seed % 7, vocabulary=3)
        max_rows, total = int(rng.integers(1, 20)), int(rng.integers(40))
        check_verification(HOST, NATIVE, VerificationOps(HOST), rng, tree, max_rows, total, vocabulary=3)


@pytest.mark.parametrize("name", ["parents", "depths", "ancestors", "path_probs"])
def test_a_tree_of_arbitrary_bits_is_refused_or_left_alone(name):
    rng, tokens = np.random.default_rng(0), np.array([9, 9])
    good = random_trees(rng, count=2, nodes=8, depth=3, vocabulary=2)
    field = getattr(good, name)
    for _ in range(50):
        bits = rng.bytes(field.nbytes)
        tree = good._replace(**{name: np.frombuffer(bytearray(bits), field.dtype).reshape(field.shape)})
        with suppress(ValueError):
            selection = NATIVE.select(tree, tokens, tokens, 6, 10)
            NATIVE.accept(selection, selection.tokens)
        with suppress(ValueError):
            NATIVE.review(tree, np.zeros((2, 4), np.int64))
        assert getattr(tree, name).tobytes() == bits


@pytest.mark.parametrize(("name", "value"), [("requests", 2), ("depths", 4), ("depths", -1), ("parents", 0)])
def test_a_selection_with_an_index_out_of_range_is_refused(name, value):
    tree, tokens = random_trees(np.random.default_rng(0), count=2, nodes=8, depth=3, vocabulary=2), np.array([9, 9])
    selection = NATIVE.select(tree, tokens, tokens, 6, 10)
    getattr(selection, name)[0] = value
    with pytest.raises(ValueError, match="out of range"):
        NATIVE.accept(selection, selection.tokens)
