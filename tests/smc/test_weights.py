"""SMC-SD's resampling, with no model."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from foredraft.accept.smc import Populations


def weighted(weights):
    """The request of interest comes first. A wider one pads it."""
    size = len(weights)
    populations = Populations(np.zeros((2, size + 2)), np.array([size, size + 2]), np.zeros(2))
    logs = [math.log(weight) if weight else -math.inf for weight in [*weights, 0, 0]]
    assert not populations.reweigh(np.array([logs, range(size + 2)])).any()
    return populations


def resample(populations, uniform, **settings):
    """Resample the first request. The padding and the other request stay as they are."""
    size, other = populations.sizes[0], populations.weights[1]
    first, second = populations.resample(np.array([True, False]), np.array([uniform, 0]), **settings).tolist()
    assert (first[size:], second) == ([size, size + 1], list(range(size + 2)))
    assert populations.weights[1].tolist() == other.tolist()
    return first[:size]


def test_the_notes_test_vector():
    populations = weighted([0.1, 0.2, 0.6, 0.1])
    assert populations.effective_sizes[0] == pytest.approx(2.381, abs=5e-4)
    assert resample(populations, 0.5) == [1, 2, 2, 2]
    assert populations.weights[0].tolist() == [0.25] * 4 + [0, 0]
    assert populations.log_normalisers[0] == pytest.approx(math.log(0.25))


@given(st.lists(st.floats(0, 1) | st.just(0.0), min_size=1, max_size=64).filter(any), st.floats(0, 1, exclude_max=True))
def test_offspring_are_the_floor_or_ceiling_of_their_share(weights, uniform):
    populations, size = weighted(weights), len(weights)
    probs, ancestors = populations.weights[0], resample(populations, uniform)
    for particle, share in enumerate(probs):
        assert math.floor(size * share - 1e-9) <= ancestors.count(particle) <= math.ceil(size * share + 1e-9)
        assert share or particle not in ancestors


def test_weights_that_would_all_be_zero_are_left_as_they_were():
    populations = weighted([0.0, 1e-300, 3e-300])
    assert populations.reweigh(np.array([0, -math.inf, -math.inf, 0, 0])).tolist() == [True, False]
    assert populations.weights[0] == pytest.approx([0, 0.25, 0.75, 0, 0])
    assert resample(populations, 0.2, to_one=True) == [1, 1, 1]
