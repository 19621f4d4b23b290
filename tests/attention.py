"""One attention layer on any back end, and ragged trees to give it."""

import numpy as np
import torch

from foredraft.ops.cache_spec import LayerCache
from foredraft.ops.dtype import DType
from foredraft.ops.protocol import Norm
from foredraft.ops.rows import PAGE_SIZE, Rows

PAGES = 24
TOKENS = 100
SHAPES = [(1, 1, 2), (4, 2, 16), (3, 3, 64), (7, 1, 80), (2, 1, 128), (50, 1, 8)]  # heads, key-value heads, size


class Attention:
    """One layer whose token i stands for fixed random queries, keys and values. Its cache starts full of junk."""

    def __init__(self, backend, heads, kv_heads, head_dim, *, norms=True, scale=1.0, first_layer=None):
        generator = torch.Generator().manual_seed(0)
        qkv = torch.randn(TOKENS + 1, (heads + 2 * kv_heads) * head_dim, generator=generator) * scale
        qkv[TOKENS] = torch.nan
        table = backend.matrix(*qkv.shape, DType.F32)
        table.load(0, qkv.numpy())
        pair = [Norm(1 + torch.randn(head_dim, generator=generator).numpy() / 4, 1e-2) if norms else None for _ in "qk"]
        frequencies = (100.0 ** -torch.linspace(0, 1, head_dim // 2)).tolist()
        self.store = backend.kv_store(
            (first_layer or LayerCache(kv_heads, head_dim), LayerCache(kv_heads, head_dim)), PAGES
        )
        self._run = backend.compile(
            lambda ops: [ops.attention(ops.embed(table), ops.rope_table(frequencies), 1, *pair, 0.8 * head_dim**-0.5)],
            self.store,
        )
        self.keys_values = qkv[:, heads * head_dim :].contiguous().numpy()

        def write_kv(ops):
            ops.write_kv(ops.input_embeds(2 * kv_heads * head_dim), ops.rope_table(frequencies), 1, pair[1])
            return []

        self.write_kv = backend.compile(write_kv, self.store)
        if hasattr(self.store, "entries"):
            for layer in self.store.entries:
                layer.fill_(torch.nan)
            if layer.is_cuda:
                torch.cuda.synchronize()
        else:
            self.causal(list(range(PAGES)), [TOKENS] * PAGES * PAGE_SIZE)

    def __call__(self, rows):
        rows.outputs = list(range(len(rows)))
        return np.asarray(self._run(rows)[0])

    def causal(self, pages, tokens, start=0):
        rows = Rows()
        rows.add_sequence(pages, tokens, start)
        return self(rows)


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
