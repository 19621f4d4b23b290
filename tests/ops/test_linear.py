import gguf
import numpy as np
import pytest
import torch
from blocks_of_weights import dequantise, random_blocks
from linear_layers import CACHE, multiply, read_back

from foredraft.ops.cpu.backend import CpuBackend
from foredraft.ops.dtype import ROTATED, DType
from foredraft.ops.protocol import Norm
from foredraft.ops.reference.backend import ReferenceBackend
from foredraft.ops.reference.ops import TORCH_DTYPES
from foredraft.ops.rows import BLOCK_OUTPUTS, Rows

DTYPES = list(DType)
FLOATS = [DType.BF16, DType.F16, DType.F32]
QUANTIZED = [DType.Q8_0, DType.Q4_0]
MADE_HERE = [*QUANTIZED, *ROTATED.values()]
ONLY_IN_FILES = [each for each in DType if each.quantized and each not in (*MADE_HERE, DType.MXFP4, DType.FP8)]
ROWS = 150  # more than the kernel takes at once


def layer(backend, dtype, outputs, inputs, *, fused=False, gated=False, activation="silu"):
    """A function from row numbers to their outputs. The same arguments give the same numbers on any back end."""
    generator = torch.Generator().manual_seed(0)

    def random(*shape):
        return torch.randn(shape, generator=generator).numpy()

    def table(values):
        matrix = backend.matrix(*values.shape, DType.F32)
        matrix.load(0, values)
        return matrix

    x, residual = table(random(ROWS, inputs)), table(random(ROWS, outputs))
    weights = random((1 + gated) * outputs, inputs) / inputs**0.5
    matrix = backend.matrix(outputs, inputs, dtype, gated=gated)
    if dtype is DType.MXFP4:  # The kernels have no quantiser for it.
        weights = mxfp4_blocks(weights)
    elif dtype in (*ONLY_IN_FILES, DType.FP8):
        weights = random_blocks(dtype, *weights.shape, size=weights.std())
    split = len(weights) // 3
    matrix.load(split, weights[split:])
    matrix.load(0, weights[:split])
    norm = Norm(1 + random(inputs) / 4, 1e-2) if fused else None
    if fused:
        matrix.load_bias(random(len(weights)))

    def forward(ops):
        return [
            ops.linear(
                ops.embed(x), matrix, norm=norm, residual=ops.embed(residual) if fused else None, activation=activation
            )
        ]

    run = backend.compile(forward, backend.kv_store(CACHE, 10))

    def apply(numbers):
        rows = Rows(outputs=list(range(len(numbers))))
        rows.add_sequence(list(range(10)), list(numbers))
        return run(rows)[0]

    return apply


def blocks(dtype, values, scales):
    """Whole numbers [rows, inputs] and their scales [rows, inputs / 32], as a GGUF file stores them."""
    result, groups = np.empty(scales.shape, dtype.block), values.reshape(*scales.shape, 32)
    nibbles = (groups + 8).astype(np.uint8)
    result["scale"] = scales
    result["values"] = groups if dtype is DType.Q8_0 else nibbles[..., :16] | nibbles[..., 16:] << 4
    restored = gguf.dequantize(result.view(np.uint8), gguf.GGMLQuantizationType[dtype.name])
    assert np.array_equal(restored, values * scales.astype(np.float32).repeat(32, 1))
    return result


def mxfp4_blocks(values):
    return gguf.quantize(values, gguf.GGMLQuantizationType.MXFP4).view(DType.MXFP4.block)


@pytest.mark.parametrize("dtype", [*FLOATS, DType.Q8_0], ids=str)
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (32, 64), (17, 63), (95, 129), (40, 700)])
@pytest.mark.parametrize(("fused", "gated"), [(False, False), (True, False), (True, True)])
def test_agrees_with_the_reference(cpu, dtype, outputs, inputs, fused, gated):
    exact = DType.F32 if dtype.quantized else dtype
    expected = layer(ReferenceBackend(), exact, outputs, inputs, fused=fused, gated=gated)(range(ROWS))
    actual = layer(cpu, dtype, outputs, inputs, fused=fused, gated=gated)(range(ROWS))
    assert np.abs(actual - expected).max() < (0.02 if dtype.quantized else 5e-6) * np.abs(expected).max()


@pytest.mark.parametrize("gate", ["gelu_tanh", "sigmoid", "clamped_swiglu"])
def test_other_gates_agree_with_the_reference(cpu, gate):
    actual, expected, silu = (
        layer(backend, DType.F32, 95, 129, gated=True, activation=activation)(range(ROWS))
        for backend, activation in [(cpu, gate), (ReferenceBackend(), gate), (cpu, "silu")]
    )
    assert np.abs(actual - expected).max() < 5e-6 * np.abs(expected).max() < np.abs(silu - expected).mean()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("gated", [False, True])
def test_a_row_has_the_same_bits_in_any_company_on_any_threads(instruction_set, dtype, gated):
    inputs = 200 if dtype in FLOATS + QUANTIZED else max(224, 2 * dtype.block_size)  # A file has only whole blocks.
    single = layer(CpuBackend(1, instruction_set), dtype, 75, inputs, fused=True, gated=gated)
    alone = np.concatenate([single([row]) for row in range(ROWS)])
    threaded = layer(CpuBackend(3, instruction_set), dtype, 75, inputs, fused=True, gated=gated)
    generator = np.random.default_rng(0)
    for count in [*range(1, 28), 127, 128, 129, ROWS]:
        numbers = generator.permutation(ROWS)[:count].tolist()
        assert np.array_equal(threaded(numbers), alone[numbers]), count


@pytest.mark.parametrize("dtype", [*FLOATS, DType.Q8_0], ids=str)
@pytest.mark.parametrize("source", FLOATS, ids=str)
def test_an_embedding_reads_the_packed_weights_back(cpu, dtype, source):
    values = torch.randn(70, 45, generator=torch.Generator().manual_seed(0))
    values[3] *= 1e-6  # subnormal in fp16
    values = values.to(TORCH_DTYPES[source]).float()
    table = cpu.matrix(70, 45, dtype)
    table.load(0, values.numpy().astype(source.block))
    actual = read_back(cpu, table, 70)
    if dtype.quantized:
        assert (np.abs(actual - values.numpy()).max(1) <= values.abs().amax(1).numpy() / 250).all()
    else:
        assert np.array_equal(actual, values.to(TORCH_DTYPES[dtype]).float().numpy())


@pytest.mark.parametrize("storage", QUANTIZED)
def test_products_at_their_largest_do_not_saturate(cpu, storage):
    """Without VNNI, products are added in 16 bits."""
    signs = np.array([[1] * 64, [-1] * 64, [1, 1, -1, -1] * 16], np.float32)
    low, high = (-128, 127) if storage is DType.Q8_0 else (-8, 7)
    values = np.where(signs > 0, high, low).astype(np.int8)
    matrix = cpu.matrix(3, 64, storage)
    matrix.load(0, blocks(storage, values, np.full((3, 2), 1 / high, np.float16)))
    assert multiply(cpu, matrix, signs) == pytest.approx(signs @ values.T / high, abs=0.6)


def test_neighbouring_inputs_of_opposite_signs_keep_all_8_bits(cpu):
    generator = np.random.default_rng(0)
    values = generator.choice(np.int8([-128, 127]), (32, 64))
    matrix = cpu.matrix(32, 64, DType.Q8_0)
    matrix.load(0, blocks(DType.Q8_0, values, np.ones((32, 2), np.float16)))
    x = (generator.integers(100, 128, (3, 64)) * np.resize([1, -1], 64)).astype(np.float32)
    x[:, ::32] = 127
    assert np.array_equal(multiply(cpu, matrix, x), x @ values.T)


@pytest.mark.parametrize(("storage", "limit"), [(DType.Q8_0, 128), (DType.Q4_0, 8)])
def test_weights_that_come_quantised_are_kept_and_multiplied_exactly(cpu, storage, limit):
    generator = np.random.default_rng(0)
    values = generator.integers(-limit, limit, (45, 96), np.int8)
    scales = (generator.normal(size=(45, 3)) * 10.0 ** generator.integers(-7, 1, (45, 3))).astype(np.float16)
    weights = values * scales.astype(np.float32).repeat(32, 1)
    matrix = cpu.matrix(45, 96, storage)
    matrix.load(7, blocks(storage, values[7:], scales[7:]))
    matrix.load(0, blocks(storage, values[:7], scales[:7]))
    assert np.array_equal(read_back(cpu, matrix, 45), weights)
    x = generator.integers(-63, 64, (11, 96)).astype(np.float32)
    x[:, ::32], x[:, 1::32] = 127, 0  # so that every group's step is 1, and the input is not rounded
    error = np.abs(multiply(cpu, matrix, x) - x.astype(float) @ weights.T)
    assert (error <= 1e-6 * np.abs(x) @ np.abs(weights).T).all()


def test_mxfp4_is_kept_and_multiplied_exactly(cpu):
    generator = np.random.default_rng(0)
    stored = mxfp4_blocks((generator.normal(size=(45, 96)) * 4.0 ** generator.integers(-20, 20, (45, 1))).astype("f"))
    weights = gguf.dequantize(stored.view(np.uint8), gguf.GGMLQuantizationType.MXFP4)
    matrix = cpu.matrix(45, 96, DType.MXFP4)
    matrix.load(0, stored)
    assert np.array_equal(read_back(cpu, matrix, 45), weights)
    x = generator.integers(-63, 64, (11, 96)).astype(np.float32)
    x[:, ::32], x[:, 1::32] = 127, 0
    error = np.abs(multiply(cpu, matrix, x) - x.astype(float) @ weights.T)
    assert (error <= 1e-6 * np.abs(x) @ np.abs(weights).T).all()


@pytest.mark.parametrize("dtype", ONLY_IN_FILES, ids=str)
@pytest.mark.parametrize("rows", [1, 11])
def test_a_files_other_types_are_kept_and_multiplied_exactly(cpu, dtype, rows):
    stored, matrix = random_blocks(dtype, 45, 768), cpu.matrix(45, 768, dtype)
    weights = dequantise(dtype, stored)
    matrix.load(7, stored[7:])
    matrix.load(0, stored[:7])
    assert np.array_equal(read_back(cpu, matrix, 45), weights)
    x = np.random.default_rng(0).integers(-63, 64, (rows, 768)).astype(np.float32)
    x[:, ::32], x[:, 1::32] = 127, 0
    error = np.abs(multiply(cpu, matrix, x) - x.astype(float) @ weights.T)
    assert (error <= 1e-6 * np.abs(x) @ np.abs(weights).T).all()


@pytest.mark.parametrize("dtype", ONLY_IN_FILES, ids=str)
@pytest.mark.parametrize("byte", [0x00, 0x7F, 0x80, 0xFF])
def test_a_files_other_types_do_not_saturate(cpu, dtype, byte):
    stored, matrix = random_blocks(dtype, 3, 256, byte=byte), cpu.matrix(3, 256, dtype)
    matrix.load(0, stored)
    x, weights = np.array([[1] * 256, [-1] * 256, [1, 1, -1, -1] * 64], np.float32), dequantise(dtype, stored)
    assert (np.abs(multiply(cpu, matrix, x) - x @ weights.T) <= 0.01 * np.abs(weights).sum(1)).all()


@pytest.mark.parametrize(
    "dtype", [DType.BF16, DType.Q8_0, DType.Q5_0, DType.Q4_K, DType.Q6_K, *ROTATED.values()], ids=str
)
@pytest.mark.parametrize("outputs", [250, 400, 1100])
def test_a_few_rows_have_the_same_bits_when_a_task_has_several_panels(instruction_set, dtype, outputs):
    single, several = (
        layer(CpuBackend(1, instruction_set, streams=streams), dtype, outputs, 512, fused=True) for streams in (1, 4)
    )
    unstreamed = single(range(13))
    for count in range(1, 13):
        assert np.array_equal(single(range(count)), unstreamed[:count]), count
        assert np.array_equal(several(range(count)), unstreamed[:count]), count


def test_fp8_is_rounded_to_int8(cpu):
    stored, matrix = random_blocks(DType.FP8, 45, 384), cpu.matrix(45, 384, DType.FP8)
    matrix.load(0, stored)
    weights = dequantise(DType.FP8, stored).reshape(-1, 32)
    errors = np.abs(read_back(cpu, matrix, 45).reshape(-1, 32) - weights)
    assert (errors.max(1) <= np.abs(weights).max(1) / 245).all()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_size_of_a_matrix_is_known_before_it_is_made(dtype):
    for backend in [CpuBackend(1), *[ReferenceBackend()] * (dtype in FLOATS)]:
        for outputs, blocks, gated in [(1, 1, False), (33, 3, False), (17, 67, True), (64, 128, True)]:
            shape = outputs, blocks * dtype.block_size, dtype
            assert backend.matrix_bytes(*shape, gated=gated) == backend.matrix(*shape, gated=gated).nbytes


def test_superblocks_must_be_whole(cpu):
    with pytest.raises(ValueError, match="whole superblocks"):
        cpu.matrix(3, 320, DType.Q4_K)


def test_blocks_of_outputs_have_the_bits_of_the_whole(cpu):
    generator = np.random.default_rng(0)
    x, matrix = generator.normal(size=(5, 70)).astype("f"), cpu.matrix(7 * BLOCK_OUTPUTS, 70, DType.Q8_0)
    matrix.load(0, generator.normal(size=(7 * BLOCK_OUTPUTS, 70)).astype("f"))
    rows = Rows(input_embeds=x, blocks=[1, 4, 6])
    rows.add_sequence([0], [0] * len(x))
    run = cpu.compile(lambda ops: [ops.linear_blocks(ops.input_embeds(70), matrix, 4)], cpu.kv_store(CACHE, 1))
    expected = multiply(cpu, matrix, x).reshape(5, 7, -1)[:, rows.blocks]
    assert np.array_equal(run(rows)[0].reshape(5, 4, -1)[:, :3], expected)


@pytest.mark.parametrize("storage", QUANTIZED)
def test_quantising_loses_less_than_llama_cpps_rule_and_is_the_same_on_every_cpu(cpu, storage):
    weights = torch.randn(40, 256, generator=torch.Generator().manual_seed(0))
    weights[0], weights[1, :32] = 0, 0
    ours, portable = (backend.matrix(40, 256, storage) for backend in (cpu, CpuBackend(1, "portable")))
    ours.load(0, weights.numpy())
    portable.load(0, weights.numpy())
    assert np.array_equal(ours.contents(), portable.contents())
    kind = gguf.GGMLQuantizationType[storage.name]
    theirs = gguf.dequantize(gguf.quantize(weights.numpy(), kind), kind)
    sizes = weights.square().numpy()  # errors in large weights matter more
    errors = [(sizes * np.square(each - weights.numpy())).sum() for each in (read_back(cpu, ours, 40), theirs)]
    assert errors[0] < 0.92 * errors[1]


@pytest.mark.parametrize("storage", QUANTIZED)
def test_a_matrix_that_follows_its_norm_loses_less_to_the_norms_outliers(cpu, storage):
    generator = torch.Generator().manual_seed(0)
    weights, x, gains = (
        torch.randn(64, 256, generator=generator),
        torch.randn(9, 256, generator=generator),
        torch.ones(256),
    )
    gains[::32], gains[1] = -12, 0
    expected = (torch.nn.functional.rms_norm(x, [256], gains, 1e-6) @ weights.T).numpy()
    errors = []
    for follows in (False, True):
        matrix, norm = cpu.matrix(64, 256, storage), Norm(gains.numpy(), 1e-6)
        if follows:
            matrix.fold_norm_scales(norm)
        matrix.load(0, weights.numpy())
        errors.append(np.square(multiply(cpu, matrix, x.numpy(), norm) - expected).sum())
    assert errors[1] < 0.75 * errors[0]
