"""The layers that carry a state, over ragged trees."""

import numpy as np
import pytest
from attention import assert_nodes_are_plain_steps, forest
from recurrent_layers import LAYERS, assert_a_block_is_a_chain

from foredraft.ops.reference.backend import ReferenceBackend
from foredraft.ops.rows import Rows, locate


@pytest.mark.parametrize("make", LAYERS.values(), ids=LAYERS)
def test_ragged_trees_agree_with_the_reference(cpu, make):
    rows, _ = forest(0)
    expected = make(ReferenceBackend())(rows)
    assert np.abs(make(cpu)(rows) - expected).max() < 2e-5 * np.abs(expected).max()


@pytest.mark.parametrize("make", LAYERS.values(), ids=LAYERS)
def test_a_node_has_the_bits_of_a_plain_step(instruction_set, make):
    assert_nodes_are_plain_steps(make, instruction_set)


def test_a_saved_state_stands_for_the_tokens_before_it(cpu):
    for backend in (cpu, ReferenceBackend()):
        layer, text, pages = LAYERS["shared keys"](backend), list(range(60)), [5, 2, 9, 1]
        expected = layer.causal(pages, text)
        layer.causal(pages, text[:50], states=[(0, 0), (16, 3), (32, 1)])
        layer.causal([5], [7] * 16)  # The first page no longer matters.
        assert layer.causal(pages, text[50:], 50, states=[(32, 1)]) == pytest.approx(expected[50:], abs=1e-5)
        assert layer.causal(pages, text[50:], 50) != pytest.approx(expected[50:], abs=1e-3)


def test_an_accepted_path_is_replayed_from_its_moved_records(cpu):
    layer, pages = LAYERS["shared keys"](cpu), [5, 2]
    expected = layer.causal([0, 1], [*range(15), 40, 41, 42])[-1]
    rows = Rows()
    rows.add_sequence(pages, list(range(15)))
    for token, path in [(30, [15]), (40, [16]), (31, [16, 17]), (41, [16, 18])]:
        rows.add_node(token, 15, path)
    layer(rows)
    layer.store.copy(*([locate(pages, slot) for slot in slots] for slots in ([16, 18], [15, 16])), transient=True)
    assert np.array_equal(layer.causal(pages, [42], 17)[0], expected)


@pytest.mark.parametrize("name", ["convolution", "shared keys"])
def test_a_block_is_a_chain(cpu, name):
    assert_a_block_is_a_chain(LAYERS[name], cpu)
