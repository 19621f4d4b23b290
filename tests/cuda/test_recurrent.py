"""The layers that carry a state, over ragged trees."""

import numpy as np
import pytest
from attention import PAGES, forest
from recurrent_layers import LAYERS, assert_a_block_is_a_chain

from foredraft.ops.reference.backend import ReferenceBackend
from foredraft.ops.rows import Rows, locate


def small_forest():
    rows = Rows()
    rows.add_sequence([5, 2], list(range(15)))
    for token, path in [(30, [15]), (40, [16]), (31, [16, 17]), (41, [16, 18]), (42, [16, 18, 19])]:
        rows.add_node(token, 15, path)
    rows.add_sequence([7], [3])
    return rows


@pytest.mark.parametrize("name", LAYERS)
def test_ragged_trees_agree_with_the_reference(cuda, name):
    rows = small_forest() if name.endswith(("keys", "heads")) else forest(0)[0]
    actual, expected = (LAYERS[name](each)(rows) for each in (cuda(), ReferenceBackend()))
    assert np.abs(actual - expected).max() < 2e-5 * np.abs(expected).max()


@pytest.mark.parametrize("name", ["most taps", "smallest state"])
def test_a_node_has_the_bits_of_a_plain_step(cuda, name):
    rows, texts = forest(1)
    together, plain, pages = LAYERS[name](cuda())(rows), LAYERS[name](cuda()), list(range(PAGES))
    for actual, text in list(zip(together, texts, strict=True))[5::20]:
        plain.causal(pages, text[:-1])
        assert np.array_equal(actual, plain.causal(pages, text[-1:], len(text) - 1)[0])


def test_a_tree_grows_over_several_passes_and_its_accepted_path_is_replayed_from_a_saved_state(cuda):
    layer, pages = LAYERS["shared keys"](backend := cuda()), [5, 2]
    expected = layer.causal([0, 1], [*range(15), 40, 41, 42, 43, 44])
    rows = small_forest()
    rows.states = [[(0, 0), (8, 3), (12, 1)], [(0, 0)]]
    assert np.array_equal(layer(rows)[[16, 18, 19]], expected[15:18])

    rows = Rows(states=[[(12, 1)]])
    rows.add_sequence(pages)
    rows.add_node(43, 15, [16, 18, 19, 20])
    assert np.array_equal(layer(rows)[0], expected[18])

    moves = [16, 18, 19, 20], [15, 16, 17, 18]
    layer.store.copy(*backend.arrays.upload([[locate(pages, slot) for slot in each] for each in moves]), transient=True)
    layer.causal(pages, [7] * 4)  # The tokens before the state no longer matter.
    assert np.array_equal(layer.causal(pages, [44], 19, states=[(8, 3)])[0], expected[19])


def test_sequences_replay_their_own_tokens_and_ancestors_side_by_side(cuda):
    tables, first, second = ([5, 2], [7], [3]), Rows(), Rows()
    for pages, length in zip(tables, (15, 4, 6), strict=True):
        first.add_sequence(pages, list(range(length, 2 * length)))
        for token, path in [(30, [0]), (40, [1]), (41, [1, 2])]:
            first.add_node(token, length, [length + each for each in path])
    first.states = [[(0, 0), (11, 1)], [(0, 0)], [(0, 0), (5, 2)]]
    second.add_sequence(tables[0])
    for token, path in [(50, [15, 18]), (51, [16, 17, 19]), (52, [15, 18, 20])]:
        second.add_node(token, 15, path)
    second.add_sequence([9])
    second.add_sequence(tables[1], [8, 9], 4)
    second.add_node(53, 6, [6])
    second.add_sequence(tables[2])
    second.add_node(54, 6, [7, 8, 9])
    second.states = [[(11, 1), (13, 3)], [(0, 0)], [(0, 0)], [(5, 2)]]
    ours, reference = (LAYERS["smallest state"](each) for each in (cuda(), ReferenceBackend()))
    for rows in (first, second):
        expected = reference(rows)
        assert np.abs(ours(rows) - expected).max() < 2e-5 * np.abs(expected).max()


@pytest.mark.parametrize("name", ["convolution", "smallest state"])
def test_a_block_is_a_chain(cuda, name):
    assert_a_block_is_a_chain(LAYERS[name], cuda())
