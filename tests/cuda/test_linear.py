"""The linear layer with its norm and gate, and the embedding, for every type of weights."""

import gguf
import numpy as np
import pytest
from blocks_of_weights import dequantise, random_blocks

from foredraft.ops.cache_spec import LayerCache
from foredraft.ops.cpu.backend import CpuBackend
from foredraft.ops.cuda import matrix as matrices
from foredraft.ops.dtype import QUANTIZED, ROTATED, DType
from foredraft.ops.protocol import Norm
from foredraft.ops.reference.backend import ReferenceBackend
from foredraft.ops.rows import BLOCK_OUTPUTS, Rows, block_outputs

ROWS = 140
DTYPES = [dtype for dtype in DType if dtype not in ROTATED.values()]  # Only a CPU has those.
STORED = [dtype for dtype in DTYPES if dtype.quantized]
ERRORS = {DType.F32: 1e-4, DType.BF16: 4e-2}  # All other types multiply in fp16.


def random(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def weights_of(dtype, rows, inputs, size=1.0):
    """Random weights as a file stores them, and as its own library reads them."""
    if dtype is DType.MXFP4:
        stored = gguf.quantize(size * random(rows, inputs), gguf.GGMLQuantizationType.MXFP4).view(dtype.block)
    elif dtype.quantized:
        stored = random_blocks(dtype, rows, inputs, size=size)
    else:
        stored = (size * random(rows, inputs)).astype(dtype.block)
    return stored, dequantise(dtype, stored) if dtype.quantized else stored.astype(np.float32)


def load(backend, dtype, weights, inputs, gated=False):
    matrix = backend.matrix(len(weights) // (1 + gated), inputs, dtype, gated=gated)
    matrix.load(7, weights[7:])
    matrix.load(0, weights[:7])
    return matrix


def runner(backend, forward):
    run = backend.compile(lambda ops: [forward(ops)], backend.kv_store((LayerCache(1, 2),), 1))

    def apply(x=None, tokens=None, blocks=()):
        rows = Rows(input_embeds=x, blocks=blocks)
        rows.add_sequence([0] * 10, tokens or [0] * len(x))
        return np.asarray(run(rows)[0])

    return apply


def layer(backend, dtype, outputs, inputs, gate):
    """On the reference back end, the same weights are in fp32."""
    stored, floats = weights_of(dtype, (2 if gate else 1) * outputs, inputs, inputs**-0.5)
    held = (DType.F32, floats) if isinstance(backend, ReferenceBackend) else (dtype, stored)
    matrix, norm = load(backend, *held, inputs, gated=bool(gate)), Norm(1 + random(inputs) / 4, 1e-2)
    matrix.load_bias(random(len(stored)))

    def forward(ops):
        x, settings = ops.input_embeds(inputs), {"activation": gate} if gate else {}
        return ops.linear(x, matrix, norm=norm, residual=ops.linear(x, matrix, **settings), **settings)

    return runner(backend, forward)


def assert_close(actual, expected, dtype):
    assert np.abs(actual - expected).max() < ERRORS.get(dtype, 4e-3) * np.abs(expected).max()


@pytest.mark.parametrize("rows", [5, 20, 70])
@pytest.mark.parametrize("dtype", [DType.F32, DType.F16, DType.BF16], ids=str)
@pytest.mark.parametrize(("outputs", "inputs", "gate"), [(33, 200, None), (130, 24, "silu"), (40, 72, "gelu_tanh")])
def test_floats_agree_with_the_reference(cuda, rows, dtype, outputs, inputs, gate):
    x = random(rows, inputs)
    assert_close(*(layer(each, dtype, outputs, inputs, gate)(x) for each in (cuda(), ReferenceBackend())), dtype)


@pytest.mark.parametrize("gate", [None, "silu"])
def test_cublas_takes_large_passes_without_row_invariance(cuda, gate):
    backends, x = (cuda(row_invariant=False), cuda(), ReferenceBackend()), random(70, 200)
    actual, invariant, expected = (layer(each, DType.BF16, 33, 200, gate) for each in backends)
    assert_close(actual(x), expected(x), DType.BF16)
    assert not np.array_equal(actual(x), invariant(x))
    assert np.array_equal(actual(x[:5]), invariant(x[:5]))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_each_type_agrees_with_the_reference_and_a_row_has_the_same_bits_in_any_pass(cuda, monkeypatch, dtype):
    """The inputs end inside a step where the type allows it, and make uneven splits."""
    inputs = 512 + max(dtype.block_size, 32)
    x, apply = random(ROWS, inputs), layer(cuda(), dtype, 21, inputs, "silu")
    assert_close(together := apply(x), layer(ReferenceBackend(), dtype, 21, inputs, "silu")(x), dtype)
    assert np.array_equal(apply(x[-1:]), together[-1:])
    monkeypatch.setattr(
        "foredraft.ops.cuda.tiles.MOST_ARRIVALS", 0
    )  # One program now takes all splits, as in a prefill.
    assert np.array_equal(apply(x[3:20]), together[3:20])


@pytest.mark.parametrize("dtype", [DType.F32, DType.BF16, DType.Q4_0], ids=str)
def test_any_number_of_inputs_is_split_without_an_empty_run(cuda, dtype):
    for inputs in (32, 1056, 1536, 2304, 2880):
        x, (stored, floats) = random(1, inputs), weights_of(dtype, 8, inputs)
        matrix = load(backend := cuda(), dtype, stored, inputs)
        actual = runner(backend, lambda ops, matrix=matrix: ops.linear(ops.input_embeds(matrix.inputs), matrix))(x)
        assert_close(actual, x @ floats.T, dtype)


@pytest.mark.parametrize("size", [1e-6, 1, 1e4])
@pytest.mark.parametrize("dtype", STORED, ids=str)
def test_an_embedding_reads_back_what_the_types_own_library_reads(cuda, monkeypatch, dtype, size):
    monkeypatch.setattr(matrices, "_REPACKED_AT_ONCE", 1 << 13)
    inputs = 256 + dtype.block_size
    stored, expected = weights_of(dtype, 70, inputs, size * (1 + 99 * (size < 1)))
    table, tokens = load(backend := cuda(), dtype, stored, inputs), [69, 0, 31, 32, *range(40, 55)]
    actual = runner(backend, lambda ops: ops.embed(table))(tokens=tokens)
    assert np.abs(actual - expected[tokens]).max() <= 1e-3 * np.abs(expected).max()
    assert table.nbytes == backend.matrix_bytes(70, inputs, dtype)


@pytest.mark.parametrize("dtype", STORED, ids=str)
def test_a_real_matrix_takes_about_its_size_in_the_file(cuda, dtype):
    share = cuda().matrix_bytes(4096, 4096, dtype) / (4096 * 4096 * dtype.block.itemsize / dtype.block_size)
    assert 0.98 < share < (1.2 if dtype is DType.Q2_K else 1.06)  # Q2_K's scales and mins take a byte each.


@pytest.mark.parametrize("dtype", QUANTIZED.values(), ids=str)
def test_our_quantiser_gives_the_weights_that_it_gives_on_the_cpu(cuda, dtype):
    def read_back(backend):
        table = backend.matrix(40, 70, dtype)
        table.fold_norm_scales(Norm(np.exp(random(70)), 0))
        table.load(0, random(40, 70))
        return runner(backend, lambda ops: ops.embed(table))(tokens=list(range(40)))

    assert np.allclose(read_back(cuda()), read_back(CpuBackend(1)), rtol=1e-3, atol=0)


@pytest.mark.parametrize("dtype", [DType.F16, DType.BF16, DType.Q4_K, DType.MXFP4], ids=str)
def test_activations_beyond_the_range_of_fp16_are_right_beside_tiny_ones(cuda, dtype):
    x, (stored, floats) = random(4, 256) * np.float32([[1e12], [3e5], [1], [1e-12]]), weights_of(dtype, 40, 256)
    x[2, 5] = 1e6
    matrix = load(backend := cuda(), dtype, stored, 256)
    results = runner(backend, lambda ops: ops.linear(ops.input_embeds(256), matrix))(x)
    for actual, expected in zip(results, x @ floats.T, strict=True):
        assert_close(actual, expected, dtype)


@pytest.mark.parametrize("dtype", [DType.BF16, DType.Q6_K], ids=str)
def test_some_blocks_of_outputs_have_the_bits_of_the_whole_layer(cuda, dtype):
    matrix, x = load(backend := cuda(), dtype, weights_of(dtype, 5 * BLOCK_OUTPUTS, 512)[0], 512), random(3, 512)
    whole = runner(backend, lambda ops: ops.linear(ops.input_embeds(512), matrix))(x)
    some = runner(backend, lambda ops: ops.linear_blocks(ops.input_embeds(512), matrix, 5))
    for blocks in ([1, 4], [0, 2, 3]):
        assert np.array_equal(some(x, blocks=blocks)[:, : len(blocks) * BLOCK_OUTPUTS], whole[:, block_outputs(blocks)])
