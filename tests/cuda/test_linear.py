"""The norm, the gate and both kinds of linear layer."""

import numpy as np
import pytest
import torch

from foredraft.ops.cache_spec import LayerCache
from foredraft.ops.dtype import DType
from foredraft.ops.protocol import Norm
from foredraft.ops.reference.backend import ReferenceBackend
from foredraft.ops.rows import Rows


def layer(backend, dtype, outputs, inputs, *, gate):
    gated = gate is not None
    generator = torch.Generator().manual_seed(0)
    input_embeds = torch.randn(70, inputs, generator=generator).numpy()
    matrix = backend.matrix(outputs, inputs, dtype, gated=gated)
    matrix.load(0, (torch.randn((1 + gated) * outputs, inputs, generator=generator) / inputs**0.5).numpy())
    matrix.load_bias(
        torch.randn((1 + gated) * outputs, generator=generator).numpy().astype(dtype.block).astype(np.float32)
    )
    norm = Norm(1 + torch.randn(inputs, generator=generator).numpy() / 4, 1e-2)

    def forward(ops):
        x = ops.input_embeds(inputs)
        settings = {"activation": gate} if gate else {}
        return [ops.linear(x, matrix, norm=norm, residual=ops.linear(x, matrix, **settings), **settings)]

    run = backend.compile(forward, backend.kv_store((LayerCache(1, 2),), 5))

    def apply(chosen):
        rows = Rows(input_embeds=input_embeds[chosen])
        rows.add_sequence(range(5), [0] * len(rows.input_embeds))
        return np.asarray(run(rows)[0])

    return apply


@pytest.mark.parametrize(("row_invariant", "rows"), [(False, 5), (False, 20), (False, 70), (True, 5)])
@pytest.mark.parametrize(("dtype", "error"), [(DType.F32, 1e-4), (DType.F16, 4e-3), (DType.BF16, 4e-2)])
@pytest.mark.parametrize(("outputs", "inputs", "gate"), [(33, 200, None), (1030, 24, "silu"), (40, 72, "gelu_tanh")])
def test_agrees_with_the_reference(cuda, row_invariant, rows, dtype, error, outputs, inputs, gate):
    backends = cuda(row_invariant=row_invariant), ReferenceBackend()
    actual, expected = (layer(each, dtype, outputs, inputs, gate=gate)(slice(rows)) for each in backends)
    assert np.abs(actual - expected).max() < error * np.abs(expected).max()


@pytest.mark.parametrize("dtype", [DType.F32, DType.F16, DType.BF16])
def test_an_invariant_row_has_the_same_bits_in_any_pass(cuda, dtype):
    apply = layer(cuda(row_invariant=True), dtype, 40, 200, gate="silu")
    together = apply(slice(70))
    for chosen in (slice(1), slice(69, 70), slice(3, 20)):
        assert np.array_equal(apply(chosen), together[chosen])
