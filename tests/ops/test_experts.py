import numpy as np
import pytest

from foredraft.ops.cache_spec import LayerCache
from foredraft.ops.cpu.backend import CpuBackend
from foredraft.ops.dtype import DType
from foredraft.ops.protocol import Norm, Routing
from foredraft.ops.reference.backend import ReferenceBackend
from foredraft.ops.rows import Rows

ROWS, WIDTH, INNER, EXPERTS = 300, 96, 48, 5  # An expert gets more rows than the kernel takes at once.
ROUTINGS = {
    "one": Routing(top_k=1, renormalize=False),
    "renormalised": Routing(top_k=3, renormalize=True),
    "all, scaled": Routing(top_k=EXPERTS, renormalize=True, scales=np.float32([1, 2, 0, -1, 0.5])),
}


def mixture(backend, dtype, routing, activation="silu", router=None):
    """A function from row numbers to their outputs. The same arguments give the same numbers on any back end."""
    generator = np.random.default_rng(0)

    def random(*shape):
        return generator.normal(size=shape).astype(np.float32)

    def matrix(outputs, inputs, gated):
        result = backend.matrix(outputs, inputs, dtype, gated=gated)
        result.load(0, 4 * random((1 + gated) * outputs, inputs) / inputs**0.5)  # Some gates reach gpt-oss's limit.
        result.load_bias(random((1 + gated) * outputs))
        return result

    inputs, norm = random(ROWS, WIDTH + EXPERTS), Norm(1 + random(WIDTH) / 4, 1e-2)
    if router is not None:
        inputs[:, WIDTH:] = router
    matrices = matrix(EXPERTS * INNER, WIDTH, True), matrix(EXPERTS * WIDTH, INNER, False)

    def forward(ops):
        both = ops.input_embeds(WIDTH + EXPERTS)
        x, logits = ops.columns(both, 0, WIDTH), ops.columns(both, WIDTH, EXPERTS)
        return [ops.experts(x, logits, *matrices, norm=norm, activation=activation, routing=routing)]

    run = backend.compile(forward, backend.kv_store((LayerCache(1, 2),), 19))

    def apply(numbers):
        rows = Rows(input_embeds=inputs[numbers])
        rows.add_sequence(list(range(19)), [0] * len(numbers))
        return run(rows)[0]

    return apply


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
