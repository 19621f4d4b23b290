"""Tests of the buckets, the padding and the static buffers, with a whole model."""

from itertools import chain

import numpy as np
import pytest
import torch
from attention import poison
from tiny import save_tiny_model

from foredraft import ForedraftError
from foredraft.models.source import ModelSource
from foredraft.ops.cuda import passes
from foredraft.ops.cuda.kernels import pointwise
from foredraft.ops.cuda.layout.attention import Field, Paths, Piece, chunk_borders
from foredraft.ops.cuda.layout.inputs import sizes_of
from foredraft.ops.cuda.layout.sections import Tokens
from foredraft.ops.reference.backend import ReferenceBackend
from foredraft.ops.rows import Rows
from foredraft.runtime.footprint import Planned


def decoder(folder, backend):
    return Planned(ModelSource(folder), backend, quantize=None).decoder(20)


def text(tokens, start=0, outputs=None, pages=(4, 1, 9)):
    rows = Rows(outputs=list(range(len(tokens))) if outputs is None else outputs)
    rows.add_sequence(pages, tokens, start)
    return rows


@pytest.mark.parametrize("graphs", [False, True])
def test_passes_of_one_bucket_share_their_buffers_and_keep_their_results(cuda, target, captures, graphs):
    ours, reference = decoder(target, cuda(cuda_graphs=graphs)), decoder(target, ReferenceBackend())
    texts = [text(list(range(8))), text([30] * 5, 8, outputs=[4]), text([9] * 7, pages=[13])]
    results, addresses = [], set()
    for rows in texts:
        results.append(ours.run(rows))
        addresses |= {each.inputs[0].plans[Tokens()].tokens.data_ptr() for each in ours._run._passes.values()}
    assert len(addresses) == len(captures) == graphs
    for actual, rows in zip(results, texts, strict=True):
        assert np.allclose(actual, reference.run(rows), rtol=0, atol=0.02)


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
    monkeypatch.setattr(passes, "_MAX_RESULT_BYTES", 100)
    assert np.allclose(ours.run(text([1])), reference.run(text([1])), rtol=0, atol=0.02)
    assert len(captures) == 1


def test_the_graph_that_has_waited_longest_makes_room(cuda, target, captures, monkeypatch):
    monkeypatch.setattr(passes, "_MAX_GRAPHS", 2)
    ours, counts = decoder(target, cuda()), []
    for rows in (1, 2, 1, 4, 1, 2):
        ours.run(text([1] * rows))
        counts.append(len(captures))
    assert counts == [1, 2, 2, 3, 3, 4]


@pytest.mark.parametrize("window", [None, 700])
def test_the_pieces_cover_each_shared_chunk_of_each_row_once_and_fit_a_few_sizes(window):
    generator, borders, sizes = np.random.default_rng(0), chunk_borders(window), set()
    for _ in range(100):
        rows = Rows()
        for _ in range(generator.choice([1, 3, 8, 40])):
            start = int(generator.integers(1, 40_000))
            rows.add_sequence(range(100, 2700), [1] * generator.choice([0, 1, 150], p=[0.2, 0.7, 0.1]), start)
            rows.add_block([2] * generator.integers(1, 9), start, start)
        plan = Paths(window).plan(rows)
        assert len(rows) <= len(plan.records) < 2 * len(rows)
        covered = [[] for _ in rows.tokens]
        for first, count, index, first_chunk, last_chunk, _, _ in plan.pieces.tolist():
            assert count <= plan.group_rows
            assert len(set(rows.sequences[first : first + count])) <= 1
            for chunks in covered[first : first + count]:
                assert len(chunks) == index
                chunks.append(range(first_chunk, last_chunk + 1))
        partials = 0
        for record, chunks in zip(plan.records.tolist(), covered, strict=False):
            every, start, shared = [*chain(*chunks)], record[Field.START], record[Field.SHARED]
            assert every == list(range(every[0], record[Field.CHUNK] + 1))
            assert borders[every[0]] <= start
            assert borders[every[-1]] <= shared <= borders[every[-1] + 1]
            assert len(chunks[-1]) == 1
            assert (record[Field.FIRST_PARTIAL], record[Field.PARTIALS]) == (partials, len(chunks))
            partials += len(chunks)
        assert partials <= plan.partials
        sizes.add((len(plan.pieces), plan.group_rows))
    assert len(sizes) <= 12


def test_one_request_meets_few_sizes_of_pass_and_a_long_context_fills_the_gpu():
    def plan(length):
        rows = Rows()
        rows.add_sequence(range(length // 16 + 1), [1], length)
        return Paths(None).plan(rows)

    assert len({sizes_of({Paths(None): plan(length)}) for length in range(0, 60_000, 97)}) == 3
    assert 32 <= np.count_nonzero(plan(16_000).pieces[:, Piece.ROWS]) <= 64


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
