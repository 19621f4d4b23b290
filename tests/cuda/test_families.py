"""Every family's forward pass, with the types of weights and of cache taking turns."""

from itertools import cycle

import numpy as np
import pytest
from tiny import FAMILIES, save_tiny_model

from foredraft.models.source import ModelSource
from foredraft.ops.reference.backend import ReferenceBackend
from foredraft.ops.rows import Rows
from foredraft.runtime.footprint import Planned

PROMPT, REPLY, PAGES = list(range(40, 63)), [7, 8], (4, 1)  # The prompt is longer than most of the windows.
STORED = {"qwen2": ("float16", 0.05), "qwen3": ("bfloat16", 0.6)}
WEIGHTS = [
    ("bfloat16", "int4", "int8"),
    ("float16", None, "fp16"),
    ("float32", "int8", "fp16"),
    ("bfloat16", None, "int8"),
]


def decoder(folder, backend, quantize=None, aux_hidden_layers=()):
    return Planned(ModelSource(folder), backend, quantize).decoder(8, aux_hidden_layers)


def text(tokens, start, outputs):
    rows = Rows(outputs=outputs)
    rows.add_sequence(PAGES, tokens, start)
    return rows


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_and_states_agree_with_the_reference(cuda, tmp_path, family):
    dtype, error = STORED.get(family, ("float32", 0.02))
    model = save_tiny_model(tmp_path, family, dtype=dtype)
    ours, reference = (decoder(model, each, aux_hidden_layers=[0]) for each in (cuda(), ReferenceBackend()))
    for rows in (text(PROMPT, 0, outputs=[]), text([7, 8, 9], len(PROMPT), outputs=[2, 0])):
        for actual, expected in zip(ours.forward(rows), reference.forward(rows), strict=True):
            assert np.asarray(actual).shape == expected.shape
            assert np.allclose(actual, expected, rtol=0, atol=error)


@pytest.mark.parametrize(
    ("family", "dtype", "quantize", "kv_cache_dtype"), [(each, *rest) for each, rest in zip(FAMILIES, cycle(WEIGHTS))]
)
def test_a_token_has_the_same_bits_alone_and_in_a_tree_in_a_batch(
    cuda, tmp_path, family, dtype, quantize, kv_cache_dtype
):
    model = decoder(save_tiny_model(tmp_path, family, dtype=dtype), cuda(kv_cache_dtype=kv_cache_dtype), quantize)
    rows, end = Rows(), len(PROMPT)
    rows.add_sequence([6], [1, 2, 3])
    rows.add_sequence(PAGES, PROMPT)
    for token, path in [(99, [end]), (REPLY[0], [end + 1]), (REPLY[1], [end + 1, end + 2])]:
        rows.add_node(token, end, path)
        rows.want_logits()
    together = np.asarray(model.run(rows))[1:]
    alone = np.concatenate([model.run(text([token], at, outputs=[0])) for at, token in enumerate(REPLY, end)])
    assert np.array_equal(together, alone)
    assert np.isfinite(alone).all()
    assert not np.array_equal(*alone)


@pytest.mark.parametrize("family", ["llama", "gemma4_moe", "lfm2"])
def test_int8_weights_with_their_folded_norms_stay_near_the_references_floats(cuda, tmp_path, family):
    model, rows = save_tiny_model(tmp_path, family), text(PROMPT[:6], 0, outputs=list(range(6)))
    actual, expected = (
        np.asarray(decoder(model, cuda(), "int8").run(rows)),
        decoder(model, ReferenceBackend()).run(rows),
    )
    assert 0.001 < np.median((actual - expected).std(1)) / expected.std() < 0.04
