"""The host's forms of `TreeOps`. tests/cuda/test_trees.py has the GPU's."""

from contextlib import suppress

import numpy as np
import pytest
from padding import FixedShapes
from random_trees import EDGES, check_growth

from foredraft.ops import _native
from foredraft.ops.arrays import Arrays
from foredraft.ops.cpu.trees import CpuTreeOps
from foredraft.ops.tree import Bounds, Candidates, RankedNodes, RateTable, Tree, TreeOps, roots

HOST = Arrays()
NATIVE = CpuTreeOps(HOST)
FORMS = {"ragged": (HOST, TreeOps), "padded": (FixedShapes(), TreeOps), "native": (HOST, CpuTreeOps)}


@pytest.mark.parametrize(("xp", "form"), FORMS.values(), ids=FORMS)
def test_trees_grow_as_those_of_plain_objects_do(xp, form):
    for seed in range(60):
        check_growth(xp, form(xp), seed)


@pytest.mark.parametrize("form", [TreeOps, CpuTreeOps])
def test_a_ranking_lists_the_likeliest_nodes_and_then_the_empty_columns(form):
    for seed in range(20):
        tree, plain = check_growth(HOST, NATIVE, seed)
        limits, most = np.arange(len(plain)) * 7 + seed % 3, 2 * seed
        columns, probs = form(HOST).rank(tree, limits, most)
        for request, root in enumerate(plain):
            nodes = {node.column: node.path_prob for node in root.ranked()}
            empty = [column for column in range(tree.tokens.shape[1]) if column not in nodes]
            assert columns[request].tolist() == [*nodes, *empty][: 1 + most]
            assert probs[request].tolist() == [
                nodes.get(column, 0) * (rank <= limits[request]) for rank, column in enumerate(columns[request])
            ]


def level(tree=None, frontier=None, candidates=None, bounds=None, rates=None, first_column=1, merges=True, **masks):
    """Expand the roots of two trees, with some fields of the arguments replaced."""
    tree, two = roots(HOST, 2, 2, 4)._replace(**tree or {}), np.array([2, 2])
    bounds = Bounds(two, two, two, 2, False)._replace(**bounds or {})
    frontier = NATIVE.frontier(tree, bounds, width=1, first_output=0, **masks)._replace(**frontier or {})
    candidates = Candidates(np.array([[1, 2], [3, 4]]), np.ones((2, 2), np.float32))._replace(**candidates or {})
    rates = RateTable(EDGES, np.ones((1, 1, 4), np.float32))._replace(**rates or {})
    NATIVE.expand(tree, frontier, candidates, rates, first_column=first_column, round_number=1, merges=merges)
    return tree


def test_candidates_may_have_gaps_or_other_types():
    tokens = np.array([[1, 3], [2, 4]], np.int32).T
    tree = level(candidates={"tokens": tokens, "probs": np.ones((2, 2))})
    assert tree.tokens.tolist() == [[-1, 1, 2, -1], [-1, 3, 4, -1]]


def test_a_tree_may_have_gaps():
    memory = np.full((2, 8), -1)
    level(tree={"tokens": memory[::-1, ::2]})
    assert memory.tolist() == [[-1, -1, 3, -1, 4, -1, -1, -1], [-1, -1, 1, -1, 2, -1, -1, -1]]


def read_only(array):
    array.flags.writeable = False
    return array


BAD_LEVELS = {
    "a tree's type": ({"tree": {"tokens": np.zeros((2, 4), np.int32)}}, "wrong type"),
    "a tree that is read-only": ({"tree": {"orders": read_only(np.full((2, 4), -1))}}, "read-only"),
    "the other byte order": ({"tree": {"hints": np.zeros((2, 4), np.dtype(np.int64).newbyteorder())}}, "wrong type"),
    "no alignment": ({"tree": {"hints": np.zeros(65, np.uint8)[1:].view(np.int64).reshape(2, 4)}}, "wrong type"),
    "a tree's width": ({"tree": {"depths": np.zeros((2, 3), np.int64)}}, "wrong shape"),
    "a tree's axes": ({"tree": {"ancestors": np.zeros((2, 4), np.int64)}}, "wrong shape"),
    "a parent": ({"tree": {"parents": np.full((2, 4), 4)}}, "out of range"),
    "an ancestor": ({"tree": {"ancestors": np.full((2, 4, 2), -1)}}, "out of range"),
    "a depth": ({"tree": {"ancestors": np.zeros((2, 4, 0), np.int64)}}, "out of range"),
    "an agreement": ({"tree": {"hints": np.ones((2, 4), np.int64), "agreements": np.full((2, 4), 1)}}, "out of range"),
    "few bounds": ({"bounds": {"slots": np.array([2])}}, "wrong shape"),
    "a narrow cover": ({"covered": np.ones((2, 3), bool)}, "wrong shape"),
    "few starts": ({"starts": np.ones((1, 4), bool)}, "wrong shape"),
    "a request": ({"frontier": {"requests": np.array([0, 2])}}, "out of range"),
    "a node": ({"frontier": {"nodes": np.array([0, -1])}}, "out of range"),
    "a place": ({"frontier": {"places": np.array([0, 2**62])}}, "out of range"),
    "few candidates": ({"candidates": {"tokens": np.array([[1, 2]])}}, "wrong shape"),
    "few probabilities": ({"candidates": {"probs": np.ones((2, 1), np.float32)}}, "wrong shape"),
    "a class": ({"candidates": {"classes": 1}}, "out of range"),
    "few bins": ({"rates": {"accept_probs": np.ones((1, 1, 3), np.float32)}}, "wrong shape"),
    "no room": ({"first_column": 3}, "out of range"),
    "a negative column": ({"first_column": -1, "merges": False}, "out of range"),
}


@pytest.mark.parametrize(("changes", "reason"), BAD_LEVELS.values(), ids=BAD_LEVELS)
def test_a_bad_level_is_refused(changes, reason):
    with pytest.raises(ValueError, match=reason):
        level(**changes)


def test_results_of_the_wrong_size_are_refused():
    tree, ones = roots(HOST, 1, 2), np.ones(1, np.int64)
    with pytest.raises(ValueError, match="longer than its tree"):
        _native.rank_nodes(tree, ones, RankedNodes(np.zeros((1, 2), np.int64), np.zeros((1, 2), np.float32)))
    for count, reason in [(0, "out of range"), (2, "an entry for each")]:
        results = np.zeros((7, count), np.int64), np.zeros((2, count, 2), np.int64)
        with pytest.raises(ValueError, match=reason):
            _native.take_nodes(tree, NATIVE.rank(tree, ones, 1), np.ones((1, 1), bool), 0, *results)


@pytest.mark.parametrize("name", Tree._fields)
def test_a_tree_of_arbitrary_bits_is_refused_or_leaves_the_memory_around_it_alone(name):
    rng, good = np.random.default_rng(0), getattr(roots(HOST, 2, 2, 4), name)
    for _ in range(50):
        memory = np.frombuffer(bytearray(rng.bytes(3 * good.nbytes)), good.dtype).reshape(3, *good.shape)
        around = memory[::2].tobytes()
        with suppress(ValueError):
            level(tree={name: memory[1]})
        assert memory[::2].tobytes() == around
