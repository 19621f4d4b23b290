"""Tests of the buckets, the padding and the static buffers, with a whole model."""

import numpy as np
import pytest
import torch
from tiny import FAMILIES, LLAMA_LIKE, save_tiny_model

from foredraft import ForedraftError
from foredraft.models.source import ModelSource
from foredraft.ops.cuda.kernels import pointwise
from foredraft.ops.cuda.layout import BUCKETS, Field, Split, Tiling, lay_out
from foredraft.ops.reference.backend import ReferenceBackend
from foredraft.ops.rows import Rows
from foredraft.runtime.plan import Planned


def decoder(folder, backend, aux_hidden_layers=()):
    return Planned(ModelSource(folder), backend, quantize=None).decoder(20, aux_hidden_layers)


def text(tokens, start=0, outputs=None, pages=(4, 1, 9)):
    rows = Rows(outputs=list(range(len(tokens))) if outputs is None else outputs)
    rows.add_sequence(pages, tokens, start)
    return rows


@pytest.mark.parametrize(
    ("family", "dtype", "error"),
    [
        ("llama3", "float32", 0.02),
        ("qwen2", "float16", 0.05),
        ("qwen3", "bfloat16", 0.6),
        ("smollm3", "float32", 0.02),
        ("granite", "float32", 0.02),
        *((family, "float32", 0.02) for family in FAMILIES if family not in (*LLAMA_LIKE, "llama3")),
    ],
)
def test_logits_and_states_agree_with_the_reference(cuda, tmp_path, family, dtype, error):
    model = save_tiny_model(tmp_path, family, dtype=dtype)
    ours, reference = decoder(model, cuda(), [0]), decoder(model, ReferenceBackend(), [0])
    for rows in (text(list(range(40, 51)), outputs=[]), text([7, 8, 9], 11, outputs=[2, 0])):
        for actual, expected in zip(ours.forward(rows), reference.forward(rows), strict=True):
            assert np.asarray(actual).shape == expected.shape
            assert np.allclose(actual, expected, rtol=0, atol=error)


@pytest.mark.parametrize("graphs", [False, True])
def test_passes_of_one_bucket_share_their_buffers_and_keep_their_results(cuda, target, captures, graphs):
    ours, reference = decoder(target, cuda(cuda_graphs=graphs)), decoder(target, ReferenceBackend())
    passes = [text(list(range(8))), text([30] * 5, 8, outputs=[4]), text([9] * 7, pages=[13])]
    results, addresses = [], set()
    for rows in passes:
        results.append(ours.run(rows))
        addresses |= {each.buffers[0].layout.data_ptr() for each in ours._run._passes.values()}
    assert len(addresses) == 1
    assert len(captures) == graphs
    for actual, rows in zip(results, passes, strict=True):
        assert np.allclose(actual, reference.run(rows), rtol=0, atol=0.02)


def test_padding_writes_nothing_and_spoils_nothing(cuda, target):
    ours = decoder(target, cuda())
    with ours.cache._store.stream.use():
        for entries in ours.cache._store.entries:
            entries.fill_(torch.nan)
        ours.weights.embedding.weight[0] = torch.nan  # the padding's token
    assert np.isfinite(ours.run(text([1, 2, 3, 4, 5]))).all()
    written = torch.stack(ours.cache._store.entries).isfinite().flatten(2).any(2)
    assert written.nonzero().tolist() == [[layer, 64 + slot] for layer in (0, 1) for slot in range(5)]


def test_a_pass_beyond_the_buckets_is_not_kept(cuda, tmp_path, captures):
    model = save_tiny_model(tmp_path, num_hidden_layers=1, num_key_value_heads=1)
    ours = decoder(model, cuda())
    rows = text([row % 200 for row in range(BUCKETS[-1] + 1)], outputs=[256], pages=range(20))
    assert np.allclose(ours.run(rows), decoder(model, ReferenceBackend()).run(rows), rtol=0, atol=0.02)
    assert not captures
    assert not ours._run._passes


def test_the_splits_cover_each_shared_key_of_each_row_once():
    generator, tiling = np.random.default_rng(0), Tiling(rows=5, keys=64, split=True)
    seen = set()
    for _ in range(200):
        rows = Rows()
        for _ in range(generator.integers(1, 9)):
            start = int(generator.integers(40_000))
            rows.add_sequence(range(2600), [1] * generator.integers(20), start)
            rows.add_block([2] * generator.integers(1, 9), start, start)
        sizes, array = lay_out(rows, tiling)
        records, splits, _, lists = sizes.sections(array)
        assert len(rows) <= sizes.rows < 2 * len(rows)
        assert len(lists) <= sizes.lists
        covered = np.zeros(sizes.rows, int)
        for first, count, index, end in splits[splits[:, Split.ROWS] > 0]:
            group = slice(first, first + count)
            assert count <= 5
            assert len(set(rows.sequences[group])) == 1
            assert index < tiling.splits_per_prefix(sizes.rows)
            assert (covered[group] == index * records[group, Field.SPLIT_LENGTH]).all()
            covered[group] = end
        assert (covered >= records[:, Field.SHARED_LENGTH]).all()
        seen.add(sizes)
    assert len(seen) <= 2 * len(BUCKETS)


def test_running_out_of_memory_names_the_setting(cuda, target, monkeypatch):
    def exhausted(*arguments, **settings):
        raise torch.cuda.OutOfMemoryError

    ours = decoder(target, cuda())
    with monkeypatch.context() as patch:
        patch.setattr(pointwise, "rms_norm", exhausted)
        with pytest.raises(ForedraftError, match="ran out of memory in a pass; lower cache_tokens or max_batch"):
            ours.run(text([1]))
    assert np.isfinite(ours.run(text([1]))).all()
    monkeypatch.setattr(type(ours.backend), "kv_store", exhausted)
    with pytest.raises(ForedraftError, match=r"while loading .*; lower cache_tokens"):
        decoder(target, ours.backend)
