import numpy as np
import pytest
from attention import PAGES, SHAPES, VARIANTS, Attention, assert_nodes_are_plain_steps, forest
from block_rows import add_block

from foredraft.ops.cache_spec import LayerCache
from foredraft.ops.cpu.backend import CpuBackend
from foredraft.ops.reference.backend import ReferenceBackend
from foredraft.ops.rows import Rows, locate


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("norms", [False, True])
def test_ragged_trees_agree_with_the_reference(cpu, shape, norms):
    rows, _ = forest(0)
    expected = Attention(ReferenceBackend(), *shape, norms=norms)(rows)
    # A key that lies between two fp16 values may round either way.
    assert np.abs(Attention(cpu, *shape, norms=norms)(rows) - expected).max() < 1e-3


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_a_node_has_the_bits_of_a_plain_step(instruction_set, shape):
    assert_nodes_are_plain_steps(lambda backend: Attention(backend, *shape), instruction_set)


@pytest.mark.parametrize("variant", VARIANTS.values(), ids=VARIANTS)
def test_variants_agree_with_the_reference_and_with_plain_steps(cpu, instruction_set, variant):
    rows, _ = forest(0)
    expected = Attention(ReferenceBackend(), 4, 2, 16, **variant)(rows)
    assert np.abs(Attention(cpu, 4, 2, 16, **variant)(rows) - expected).max() < 1e-3
    assert np.abs(Attention(cpu, 4, 2, 16)(rows) - expected).max() > 0.1
    assert_nodes_are_plain_steps(lambda backend: Attention(backend, 4, 2, 16, **variant), instruction_set)


@pytest.mark.parametrize(
    ("length", "variant"),
    [(505, {}), (512, {"window": 5}), (1020, VARIANTS["sinks"]), (1020, {"window": 600}), (1100, {})],
    ids=["across a cut", "after a cut", "sinks", "long window", "three chunks"],
)
def test_chunks_of_a_long_path_merge_alike_however_they_are_shared(instruction_set, length, variant):
    """A path is cut every 512 slots. The tree's slots are in reverse order, so some lie on the other side of a cut."""
    generator, depth = np.random.default_rng(length), 12
    pages, text = generator.permutation(72).tolist(), generator.integers(100, size=length + depth).tolist()
    slots = range(length + depth, length, -1)

    def last_rows(backend):
        """As the end of a prompt, as plain steps, and as a draft."""
        attention, tree = Attention(backend, 4, 1, 16, pages=len(pages), **variant), Rows()
        yield attention.causal(pages, text)[length:]
        yield np.concatenate([attention.causal(pages, [text[at]], at) for at in range(length, len(text))])
        tree.add_sequence(pages)
        for level, token in enumerate(text[length:], 1):
            tree.add_node(token, length, tuple(slots[:level]))
        yield attention(tree)

    first, *others = (rows for threads in (1, 2, 7) for rows in last_rows(CpuBackend(threads, instruction_set)))
    assert all(np.array_equal(rows, first) for rows in others)
    assert np.abs(first - next(last_rows(ReferenceBackend()))).max() < 1e-3


def test_a_block_attends_in_both_directions(cpu):
    def block(backend, last):
        rows = Rows()
        rows.add_sequence([5, 2], list(range(14)))
        add_block(rows, [50, 50, 50, last], 14, 20)
        return Attention(backend, 4, 2, 16)(rows)

    assert np.abs(block(cpu, 7) - block(ReferenceBackend(), 7)).max() < 1e-3
    changed = (block(cpu, 7) != block(cpu, 8)).any(1)
    assert changed.tolist() == [False] * 14 + [True] * 4


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_written_rows_are_seen_as_if_they_had_attended(cpu, shape):
    attention, text = Attention(cpu, *shape), list(range(37))
    expected = attention.causal([3, 9, 1], text)[-1]
    rows = Rows(input_embeds=attention.keys_values[:36])
    rows.add_sequence([7, 0, 4], [0] * 36)
    attention.write_kv(rows)
    assert np.array_equal(attention.causal([7, 0, 4], text[-1:], 36)[0], expected)


def test_layers_may_have_different_heads(cpu):
    rows, _ = forest(0)
    for backend in (cpu, ReferenceBackend()):
        assert np.array_equal(
            Attention(backend, 4, 2, 16, first_layer=LayerCache(3, 70))(rows), Attention(backend, 4, 2, 16)(rows)
        )


def test_copied_slots_read_like_the_originals(cpu):
    attention, old, new = Attention(cpu, 4, 2, 24, first_layer=LayerCache(1, 8)), [3, 9], [7, 0]
    expected = attention.causal(old, list(range(21)))[-1]
    attention.store.copy([locate(old, slot) for slot in range(20)], [locate(new, slot) for slot in range(20)])
    assert np.array_equal(attention.causal(new, [20], 20)[0], expected)


@pytest.mark.parametrize("scale", [1e-6, 1.0, 1e5])
def test_values_are_read_back_as_saturated_fp16(cpu, scale):
    rows = Rows()
    for token in range(PAGES):
        rows.add_sequence([token], [token])
    expected = Attention(ReferenceBackend(), 1, 1, 64, scale=scale)(rows)  # a lone row's output is its value
    assert np.isfinite(expected).all()
    assert np.array_equal(Attention(cpu, 1, 1, 64, scale=scale)(rows), expected)
