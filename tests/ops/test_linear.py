import numpy as np
import pytest
import torch

from foredraft.ops.backend import CacheShape, Norm
from foredraft.ops.cpu import CpuBackend
from foredraft.ops.reference import ReferenceBackend
from foredraft.ops.rows import Rows

DTYPES = [torch.bfloat16, torch.float16, torch.float32, torch.int8]
ROWS = 150  # more than the kernel takes at once


def layer(backend, dtype, outputs, inputs, *, fused=False, gated=False):
    """A function from row numbers to their outputs. The same arguments give the same numbers on any back end."""
    generator = torch.Generator().manual_seed(0)

    def random(*shape):
        return torch.randn(shape, generator=generator)

    def table(values):
        matrix = backend.matrix(*values.shape, torch.float32)
        matrix.load(0, values)
        return matrix

    x, residual = table(random(ROWS, inputs)), table(random(ROWS, outputs))
    weights = random((1 + gated) * outputs, inputs) / inputs**0.5
    matrix = backend.matrix(outputs, inputs, dtype, gated=gated)
    split = len(weights) // 3
    matrix.load(split, weights[split:])
    matrix.load(0, weights[:split])
    norm = Norm(1 + random(inputs) / 4, 1e-2) if fused else None
    if fused:
        matrix.load_bias(random(len(weights)))

    def forward(ops):
        return [ops.linear(ops.embed(x), matrix, norm=norm, residual=ops.embed(residual) if fused else None)]

    run = backend.compile(forward, backend.kv_store(CacheShape(1, 1, 2), 10))

    def apply(numbers):
        rows = Rows(outputs=list(range(len(numbers))))
        rows.add_sequence(list(range(10)), list(numbers))
        return run(rows)[0]

    return apply


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (32, 64), (17, 63), (95, 129), (40, 700)])
@pytest.mark.parametrize(("fused", "gated"), [(False, False), (True, False), (True, True)])
def test_agrees_with_the_reference(cpu, dtype, outputs, inputs, fused, gated):
    exact = torch.float32 if dtype == torch.int8 else dtype
    expected = layer(ReferenceBackend(), exact, outputs, inputs, fused=fused, gated=gated)(range(ROWS))
    actual = layer(cpu, dtype, outputs, inputs, fused=fused, gated=gated)(range(ROWS))
    assert np.abs(actual - expected).max() < (0.02 if dtype == torch.int8 else 5e-6) * np.abs(expected).max()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("gated", [False, True])
def test_a_row_has_the_same_bits_in_any_company_on_any_threads(instruction_set, dtype, gated):
    single = layer(CpuBackend(1, instruction_set), dtype, 75, 200, fused=True, gated=gated)
    alone = np.concatenate([single([row]) for row in range(ROWS)])
    threaded = layer(CpuBackend(3, instruction_set), dtype, 75, 200, fused=True, gated=gated)
    generator = np.random.default_rng(0)
    for count in [*range(1, 28), 127, 128, 129, ROWS]:
        numbers = generator.permutation(ROWS)[:count].tolist()
        assert np.array_equal(threaded(numbers), alone[numbers]), count


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("source", DTYPES[:3], ids=str)
def test_an_embedding_reads_the_packed_weights_back(cpu, dtype, source):
    values = torch.randn(70, 45, generator=torch.Generator().manual_seed(0))
    values[3] *= 1e-6  # subnormal in fp16
    values = values.to(source).float()
    table = cpu.matrix(70, 45, dtype)
    table.load(0, values.to(source))
    rows = Rows(outputs=list(range(70)))
    rows.add_sequence(list(range(5)), list(range(70)))
    actual = cpu.compile(lambda ops: [ops.embed(table)], cpu.kv_store(CacheShape(1, 1, 2), 5))(rows)[0]
    if dtype == torch.int8:
        assert (np.abs(actual - values.numpy()).max(1) <= values.abs().amax(1).numpy() / 250).all()
    else:
        assert np.array_equal(actual, values.to(dtype).float().numpy())


def test_8_bit_products_at_their_largest_do_not_saturate(cpu):
    """Without VNNI, pairs of products are added in 16 bits."""
    signs = np.array([[1] * 64, [-1] * 64, [1, 1, -1, -1] * 16], np.float32)
    matrix = cpu.matrix(3, 64, torch.int8)
    matrix.load(0, torch.from_numpy(signs))
    run = cpu.compile(lambda ops: [ops.linear(ops.vectors(64), matrix)], cpu.kv_store(CacheShape(1, 1, 2), 1))
    rows = Rows(vectors=signs)
    rows.add_sequence([0], [0] * 3)
    assert run(rows)[0] == pytest.approx(signs @ signs.T, abs=0.5)
