"""The output of SMC-SD in the paper's form, through the real engine, against values that enumeration gives."""

import itertools
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from engines import assert_idle
from tiny import save_context_free_model
from transformers import AutoModelForCausalLM

from foredraft import LLM, SamplingParams, SMCParams

TOLERANCE = 0.014


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    def make(p, q):
        target, draft = (save_context_free_model(tmp_path_factory.mktemp("toy"), each) for each in (p, q))
        return LLM(target, method="smc", draft=draft, draft_tokens=1, max_batch=128, threads=1)

    return make


@pytest.fixture(scope="module")
def skewed(toy):
    return toy([0.5, 0.5], [0.8, 0.2])


def sample(llm, count, tokens, prompt=(0,), fields=None, **smc):
    params = SamplingParams(n=100, max_tokens=tokens, temperature=1, smc=SMCParams(guard=0, **smc), **fields or {})
    seeds = range(math.ceil(count / 100))
    results = llm.generate([list(prompt)] * len(seeds), [replace(params, seed=seed) for seed in seeds])
    assert_idle(llm)
    return results


def chances_of_zero(results, position):
    """For each result, the chance that the particle which it returns has token 0 there."""
    return np.array([sum(p.weight for p in result.smc.particles if p.token_ids[position] == 0) for result in results])


def check(results, position, expected):
    """The runs are enough for the tolerance to be three standard errors or more, and the draw follows the weights."""
    chances = chances_of_zero(results, position)
    assert 3 * chances.std() / len(chances) ** 0.5 < TOLERANCE
    assert chances.mean() == pytest.approx(expected, abs=TOLERANCE)
    drawn = sum(result.token_ids[position] == 0 for result in results)
    assert abs(drawn - chances.sum()) <= 4 * (chances * (1 - chances)).sum() ** 0.5 + 1e-6


@pytest.mark.slow_unless(particles=[8])
@pytest.mark.parametrize(
    ("particles", "expected", "runs"),
    [(1, 0.8, 8000), (2, 0.704, 7500), (4, 0.617832, 5400), (8, 0.560769, 2800), (64, 0.507386, 400)],
)
def test_one_round(skewed, particles, expected, runs):
    results = sample(skewed, runs, 3, particles=particles)
    check(results, 1, expected)
    for position in (0, 2):  # the first token and the bonus are the target's
        assert abs(np.mean([result.token_ids[position] for result in results]) - 0.5) < 2 / runs**0.5
    normalisers = np.exp([result.smc.log_normaliser for result in results])
    assert abs(normalisers.mean() - 1) < 4 * 0.75 / (runs * particles) ** 0.5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("threshold", "particles", "expected", "runs"),
    [(0, 1, 0.8, 8000), (0, 2, 0.712132, 7500), (0, 4, 0.634985, 6000), (1, 2, 0.704, 9000), (1, 4, 0.617832, 7500)],
)
def test_two_rounds(skewed, threshold, particles, expected, runs):
    results = sample(skewed, runs, 4, particles=particles, threshold=threshold)
    for position in (1, 3):
        check(results, position, expected)
    assert any(result.smc.resampling_rate for result in results) == (threshold == 1)
    assert np.mean(np.exp([result.smc.log_normaliser for result in results])) == pytest.approx(1, abs=0.06)


@pytest.mark.parametrize(("particles", "threshold"), [(1, 1), (2, 0.5), (4, 0.5)])
def test_these_never_resample_in_two_rounds_and_so_equal_a_threshold_of_zero(skewed, particles, threshold):
    never, these = (sample(skewed, 200, 4, particles=particles, threshold=each) for each in (0, threshold))
    assert [result.smc for result in these] == [result.smc for result in never]


@pytest.mark.slow_unless(particles=[4, 8, 64])
@pytest.mark.parametrize(
    ("particles", "expected", "runs"),
    [(1, 0.5, 12000), (2, 0.7, 8000), (4, 0.828571, 2800), (8, 0.875488, 700), (64, 0.897680, 200)],
)
def test_a_power_target(toy, particles, expected, runs):
    results = sample(toy([0.75, 0.25], [0.5, 0.5]), runs, 3, particles=particles, power=2, threshold=0)
    check(results, 1, expected)
    for position in (0, 2):
        assert abs(np.mean([result.token_ids[position] for result in results]) - 0.1) < 1.2 / runs**0.5
    for result in results[:100]:  # the two tokens of the target's own add log 0.625 each
        gains = [(0.75, 0.25)[particle.token_ids[1]] ** 2 / 0.5 for particle in result.smc.particles]
        assert result.smc.log_normaliser == pytest.approx(2 * -0.470004 + math.log(np.mean(gains)), abs=1e-5)
    assert any(len({p.token_ids[0] for p in result.smc.particles}) > 1 for result in results) == (particles > 1)


def test_a_perfect_drafter_leaves_the_weights_alone(toy):
    results = sample(toy([0.5, 0.5], [0.5, 0.5]), 500, 9, particles=4, threshold=1, draft_tokens=3)
    assert {(r.smc.log_normaliser, r.smc.effective_sample_size, r.smc.resampling_rate) for r in results} == {(0, 4, 0)}
    assert np.abs(np.mean([result.token_ids for result in results], 0) - 0.5).max() < 2 / 500**0.5


@pytest.mark.slow
def test_with_context_the_distance_from_the_target_falls_as_particles_grow(target, stranger):
    allowed, prompt = [97, 98, 99], [5, 6]
    texts = torch.tensor([[*prompt, *each] for each in itertools.product(allowed, repeat=4)])
    logits = AutoModelForCausalLM.from_pretrained(target).requires_grad_(False)(texts).logits[:, 1:-1, allowed]
    truth = logits.softmax(-1).gather(2, texts[:, 2:, None] - allowed[0]).prod(1).flatten().numpy()
    places = {tuple(text[2:]): place for place, text in enumerate(texts.tolist())}
    llm, distances = LLM(target, method="smc", draft=stranger, max_batch=64, threads=1), []
    for particles, runs in ((1, 1500), (4, 1000), (16, 500), (64, 300)):
        fields, seen = {"logit_bias": dict.fromkeys(allowed, 100)}, np.zeros(len(truth))
        for result in sample(llm, runs, 4, prompt, fields, particles=particles, draft_tokens=1):
            for particle in result.smc.particles:
                seen[places[tuple(particle.token_ids)]] += particle.weight / runs
        distances.append(np.abs(seen - truth).sum() / 2)
    assert all(later < earlier - 0.03 for earlier, later in itertools.pairwise(distances)), distances
