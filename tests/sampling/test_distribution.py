import numpy as np
import pytest
import torch

from foredraft.sampling.distribution import Distribution


@pytest.mark.parametrize("temperature", [1e-6, 0.7, 1e9])
@pytest.mark.parametrize("power", [0.01, 1, 100])
def test_agrees_with_a_whole_softmax(cpu, temperature, power):
    logits = np.random.default_rng(0).normal(5, 3, 5000).astype(np.float32)
    logits[7] = -np.inf
    expected = (torch.from_numpy(logits).double() / temperature).log_softmax(0)
    distribution = Distribution(logits, temperature, 0, cpu.gumbel_top_k)
    assert [distribution.logprob(token) for token in range(20)] == pytest.approx(expected[:20].tolist(), abs=1e-4)
    total = float((power * expected).logsumexp(0))
    assert distribution.log_power_sum(power) == pytest.approx(total, rel=1e-5, abs=1e-4)
