"""The attention kernels and the cache write, in a cache that is NaN wherever nothing was written."""

import numpy as np
import pytest
from attention import PAGES, SHAPES, TOKENS, Attention, forest

from foredraft.ops.reference.backend import ReferenceBackend
from foredraft.ops.rows import Rows, locate

FP16 = 4e-3  # The kernels round queries and weights to fp16 too, and the reference rounds only the cache.


@pytest.mark.parametrize(
    ("shape", "norms"), [*zip(SHAPES, [True, False] * 3, strict=True), ((2, 1, 256), True)], ids=str
)
def test_ragged_trees_agree_with_the_reference(cuda, shape, norms):
    rows, _ = forest(0)
    expected = Attention(ReferenceBackend(), *shape, norms=norms)(rows)
    assert np.abs(Attention(cuda(), *shape, norms=norms)(rows) - expected).max() < FP16


def test_a_split_prefix_agrees_with_the_reference(cuda):
    """A tree whose prefix takes several splits shares a pass with one whose prefix takes none."""

    def attend(backend):
        attention, long = Attention(backend, 4, 2, 16), list(range(PAGES - 1))[::-1]
        prompt = Rows(input_embeds=attention.keys_values[np.arange(350) * 7 % TOKENS])
        prompt.add_sequence(long, [0] * 350)
        attention.write_kv(prompt)
        rows = Rows()
        rows.add_sequence(long, [5], 350)
        for token, path in enumerate([(351,), (352,), (351, 353)]):
            rows.add_node(token, 351, path)
        rows.add_sequence([PAGES - 1], [1, 2])
        rows.add_node(3, 2, (2,))
        return attention(rows)

    split, whole = attend(cuda()), attend(cuda(row_invariant=True))
    assert np.abs(split - attend(ReferenceBackend())).max() < FP16
    assert np.abs(split - whole).max() < FP16
    assert not np.array_equal(split, whole)


@pytest.mark.parametrize("shape", [(4, 2, 16), (7, 1, 80)], ids=str)
def test_a_row_invariant_node_has_the_bits_of_a_plain_step(cuda, shape):
    rows, texts = forest(1)
    together = Attention(cuda(row_invariant=True), *shape)(rows)
    plain, pages = Attention(cuda(row_invariant=True), *shape), list(range(PAGES))
    for actual, text in list(zip(together, texts, strict=True))[5::9]:
        prompt = Rows(input_embeds=plain.keys_values[text[:-1]])
        prompt.add_sequence(pages, text[:-1])
        plain.write_kv(prompt)
        assert np.array_equal(actual, plain.causal(pages, text[-1:], len(text) - 1)[0])


def test_a_block_attends_in_both_directions(cuda):
    def block(backend, last):
        rows = Rows()
        rows.add_sequence([5, 2], list(range(14)))
        rows.add_block([50, 50, 50, last], 14, 20)
        return Attention(backend, 4, 2, 16)(rows)

    assert np.abs((first := block(cuda(), 7)) - block(ReferenceBackend(), 7)).max() < FP16
    assert (first != block(cuda(), 8)).any(1).tolist() == [False] * 14 + [True] * 4


def test_a_rows_ancestors_may_cross_tiles(cuda):
    rows = Rows()
    rows.add_sequence(list(range(10)), list(range(60)))
    rows.add_block(list(range(30, 100)), 60, 80)
    assert np.abs(Attention(cuda(), 2, 1, 16)(rows) - Attention(ReferenceBackend(), 2, 1, 16)(rows)).max() < FP16


def test_a_poisoned_draft_spoils_only_what_descends_from_it(cuda):
    rows = Rows()
    rows.add_sequence([3], [1, 2])
    for token, path in [(TOKENS, (2,)), (4, (3,)), (5, (2, 4)), (6, (3, 5))]:
        rows.add_node(token, 2, path)
    assert np.isnan(Attention(cuda(), 4, 2, 16)(rows)).any(1).tolist() == [False, False, True, False, True, False]


def test_copied_slots_read_like_the_originals(cuda):
    attention, old, new = Attention(cuda(), 4, 2, 24), [3, 9], [7, 0]
    expected = attention.causal(old, list(range(21)))[-1]
    attention.store.copy([locate(old, slot) for slot in range(20)], [locate(new, slot) for slot in range(20)])
    assert np.abs(attention.causal(new, [20], 20)[0] - expected).max() < 1e-5


@pytest.mark.parametrize("scale", [1e-3, 1e5])
def test_values_are_read_back_as_saturated_fp16(cuda, scale):
    rows = Rows()
    for token in range(5):
        rows.add_sequence([token], [token])
    expected = Attention(ReferenceBackend(), 1, 1, 64, scale=scale)(rows)  # a lone row's output is its value
    assert np.array_equal(Attention(cuda(), 1, 1, 64, scale=scale)(rows), expected)
