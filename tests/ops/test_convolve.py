import numpy as np
import pytest
from block_rows import add_block

from foredraft.ops.cache_spec import LayerCache
from foredraft.ops.cpu.backend import CpuBackend
from foredraft.ops.dtype import DType
from foredraft.ops.reference.backend import ReferenceBackend
from foredraft.ops.rows import Rows

TAPS, GROUPS, WIDTH = 3, 5, 35
rng = np.random.default_rng(0)
TABLE, KERNEL = rng.standard_normal((12, WIDTH), np.float32), rng.standard_normal((TAPS, WIDTH), np.float32)
OFFSETS = rng.standard_normal((12, TAPS * GROUPS), np.float32)


def convolve(backend, blocks):
    """Each block is its sequence's number, its first position and its tokens."""
    table, rows = backend.matrix(*TABLE.shape, DType.F32), Rows()
    table.load(0, TABLE)
    for sequence, position, tokens in blocks:
        if sequence == len(rows.tables):
            rows.add_sequence([0])
        add_block(rows, tokens, position, position)
    rows.input_embeds = OFFSETS[rows.tokens]
    store = backend.kv_store((LayerCache(1, 2),), 1)
    run = backend.compile(lambda ops: [ops.convolve(ops.embed(table), ops.input_embeds(TAPS * GROUPS), KERNEL)], store)
    return run(rows)[0]


# The second block restarts in the same sequence, and the third continues its positions in another.
BLOCKS = [(0, 1, [0, 1, 2, 3, 4]), (0, 1, [5, 6]), (1, 3, [7, 8, 9, 10]), (2, 0, [11])]


@pytest.mark.parametrize("backend", [CpuBackend(2), ReferenceBackend()], ids=["cpu", "reference"])
def test_each_block_is_filtered_by_the_formula(backend):
    expected = [
        sum(
            (KERNEL[tap] + OFFSETS[token].reshape(TAPS, GROUPS)[tap].repeat(WIDTH // GROUPS)) * TABLE[tokens[row - tap]]
            for tap in range(min(TAPS, row + 1))
        )
        for *_, tokens in BLOCKS
        for row, token in enumerate(tokens)
    ]
    assert np.abs(convolve(backend, BLOCKS) - expected).max() < 1e-5
    assert np.abs(convolve(backend, [(0, 0, [11])]) - expected[-1]).max() < 1e-5


def test_a_block_has_the_same_bits_in_any_company(cpu):
    alone = [convolve(cpu, [(0, position, tokens)]) for _, position, tokens in BLOCKS]
    assert np.array_equal(convolve(cpu, BLOCKS), np.concatenate(alone))
