import itertools
from collections import Counter

import numpy as np
import pytest

from foredraft.accept.rejection import rejection

TARGET, DRAFT = np.float32([0.5, 0.25, 0.25, 0]), np.float32([0.125, 0.5, 0, 0.375])


def test_rejection_gives_exactly_the_targets_distribution():
    """Every probability is a multiple of the grid's step, so the grid integrates exactly."""
    grid = (np.arange(40) + 0.5) / 40
    mass = Counter()
    for token, accept, residual in itertools.product(range(4), grid, grid):
        uniform = {"accept": accept, "residual": residual}.get
        first = rejection(token, DRAFT, TARGET, uniform)
        mass[first] += float(DRAFT[token]) / len(grid) ** 2
    assert [mass[token] for token in range(4)] == pytest.approx(TARGET)


def test_rejection_keeps_a_likely_token_and_replaces_an_impossible_one():
    assert [rejection(token, DRAFT, TARGET, lambda _: 0.1) for token in (0, 1, 3)] == [0, 1, 0]
    assert rejection(3, TARGET, TARGET, lambda _: 0.1) is None
