import numpy as np
import pytest
from mixtures import ROUTINGS, ROWS, mixture

from foredraft.ops.dtype import DType
from foredraft.ops.protocol import Routing
from foredraft.ops.reference.backend import ReferenceBackend


@pytest.mark.parametrize(
    ("routing", "activation"),
    list(zip(ROUTINGS.values(), ["silu", "gelu_tanh", "clamped_swiglu"], strict=True)),
    ids=ROUTINGS,
)
@pytest.mark.parametrize(("dtype", "tolerance"), [(DType.F32, 5e-6), (DType.F16, 2e-3), (DType.Q8_0, 0.02)], ids=str)
def test_agrees_with_the_reference(cuda, routing, activation, dtype, tolerance):
    expected = mixture(ReferenceBackend(), DType.F32, routing, activation)(range(40))
    actual = mixture(cuda(), dtype, routing, activation)(range(40))
    assert np.abs(actual - expected).max() < tolerance * np.abs(expected).max()


@pytest.mark.parametrize("dtype", [DType.BF16, DType.Q4_0], ids=str)
def test_a_row_has_the_same_bits_in_any_company(cuda, dtype):
    apply, generator = mixture(cuda(), dtype, ROUTINGS["all, scaled"]), np.random.default_rng(0)
    together = apply(range(ROWS))
    for count in [1, 2, 7, 30]:
        numbers = generator.permutation(ROWS)[:count]
        assert np.array_equal(apply(numbers), together[numbers]), count


@pytest.mark.parametrize(
    ("logits", "like"),
    [([1] * 5, [2, 1, 1, 1, 1]), ([np.nan, 0, 1, 0, 0], [0, 0, 1, 0, 0]), ([np.nan] * 5, [1, 0, 0, 0, 0])],
)
def test_the_first_expert_wins_a_tie_and_nan_loses(cuda, logits, like):
    routing = Routing(top_k=1, renormalize=True)
    assert np.array_equal(*(mixture(cuda(), DType.F32, routing, router=each)([0, 1]) for each in (logits, like)))
