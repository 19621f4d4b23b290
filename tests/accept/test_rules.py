import itertools
from collections import Counter

import numpy as np
import pytest

from foredraft.accept.match import match
from foredraft.accept.rejection import rejection

TARGET, DRAFT = np.float32([0.5, 0.25, 0.25, 0]), np.float32([0.125, 0.5, 0, 0.375])


def test_match_follows_the_branch_that_the_target_draws():
    children = [{5: 1, 6: 2}, {7: 3}, {7: 4}, {}, {}]
    assert list(match(children, {0: 6, 2: 7, 4: 9}.get)) == [(6, 2), (7, 4), (9, None)]
    assert list(match(children, {0: 7}.get)) == [(7, None)]


def test_rejection_gives_exactly_the_targets_distribution():
    """Every probability is a multiple of the grid's step, so the grid integrates exactly."""
    grid = (np.arange(40) + 0.5) / 40
    mass = Counter()
    for token, accept, residual in itertools.product(range(4), grid, grid):
        uniform = {"accept": accept, "residual": residual}.get
        first, _ = next(rejection([(token, DRAFT)], lambda _: TARGET, uniform, None))
        mass[first] += float(DRAFT[token]) / len(grid) ** 2
    assert [mass[token] for token in range(4)] == pytest.approx(TARGET)


def test_rejection_stops_at_the_first_miss_and_otherwise_adds_a_token():
    def walk(tokens):
        return list(rejection([(token, DRAFT) for token in tokens], lambda _: TARGET, lambda _: 0.1, lambda n: 10 + n))

    assert walk([0, 1]) == [(0, 1), (1, 2), (12, None)]
    assert walk([0, 3, 1]) == [(0, 1), (0, None)]
