"""Tests of the buckets, the padding and the static buffers, with a whole model."""

from functools import partial

import numpy as np
import pytest
import torch
from attention import poison
from tiny import save_tiny_model

from foredraft import ForedraftError
from foredraft.models.source import ModelSource
from foredraft.ops.cuda import graphs
from foredraft.ops.cuda.kernels import pointwise
from foredraft.ops.reference.backend import ReferenceBackend
from foredraft.ops.row_arrays import to_arrays
from foredraft.ops.rows import Rows
from foredraft.runtime.footprint import Planned


def decoder(folder, backend):
    return Planned(ModelSource(folder), backend, quantize=None).decoder(20)


def text(tokens, start=0, outputs=None, pages=(4, 1, 9)):
    rows = Rows(outputs=list(range(len(tokens))) if outputs is None else outputs)
    rows.add_sequence(pages, tokens, start)
    return rows


@pytest.mark.parametrize("cuda_graphs", [False, True])
@pytest.mark.parametrize("launched", [False, True])
def test_passes_of_one_bucket_share_a_graph_and_keep_their_results(cuda, target, captures, cuda_graphs, launched):
    ours, reference = decoder(target, cuda(cuda_graphs=cuda_graphs)), decoder(target, ReferenceBackend())
    texts = [text(list(range(8))), text([30] * 5, 8, outputs=[4]), text([9] * 7, pages=[13])]
    if launched:
        handles = ours.backend.launch(lambda *each: tuple(map(ours.run, each)), *map(to_arrays, texts), capture=False)
        results = [handle.read() for handle in handles]
    else:
        results = list(map(ours.run, texts))
    assert len(captures) == cuda_graphs
    for actual, rows in zip(results, texts, strict=True):
        assert len(actual) == len(rows.outputs)
        assert np.allclose(actual, reference.run(rows), rtol=0, atol=0.02)


def test_passes_that_feed_one_another_are_one_graph(cuda, target, captures):
    def twice(model, rows):
        xp, first = model.backend.arrays, model.run(rows)
        further = {name: getattr(rows, name) + 3 for name in ("positions", "slots", "prefixes")}
        none = model.run(rows._replace(outputs=rows.outputs[:0]))
        return none, model.run(rows._replace(tokens=xp.argsort(-first)[:, 0], **further))

    ours, reference = decoder(target, cuda()), decoder(target, ReferenceBackend())
    work = partial(twice, ours)
    for tokens in ([1, 2, 3], [50, 60, 70]):
        none, actual = (each.read() for each in ours.backend.launch(work, to_arrays(text(tokens))))
        expected = reference.run(text(reference.run(text(tokens)).argmax(1).tolist(), 3))
        assert none.shape == (0, expected.shape[1])
        assert np.allclose(actual, expected, rtol=0, atol=0.02)
    assert len(captures) == 1


def test_padding_writes_nothing_and_spoils_nothing(cuda, target):
    ours = decoder(target, cuda())
    ours.weights.embedding.weight[0] = torch.nan  # the padding's token
    entries = poison(ours.cache._store)
    assert np.isfinite(ours.run(text([1, 2, 3, 4, 5]))).all()
    written = torch.stack(entries).isfinite().flatten(2).any(2)
    assert written.nonzero().tolist() == [[layer, 64 + slot] for layer in (0, 1) for slot in range(5)]


def test_long_passes_are_captured_unless_their_results_are_huge(cuda, tmp_path, captures, monkeypatch):
    model = save_tiny_model(tmp_path, num_hidden_layers=1, num_key_value_heads=1)
    ours, reference = decoder(model, cuda()), decoder(model, ReferenceBackend())
    for count in (270, 257):
        rows = text([row % 200 for row in range(count)], outputs=[256], pages=range(20))
        assert np.allclose(ours.run(rows), reference.run(rows), rtol=0, atol=0.02)
    monkeypatch.setattr(graphs, "_MAX_RESULT_BYTES", 100)
    assert np.allclose(ours.run(text([1])), reference.run(text([1])), rtol=0, atol=0.02)
    assert len(captures) == 1


def test_the_graph_that_has_waited_longest_makes_room(cuda, target, captures, monkeypatch):
    monkeypatch.setattr(graphs, "_MAX_GRAPHS", 2)
    ours, counts = decoder(target, cuda()), []
    for rows in (1, 2, 1, 4, 1, 2):
        ours.run(text([1] * rows))
        counts.append(len(captures))
    assert counts == [1, 2, 2, 3, 3, 4]


def test_running_out_of_memory_names_the_setting(cuda, target, monkeypatch):
    def exhausted(*arguments, **settings):
        raise torch.cuda.OutOfMemoryError

    ours = decoder(target, cuda())
    with monkeypatch.context() as patch:
        patch.setattr(pointwise, "stage", exhausted)
        with pytest.raises(ForedraftError, match="ran out of memory in a pass; lower cache_tokens or max_batch"):
            ours.run(text([1]))
    assert np.isfinite(ours.run(text([1]))).all()
    monkeypatch.setattr(type(ours.backend), "kv_store", exhausted)
    with pytest.raises(ForedraftError, match=r"while loading .*; lower cache_tokens"):
        decoder(target, ours.backend)


def test_an_old_triton_is_refused_with_the_remedy(cuda, monkeypatch):
    monkeypatch.setattr("triton.__version__", "3.4.0")
    with pytest.raises(ForedraftError, match=r"Triton 3\.4\.0 is too old .* PyTorch 2\.9"):
        cuda()
