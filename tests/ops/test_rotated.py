"""The weight types that `quantize` makes on a CPU. test_linear.py checks their row invariance and their sizes."""

import numpy as np
import pytest
from linear_layers import multiply, read_back

from foredraft.ops.cpu.backend import CpuBackend
from foredraft.ops.dtype import ROTATED, DType

each_type = pytest.mark.parametrize("dtype", ROTATED.values(), ids=str)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("f")


def packed(backend, dtype, weights):
    matrix = backend.matrix(*weights.shape, dtype)
    if dtype in ROTATED.values():
        matrix.balance([weights])
    matrix.load(0, weights)
    return matrix


def error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize(("dtype", "limit"), [(DType.Q8_H, 0.0075), (DType.Q4_H, 0.087)], ids=str)
@pytest.mark.parametrize("size", [1e-12, 1, 1e12])
def test_weights_of_any_size_are_read_back_and_packed_alike_on_every_cpu(cpu, dtype, limit, size):
    weights = normal(140, 512) * np.float32(size)
    weights[3] = 0
    matrix = packed(cpu, dtype, weights)
    restored = read_back(cpu, matrix, 140)
    assert error(restored, weights) < limit
    assert not restored[3].any()
    assert np.array_equal(matrix.contents(), packed(CpuBackend(1, "portable"), dtype, weights).contents())


@each_type
@pytest.mark.parametrize("rows", [1, 5, 16])
def test_products_are_those_of_the_packed_weights_with_inputs_of_8_bits(cpu, dtype, rows):
    matrix, x = packed(cpu, dtype, normal(45, 768)), normal(rows, 768, seed=1)
    assert error(multiply(cpu, matrix, x), x @ read_back(cpu, matrix, 45).T) < 0.012


@each_type
@pytest.mark.parametrize("rows", [2, 16])
def test_products_at_their_largest_do_not_saturate(cpu, dtype, rows):
    """A row with one number is flat once it is turned, so all its codes are as large as they can be."""
    weights = np.eye(256, dtype="f")[:16] * np.resize(np.float32([1, -1, -1]), (16, 1))
    matrix, x = cpu.matrix(16, 256, dtype), np.eye(256, dtype="f")[:rows]
    matrix.load(0, weights)
    assert multiply(cpu, matrix, x) == pytest.approx(x @ read_back(cpu, matrix, 16).T, abs=0.01)


@pytest.mark.parametrize(("plain", "rotated"), ROTATED.items(), ids=str)
def test_a_huge_input_with_tiny_weights_costs_less_than_with_a_scale_for_each_32(cpu, plain, rotated):
    weights, x = normal(140, 512), normal(9, 512, seed=1)
    weights[:, 7], x[:, 7] = weights[:, 7] / 50, x[:, 7] * 100
    old, new = (error(multiply(cpu, packed(cpu, each, weights), x), x @ weights.T) for each in (plain, rotated))
    assert new < 0.75 * old


@each_type
def test_a_matrix_that_is_mostly_zeros_is_kept(cpu, dtype):
    weights = normal(40, 256)
    weights[:, 50:] = 0
    assert error(read_back(cpu, packed(cpu, dtype, weights), 40), weights) < 0.09


def test_no_file_has_these_types(cpu):
    with pytest.raises(ValueError, match="does not suit"):
        cpu.matrix(1, 256, DType.Q8_H).load(0, np.zeros((1, 1), DType.Q8_H.block))
