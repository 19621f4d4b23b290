"""Drawing on the device, against the CPU's kernel after the host's filters."""

import numpy as np
import pytest
import torch

from foredraft.ops.cpu.backend import CpuBackend
from foredraft.ops.cuda.results import CudaResults
from foredraft.ops.cuda.stream import Stream
from foredraft.ops.logits import Draw, OnDevice, with_width
from foredraft.ops.noise import gumbel_noise
from foredraft.sampling.filters import truncate


@pytest.fixture
def place(cuda):
    def on_device(logits):
        stream = Stream(torch.device(cuda().device))
        with stream.use():
            values = torch.from_numpy(logits).to(stream.device)
        return OnDevice(CudaResults(values, stream), logits.shape[1], range(len(logits)), logits.shape[1])

    return on_device


def on_host(logits, draw):
    if draw.truncates:
        logits = truncate(logits, draw.temperature, min_p=draw.min_p, top_k=draw.top_k, top_p=draw.top_p)
    return CpuBackend(1).gumbel_top_k(logits, draw.temperature, draw.key, draw.count, draw.inverse_temperature)


def assert_agree(place, logits, draws):
    rows = list(place(logits))
    for row, draw in zip(rows, draws, strict=True):
        row.expect(draw)
    for row, values, draw in zip(rows, logits, draws, strict=True):
        (tokens, probs), expected = row.gumbel_top_k(draw), on_host(values, draw)
        assert tokens == expected[0], draw
        assert probs == pytest.approx(expected[1], abs=1e-4)


@pytest.mark.parametrize("size", [1, 5, 2048, 5000, 49_152])
def test_draws_what_the_cpu_draws(place, size):
    keys = [0, 2**64 - 1, 2**63 + 12345, 2**31]
    draws = [Draw(heat, key, 1 + 2 * number, 1.5) for heat in (0, 0.7, 50) for number, key in enumerate(keys)]
    assert_agree(place, np.random.default_rng(size).normal(0, 3, (len(draws), size)).astype(np.float32), draws)


def test_the_noise_is_the_references(place):
    """With flat logits, the whole order is that of the noise, and the probabilities give its values."""
    noise = gumbel_noise(2**40 + 7, range(300))
    tokens, probs = place(np.zeros((1, 300), np.float32))[0].gumbel_top_k(Draw(1, 2**40 + 7, 300, 1))
    assert tokens == np.argsort(-noise).tolist()
    assert np.log(probs) - np.log(probs[0]) == pytest.approx(noise[tokens] - noise.max(), abs=1e-4)


@pytest.mark.parametrize("top_ks", [[0, 1, 20, 10**30, -1], [1, 20, 5]], ids=["sorted whole", "top only"])
@pytest.mark.parametrize("rounded", [False, True], ids=["distinct", "tied"])
def test_truncates_as_the_host_does(place, top_ks, rounded):
    cuts = [(min_p, top_k, top_p) for min_p in (0, 0.05) for top_k in top_ks for top_p in (1, 0.9, 0.5, 0.01)]
    draws = [Draw(0.8, key, 30, 1, *cut) for key, cut in enumerate(cuts)] + [Draw(0, 0, 30, 1, 0.5, 2, 0.5)]
    logits = np.random.default_rng(0).normal(0, 2, (len(draws), 700)).astype(np.float32)
    assert_agree(place, logits.round() if rounded else logits, draws)


def test_the_lowest_id_wins_a_tie_across_blocks(place):
    logits = np.zeros((1, 5000), np.float32)
    logits[0, [4500, 70, 2050]] = 1
    assert place(logits)[0].gumbel_top_k(Draw(0, 0, 5, 1))[0] == [70, 2050, 4500, 0, 1]


@pytest.mark.parametrize("draw", [Draw(0, 1, 3, 1), Draw(1, 1, 3, 1), Draw(1, 1, 3, 1, 0.1, 5, 0.5)], ids=str)
def test_impossible_tokens_are_never_listed(place, draw):
    logits = np.array([[-np.inf, np.nan] * 1500] * 2, np.float32)
    logits[1, 2077] = -1e30
    assert [row.gumbel_top_k(draw)[0] for row in place(logits)] == [[], [2077]]


def test_another_vocabulary_is_cut_or_filled(place):
    logits = place(np.arange(12, dtype=np.float32).reshape(2, 6))
    assert with_width(logits, 4)[1].gumbel_top_k(Draw(0, 0, 2, 1))[0] == [3, 2]
    assert np.asarray(with_width(logits, 8)[1:]).tolist() == [[6, 7, 8, 9, 10, 11, -np.inf, -np.inf]]
