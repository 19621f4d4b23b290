"""One layer that carries a state, on any back end."""

from dataclasses import replace

import numpy as np
from attention import PAGES, TOKENS
from block_rows import add_block

from foredraft.ops.cache_spec import RecurrentCache
from foredraft.ops.dtype import DType
from foredraft.ops.protocol import DeltaRule, Norm
from foredraft.ops.rows import Rows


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


def assert_a_block_is_a_chain(make, backend):
    """Blocks after the text and after a node that an earlier pass wrote, against plain steps."""
    layer, pages, text = make(backend), [5, 2], list(range(15))
    layer.causal(pages, text, states=[(0, 0), (12, 1)])
    node, blocks = Rows(tables=[pages], states=[[(12, 1)]]), Rows(tables=[pages], states=[[(12, 1)]])
    node.add_node(30, 15, [16])
    layer(node)
    add_block(blocks, [40, 41, 42], 15, 17)
    add_block(blocks, [50, 51], 15, 20)
    blocks.ancestor_slots[3:] = [[16, 20, 21]] * 2
    actual = layer(blocks)
    assert np.array_equal(actual[:3], layer.causal([0, 1], [*text, 40, 41, 42])[-3:])
    assert np.array_equal(actual[3:], layer.causal([0, 1], [*text, 30, 50, 51])[-2:])


LAYERS = {
    "one tap": short_conv(1, 1),
    "convolution": short_conv(70, 3),
    "most taps": short_conv(32, 8),
    "smallest state": gated_delta(1, 1, 1, 2, taps=1),
    "shared keys": gated_delta(2, 6, 20, 70),
    "tiled keys": gated_delta(2, 6, 20, 70, tiled=True),
    "Qwen3.5's heads": gated_delta(1, 2, 128, 128),
}
