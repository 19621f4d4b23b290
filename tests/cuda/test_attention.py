"""The attention kernels and the cache write, in a cache that is NaN wherever nothing was written."""

from unittest import mock

import numpy as np
import pytest
from attention import PAGES, SHAPES, TOKENS, VARIANTS, Attention, forest
from block_rows import add_block

from foredraft.ops.cuda.layout import attention as layout
from foredraft.ops.reference.backend import ReferenceBackend
from foredraft.ops.rows import Rows, locate

FP16 = 4e-3  # The kernels round queries and weights to fp16 too, and the reference rounds only the cache.


@pytest.mark.parametrize(
    ("shape", "norms"),
    [*zip(SHAPES, [True, False] * 3, strict=True), ((2, 1, 256), True), ((2, 1, 512), False)],
    ids=str,
)
def test_ragged_trees_agree_with_the_reference(cuda, shape, norms):
    rows, _ = forest(0)
    expected = Attention(ReferenceBackend(), *shape, norms=norms)(rows)
    assert np.abs(Attention(cuda(), *shape, norms=norms)(rows) - expected).max() < FP16


@pytest.mark.parametrize("variant", VARIANTS.values(), ids=VARIANTS)
def test_windows_sinks_and_the_like_agree_with_the_reference(cuda, variant):
    rows, _ = forest(0)
    actual, expected = (Attention(each, 4, 1, 16, **variant)(rows) for each in (cuda(), ReferenceBackend()))
    assert np.abs(actual - expected).max() < FP16


@pytest.mark.parametrize("shape", [(4, 1, 16), (7, 1, 80)], ids=str)
def test_the_8_bit_cache_agrees_with_the_references(cuda, shape):
    rows, _ = forest(0)
    backends = cuda(kv_cache_dtype="int8"), ReferenceBackend(kv_cache_dtype="int8"), ReferenceBackend()
    actual, expected, unrounded = (Attention(each, *shape)(rows) for each in backends)
    assert np.abs(actual - expected).max() < FP16 < np.abs(unrounded - expected).max()


def after_prompt(backend, length, window):
    """A layer whose cache holds a text of this length, and the pages of that text."""
    pages = list(range(length // 16 + 9))[::-1]
    attention = Attention(backend, 4, 1, 16, window=window, pages=len(pages) + 1)
    prompt = Rows(input_embeds=attention.keys_values[np.arange(length) * 7 % TOKENS])
    prompt.add_sequence(pages, [0] * length)
    attention.write_kv(prompt)
    return attention, pages


@pytest.mark.parametrize(
    ("length", "window", "kv_cache_dtype"),
    [(125, None, "fp16"), (255, 3, "fp16"), (381, 200, "fp16"), (381, None, "int8"), (2301, None, "fp16")],
)
def test_a_row_has_the_same_bits_as_a_step_in_a_prompt_in_a_tree_and_in_a_batch(cuda, length, window, kv_cache_dtype):
    """The five tokens cross the border of a chunk."""
    attention, pages = after_prompt(cuda(kv_cache_dtype=kv_cache_dtype), length, window)
    reference, _ = after_prompt(ReferenceBackend(kv_cache_dtype=kv_cache_dtype), length, window)
    text = [11, 12, 13, 14, 15]
    steps = np.concatenate([attention.causal(pages, [token], at) for at, token in enumerate(text, length)])
    assert np.abs(steps - reference.causal(pages, text, length)).max() < FP16

    with mock.patch.object(layout, "_MOST_PIECES", 2):  # as in a long pass, whose programs take many chunks
        assert np.array_equal(attention.causal(pages, text, length), steps)
    rows, path = Rows(), ()
    rows.add_sequence([len(pages)], [1, 2, 3])
    rows.add_sequence(pages, text[:1], length)
    for depth, token in enumerate(text[1:]):
        rows.add_node(99, length + 1, (*path, length + 1 + 2 * depth))
        rows.add_node(token, length + 1, path := (*path, length + 2 + 2 * depth))
    assert np.array_equal(attention(rows)[3::2], steps)


@pytest.mark.parametrize(("shape", "kv_cache_dtype"), [((4, 2, 16), "fp16"), ((20, 1, 80), "int8")], ids=str)
def test_a_node_of_a_forest_has_the_bits_of_a_plain_step(cuda, shape, kv_cache_dtype):
    rows, texts = forest(1)
    together = Attention(cuda(kv_cache_dtype=kv_cache_dtype), *shape)(rows)
    plain, pages = Attention(cuda(kv_cache_dtype=kv_cache_dtype), *shape), list(range(PAGES))
    for actual, text in list(zip(together, texts, strict=True))[5::9]:
        prompt = Rows(input_embeds=plain.keys_values[text[:-1]])
        prompt.add_sequence(pages, text[:-1])
        plain.write_kv(prompt)
        assert np.array_equal(actual, plain.causal(pages, text[-1:], len(text) - 1)[0])


def test_a_block_attends_in_both_directions(cuda):
    def block(backend, last):
        rows = Rows()
        rows.add_sequence([5, 2], list(range(14)))
        add_block(rows, [50, 50, 50, last], 14, 20)
        return Attention(backend, 4, 2, 16)(rows)

    assert np.abs((first := block(cuda(), 7)) - block(ReferenceBackend(), 7)).max() < FP16
    assert (first != block(cuda(), 8)).any(1).tolist() == [False] * 14 + [True] * 4


def test_a_rows_ancestors_may_cross_tiles(cuda):
    rows = Rows()
    rows.add_sequence(list(range(10)), list(range(60)))
    add_block(rows, list(range(30, 100)), 60, 80)
    assert np.abs(Attention(cuda(), 2, 1, 16)(rows) - Attention(ReferenceBackend(), 2, 1, 16)(rows)).max() < FP16


@pytest.mark.parametrize("kv_cache_dtype", ["fp16", "int8"])
def test_a_poisoned_draft_spoils_only_what_descends_from_it(cuda, kv_cache_dtype):
    rows = Rows()
    rows.add_sequence([3], [1, 2])
    for token, path in [(TOKENS, (2,)), (4, (3,)), (5, (2, 4)), (6, (3, 5))]:
        rows.add_node(token, 2, path)
    attended = Attention(cuda(kv_cache_dtype=kv_cache_dtype), 4, 2, 16)(rows)
    assert np.isnan(attended).any(1).tolist() == [False, False, True, False, True, False]


@pytest.mark.parametrize("kv_cache_dtype", ["fp16", "int8"])
def test_copied_slots_read_like_the_originals(cuda, kv_cache_dtype):
    attention, old, new = Attention(backend := cuda(kv_cache_dtype=kv_cache_dtype), 4, 2, 24), [3, 9], [7, 0]
    expected = attention.causal(old, list(range(21)))[-1]
    attention.store.copy(*backend.arrays.upload([[locate(pages, slot) for slot in range(20)] for pages in (old, new)]))
    assert np.array_equal(attention.causal(new, [20], 20)[0], expected)


@pytest.mark.parametrize("scale", [1e-3, 1e5])
def test_values_are_read_back_as_saturated_fp16(cuda, scale):
    rows = Rows()
    for token in range(5):
        rows.add_sequence([token], [token])
    expected = Attention(ReferenceBackend(), 1, 1, 64, scale=scale)(rows)  # a lone row's output is its value
    assert np.array_equal(Attention(cuda(), 1, 1, 64, scale=scale)(rows), expected)
