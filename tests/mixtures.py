"""One mixture of experts on any back end."""

import numpy as np

from foredraft.ops.cache_spec import LayerCache
from foredraft.ops.protocol import Norm, Routing
from foredraft.ops.rows import Rows

ROWS, WIDTH, INNER, EXPERTS = 300, 96, 48, 5  # An expert gets more rows than the kernel takes at once.
ROUTINGS = {
    "one": Routing(top_k=1, renormalize=False),
    "renormalised": Routing(top_k=3, renormalize=True),
    "all, scaled": Routing(top_k=EXPERTS, renormalize=True, scales=np.float32([1, 2, 0, -1, 0.5])),
}


def mixture(backend, dtype, routing, activation="silu", router=None):
    """A function from row numbers to their outputs. The same arguments give the same numbers on any back end."""
    generator = np.random.default_rng(0)

    def random(*shape):
        return generator.normal(size=shape).astype(np.float32)

    def matrix(outputs, inputs, gated):
        result = backend.matrix(outputs, inputs, dtype, gated=gated)
        result.load(0, 4 * random((1 + gated) * outputs, inputs) / inputs**0.5)  # Some gates reach gpt-oss's limit.
        result.load_bias(random((1 + gated) * outputs))
        return result

    inputs, norm = random(ROWS, WIDTH + EXPERTS), Norm(1 + random(WIDTH) / 4, 1e-2)
    if router is not None:
        inputs[:, WIDTH:] = router
    matrices = matrix(EXPERTS * INNER, WIDTH, True), matrix(EXPERTS * WIDTH, INNER, False)

    def forward(ops):
        both = ops.input_embeds(WIDTH + EXPERTS)
        x, logits = ops.columns(both, 0, WIDTH), ops.columns(both, WIDTH, EXPERTS)
        return [ops.experts(x, logits, *matrices, norm=norm, activation=activation, routing=routing)]

    run = backend.compile(forward, backend.kv_store((LayerCache(1, 2),), 19))

    def apply(numbers):
        rows = Rows(input_embeds=inputs[numbers])
        rows.add_sequence(list(range(19)), [0] * len(numbers))
        return np.asarray(run(rows)[0])

    return apply
