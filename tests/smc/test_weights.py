"""SMC-SD's resampling, with no model."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from foredraft.accept.smc import Population, systematic


def weighted(weights):
    population = Population(len(weights))
    assert population.reweigh([math.log(weight) if weight else -math.inf for weight in weights])
    return population


def test_the_notes_test_vector():
    population = weighted([0.1, 0.2, 0.6, 0.1])
    assert population.effective_size == pytest.approx(2.381, abs=5e-4)
    assert population.resample(0.5) == [1, 2, 2, 2]
    assert population.weights == [0.25] * 4
    assert population.log_normaliser == pytest.approx(math.log(0.25))


@given(st.lists(st.floats(0, 1) | st.just(0.0), min_size=1, max_size=64).filter(any), st.floats(0, 1, exclude_max=True))
def test_offspring_are_the_floor_or_ceiling_of_their_share(weights, uniform):
    probs, size = weighted(weights).weights, len(weights)
    ancestors = systematic(probs, uniform, size)
    for particle, share in enumerate(probs):
        assert math.floor(size * share - 1e-9) <= ancestors.count(particle) <= math.ceil(size * share + 1e-9)
        assert share or particle not in ancestors


def test_weights_that_would_all_be_zero_are_left_as_they_were():
    population = weighted([0.0, 1e-300, 3e-300])
    assert not population.reweigh([0.0, -math.inf, -math.inf])
    assert population.weights == pytest.approx([0, 0.25, 0.75])
    assert population.collapse(0.2) == [1, 1, 1]
