import numpy as np
import pytest
from mixtures import ROUTINGS, ROWS, mixture

from foredraft.ops.cpu.backend import CpuBackend
from foredraft.ops.dtype import DType
from foredraft.ops.protocol import Routing
from foredraft.ops.reference.backend import ReferenceBackend


@pytest.mark.parametrize("routing", ROUTINGS.values(), ids=ROUTINGS)
@pytest.mark.parametrize("activation", ["silu", "gelu_tanh", "clamped_swiglu"])
def test_agrees_with_the_reference(cpu, routing, activation):
    expected = mixture(ReferenceBackend(), DType.F32, routing, activation)(range(ROWS))
    for dtype, tolerance in [(DType.F32, 5e-6), (DType.Q8_0, 0.03)]:
        actual = mixture(cpu, dtype, routing, activation)(range(ROWS))
        assert np.abs(actual - expected).max() < tolerance * np.abs(expected).max()


@pytest.mark.parametrize("dtype", [DType.BF16, DType.Q8_0, DType.Q4_0], ids=str)
def test_a_row_has_the_same_bits_in_any_company_on_any_threads(instruction_set, dtype):
    backends = CpuBackend(1, instruction_set, streams=4), CpuBackend(3, instruction_set, streams=1)
    single, threaded = (mixture(backend, dtype, ROUTINGS["renormalised"]) for backend in backends)
    alone, generator = np.concatenate([single([row]) for row in range(ROWS)]), np.random.default_rng(0)
    for count in [1, 2, 7, 30, ROWS]:
        numbers = generator.permutation(ROWS)[:count]
        assert np.array_equal(threaded(numbers), alone[numbers]), count


@pytest.mark.parametrize(("logits", "like"), [([1] * 5, [2, 1, 1, 1, 1]), ([np.nan, 0, 1, 0, 0], [0, 0, 1, 0, 0])])
def test_the_first_expert_wins_a_tie_and_nan_loses(cpu, logits, like):
    actual, expected = (
        mixture(cpu, DType.F32, Routing(top_k=1, renormalize=True), router=each)([0, 1]) for each in (logits, like)
    )
    assert np.array_equal(actual, expected)
