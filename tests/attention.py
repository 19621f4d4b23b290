"""One attention layer on any back end, and ragged trees to give it."""

import numpy as np
import torch

from foredraft.ops.cache_spec import LayerCache
from foredraft.ops.cpu.backend import CpuBackend
from foredraft.ops.dtype import DType
from foredraft.ops.protocol import PLAIN_ATTENTION, AttentionOptions, Norm
from foredraft.ops.rows import PAGE_SIZE, Rows

PAGES = 24
TOKENS = 100
SHAPES = [(1, 1, 2), (4, 2, 16), (3, 3, 64), (7, 1, 80), (2, 1, 128), (50, 1, 8)]  # heads, key-value heads, size

# What only some families' attention has, for 4 heads of the size 16.
VARIANTS = {
    **{f"window {size}": {"window": size} for size in (1, 5, 16, 37)},
    "partial RoPE": {"pairs": 3},
    "sinks": {"options": AttentionOptions(sinks=np.float32([3, -1, 0, 90])), "window": 20},
    "value norm": {"options": AttentionOptions(value_norm=Norm(np.ones(16, np.float32), 1e-2))},
    "growth": {"options": AttentionOptions(growth=0.4, growth_period=8)},
}


class Attention:
    """One layer whose token i stands for fixed random queries, keys and values. Its cache starts full of junk."""

    def __init__(self, backend, heads, kv_heads, head_dim, *, norms=True, scale=1.0, first_layer=None, **variant):
        """`variant` may give a `window`, the `options`, the number of `pairs` that RoPE turns, and the `pages`."""
        pages = variant.get("pages", PAGES)
        window, options = variant.get("window"), variant.get("options", PLAIN_ATTENTION)
        generator = torch.Generator().manual_seed(0)
        qkv = torch.randn(TOKENS + 1, (heads + 2 * kv_heads) * head_dim, generator=generator) * scale
        qkv[TOKENS] = torch.nan
        table = backend.matrix(*qkv.shape, DType.F32)
        table.load(0, qkv.numpy())
        pair = [Norm(1 + torch.randn(head_dim, generator=generator).numpy() / 4, 1e-2) if norms else None for _ in "qk"]
        frequencies = (100.0 ** -torch.linspace(0, 1, variant.get("pairs", head_dim // 2))).tolist()
        self.store = backend.kv_store(
            (first_layer or LayerCache(kv_heads, head_dim), LayerCache(kv_heads, head_dim, window)), pages
        )

        def attend(ops):
            rope_table = ops.rope_table(frequencies)
            return [ops.attention(ops.embed(table), rope_table, 1, *pair, 0.8 * head_dim**-0.5, options)]

        self._run = backend.compile(attend, self.store)
        self.keys_values = qkv[:, heads * head_dim :].contiguous().numpy()

        def write_kv(ops):
            ops.write_kv(ops.input_embeds(2 * kv_heads * head_dim), ops.rope_table(frequencies), 1, pair[1])
            return []

        self.write_kv = backend.compile(write_kv, self.store)
        if isinstance(backend, CpuBackend):
            self.causal(list(range(pages)), [TOKENS] * pages * PAGE_SIZE)
        else:
            poison(self.store)

    def __call__(self, rows):
        rows.outputs = list(range(len(rows)))
        return np.asarray(self._run(rows)[0])

    def causal(self, pages, tokens, start=0):
        rows = Rows()
        rows.add_sequence(pages, tokens, start)
        return self(rows)


def poison(store):
    """Fill a cache of the reference or the CUDA back end with junk, and return its arrays."""
    arrays = [each.values for each in store.arrays.entries.values()] if hasattr(store, "arrays") else store.entries
    for array in arrays:
        array.fill_(torch.nan if array.is_floating_point() else 127)
    if array.is_cuda:
        torch.cuda.synchronize()
    return arrays


def assert_nodes_are_plain_steps(make, instruction_set, kv_cache_dtype="fp16"):
    """`make` builds a layer on a back end. Each node of a forest must get the bits that decoding its text gives."""
    rows, texts = forest(1)
    together = make(CpuBackend(3, instruction_set, kv_cache_dtype=kv_cache_dtype))(rows)
    plain, pages = make(CpuBackend(1, instruction_set, kv_cache_dtype=kv_cache_dtype)), list(range(PAGES))
    for actual, text in list(zip(together, texts, strict=True))[::3]:
        plain.causal(pages, text[:-1])
        assert np.array_equal(actual, plain.causal(pages, text[-1:], len(text) - 1)[0])


def forest(seed):
    """Rows for three sequences on scattered pages, each a prompt and a random tree, and the text down to each row."""
    generator = np.random.default_rng(seed)
    pages = generator.permutation(PAGES).tolist()
    rows, texts = Rows(), []
    for table, length, nodes in [(pages[:8], 79, 40), (pages[8:9], 1, 9), (pages[9:12], 32, 5)]:
        prompt = generator.integers(TOKENS, size=length).tolist()
        rows.add_sequence(table, prompt)
        texts += [prompt[: end + 1] for end in range(length)]
        tree = [((), prompt)]
        for slot in range(length, length + nodes):
            path, text = tree[generator.integers(max(0, len(tree) - 4), len(tree))]
            tree.append(((*path, slot), [*text, int(generator.integers(TOKENS))]))
            rows.add_node(tree[-1][1][-1], length, tree[-1][0])
            texts.append(tree[-1][1])
    return rows, texts
