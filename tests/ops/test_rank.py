import numpy as np
import pytest

from foredraft.ops.noise import gumbel_noise
from foredraft.ops.reference.backend import ReferenceBackend


@pytest.mark.parametrize("size", [1, 5, 64, 1000, 49_152])
@pytest.mark.parametrize("temperature", [0, 0.7, 50])
def test_agrees_with_the_reference(cpu, size, temperature):
    generator = np.random.default_rng(size)
    for key in [0, 2**64 - 1, *generator.integers(2**63, size=3).tolist()]:
        logits = generator.normal(0, 3, size).astype(np.float32)
        tokens, shares = cpu.gumbel_top_k(logits, temperature, key, 7, 1.5)
        expected_tokens, expected_shares = ReferenceBackend().gumbel_top_k(logits, temperature, key, 7, 1.5)
        assert tokens == expected_tokens
        assert shares == pytest.approx(expected_shares, abs=1e-4)


def test_the_lowest_id_wins_a_tie(cpu):
    logits = np.zeros(200, np.float32)
    logits[[150, 70, 71]] = 1
    assert cpu.gumbel_top_k(logits, 0, 0, 5, 1)[0] == [70, 71, 150, 0, 1]


@pytest.mark.parametrize("temperature", [0, 1])
def test_impossible_tokens_are_never_listed(cpu, temperature):
    logits = np.array([-np.inf, np.nan] * 50, np.float32)
    assert cpu.gumbel_top_k(logits, temperature, 1, 3, 1) == ([], [])
    logits[77] = -1e30
    assert cpu.gumbel_top_k(logits, temperature, 1, 3, 1)[0] == [77]


def test_the_noise_is_gumbel_and_unrelated_between_keys_and_neighbours():
    size = 400_000
    first, second = gumbel_noise(1, range(size)), gumbel_noise(2**32 + 1, range(size))
    distance = np.abs(np.exp(-np.exp(-np.sort(first))) - np.arange(size) / size).max()
    assert distance < 1.95 / size**0.5  # Kolmogorov-Smirnov at 0.1%
    for other in (second, np.roll(first, 1), np.roll(first, 16)):
        assert abs(np.corrcoef(first, other)[0, 1]) < 4 / size**0.5


def test_a_long_tail_gets_its_share_of_the_draws(cpu):
    logits = np.zeros(5001, np.float32)
    logits[0] = np.log(5000)
    keys = np.random.default_rng(0).integers(2**64, size=4000, dtype=np.uint64).tolist()
    share = np.mean([cpu.gumbel_top_k(logits, 1, key, 1, 1)[0] != [0] for key in keys])
    assert share == pytest.approx(0.5, abs=4 * 0.5 / len(keys) ** 0.5)
