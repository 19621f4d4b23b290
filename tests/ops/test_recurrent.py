"""The layers that carry a state, over ragged trees."""

from dataclasses import replace

import numpy as np
import pytest
from attention import PAGES, TOKENS, assert_nodes_are_plain_steps, forest

from foredraft.ops.cache_spec import RecurrentCache
from foredraft.ops.dtype import DType
from foredraft.ops.protocol import DeltaRule, Norm
from foredraft.ops.reference.backend import ReferenceBackend
from foredraft.ops.rows import Rows, locate


def random(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


class Layer:
    """Token i stands for fixed random inputs."""

    def __init__(self, backend, cache, width, operation):
        table = backend.matrix(TOKENS, width, DType.F32)
        table.load(0, random(TOKENS, width))
        self.store = backend.kv_store((cache,), PAGES, states=4)
        self._run = backend.compile(lambda ops: [operation(ops, ops.embed(table))], self.store)

    def __call__(self, rows):
        return np.asarray(self._run(replace(rows, outputs=list(range(len(rows)))))[0])

    def causal(self, pages, tokens, start=0, states=()):
        rows = Rows(states=[states] if states else [])
        rows.add_sequence(pages, tokens, start)
        return self(rows)


def short_conv(width, taps):
    kernel = random(taps + 1, width)
    return lambda backend: Layer(
        backend, RecurrentCache(width, taps), 3 * width, lambda ops, x: ops.short_conv(x, 0, kernel)
    )


def gated_delta(key_heads, heads, key_dim, value_dim, taps=4, tiled=False):
    channels = 2 * key_heads * key_dim + heads * value_dim
    width, cache = channels + heads * value_dim, RecurrentCache(channels + 2 * heads, taps, (heads, key_dim, value_dim))
    rule = DeltaRule(
        key_heads=key_heads,
        tiled=tiled,
        kernel=random(taps, channels),
        rates=np.exp(random(heads) - 3),
        dt_bias=4 * random(1, heads)[0],
        norm=Norm(1 + random(value_dim) / 4, 1e-3),
    )

    def operation(ops, x):
        return ops.gated_delta(ops.columns(x, 0, width), ops.columns(x, width, 2 * heads), 0, rule)

    return lambda backend: Layer(backend, cache, width + 2 * heads, operation)


LAYERS = {
    "one tap": short_conv(1, 1),
    "convolution": short_conv(70, 3),
    "most taps": short_conv(32, 8),
    "smallest state": gated_delta(1, 1, 1, 2, taps=1),
    "shared keys": gated_delta(2, 6, 20, 70),
    "tiled keys": gated_delta(2, 6, 20, 70, tiled=True),
    "Qwen3.5's heads": gated_delta(1, 2, 128, 128),
}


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
