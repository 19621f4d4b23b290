"""The plans that the device makes of a pass's rows, with padding anywhere among them."""

from itertools import chain

import numpy as np
import pytest
from attention import Attention, forest
from block_rows import add_block
from recurrent_layers import LAYERS

from foredraft.ops.arrays import Arrays
from foredraft.ops.cuda.layout.attention import chunk_borders, plan_attention
from foredraft.ops.cuda.layout.buckets import bucketed
from foredraft.ops.cuda.layout.records import Field, Piece
from foredraft.ops.cuda.packing import to_bytes
from foredraft.ops.row_arrays import to_arrays
from foredraft.ops.rows import Rows


def planned(backend, rows, window=None, *, outputs_only=False):
    def work(arrays):
        return (plan_attention(arrays, window, outputs_only=outputs_only),)

    return backend.launch(work, bucketed(Arrays(), to_arrays(rows), scans=False), capture=False)[0].read()


@pytest.mark.parametrize(("window", "outputs_only"), [(None, False), (700, False), (5000, True)])
def test_the_pieces_cover_each_shared_chunk_of_each_row_once(cuda, window, outputs_only):
    backend, generator, borders = cuda(), np.random.default_rng(0), chunk_borders(window)
    for sequences in [1, 3, 8, 20] * 2:
        rows = Rows()
        for _ in range(sequences):
            start = int(generator.integers(1, generator.choice([300, 40_000])))
            rows.add_sequence(range(100, 2700), [1] * generator.choice([0, 1, 150], p=[0.2, 0.6, 0.2]), start)
            add_block(rows, [2] * generator.integers(1, 9), start, start)
        rows.outputs = [*range(len(rows))[-20:], 0, len(rows) - 1]
        chosen = rows.outputs if outputs_only else range(len(rows))
        plan = planned(backend, rows, window, outputs_only=outputs_only)
        covered = [[] for _ in plan.records]
        for first, count, index, first_chunk, last_chunk, begin, end in plan.pieces.tolist():
            own = plan.records[first : first + count]
            assert count <= plan.group_rows
            assert len(set(own[:, Field.PAGE_TABLE])) <= 1
            assert (begin <= own[:, Field.START]).all()
            assert (own[:, Field.SHARED] <= end).all()
            for chunks in covered[first : first + count]:
                assert len(chunks) == index
                chunks.append(range(first_chunk, last_chunk + 1))
        for row, record, chunks in zip(chosen, plan.records.tolist(), covered, strict=False):
            chunks = chunks[: record[Field.PARTIALS]]
            every, shared, length = [*chain(*chunks)], record[Field.SHARED], record[Field.LENGTH]
            assert length == rows.prefixes[row] + len(rows.ancestor_slots[row])
            assert every == list(range(every[0], every[-1] + 1))
            assert borders[every[0]] <= record[Field.START] == max(0, length - (window or length))
            assert shared <= borders[every[-1] + 1]
            if shared < length:  # The row's own keys go on with a chunk that is a piece, or else begin a chunk.
                assert list(chunks[-1]) == [record[Field.CHUNK]] or shared == borders[record[Field.CHUNK] + 1]
        ends = np.append(plan.records[1:, Field.FIRST_PARTIAL], plan.partials)
        assert (plan.records[:, Field.FIRST_PARTIAL] + list(map(len, covered)) <= ends).all()


def test_one_request_meets_few_sizes_of_pass_and_a_long_context_fills_the_gpu(cuda):
    def steps(*lengths):
        rows = Rows()
        for length in lengths:
            rows.add_sequence(range(length // 16 + 1), [1], length)
        return rows

    sizes = {to_bytes(bucketed(Arrays(), to_arrays(steps(each)), scans=False))[0] for each in range(0, 60_000, 97)}
    assert len(sizes) == 3
    for rows in (steps(16_000), steps(16_000, 5, 5, 5)):
        assert 32 <= np.count_nonzero(planned(cuda(), rows).pieces[:, Piece.ROWS]) <= 64


def with_padding(rows, generator):
    """The rows with copies of some as padding, a whole sequence of it first, and much at the end. Then their places."""
    count = len(rows.tokens)
    order = np.sort(np.concatenate([np.arange(count), generator.integers(count, size=count // 3)]))
    order = np.concatenate([[0, 0], order, [count - 1] * 70])
    places = np.array([generator.choice(np.flatnonzero(order[2:-70] == row)) + 2 for row in range(count)])
    names = "tokens", "positions", "prefixes", "ancestor_slots"
    slots, sequences = np.full(len(order), -1), rows.sequences[order] + (np.arange(len(order)) >= 2)
    slots[places] = rows.slots
    padded = rows._replace(
        **{name: getattr(rows, name)[order] for name in names},
        slots=slots,
        sequences=sequences,
        tables=np.concatenate([rows.tables[:1], rows.tables]),
        most_rows=int(np.bincount(sequences[:-70]).max()),
        whole_trees=True,
    )
    return padded, places


@pytest.mark.parametrize("name", ["attention", "most taps", "smallest state"])
def test_padding_anywhere_changes_no_bit_and_has_finite_results(cuda, name):
    make, (rows, _) = LAYERS.get(name, lambda backend: Attention(backend, 4, 1, 16)), forest(0)
    expected, layer = make(cuda())(rows), make(backend := cuda())
    padded, places = with_padding(to_arrays(rows), np.random.default_rng(0))
    actual = backend.launch(layer._run.__call__, padded)[0].read()
    assert len(actual) == len(padded.tokens)
    assert np.array_equal(actual[places], expected)
    assert np.isfinite(actual).all()


def test_drafts_after_distant_prefixes_of_one_sequence_have_the_bits_that_they_have_alone(cuda, monkeypatch):
    monkeypatch.setattr("foredraft.ops.cuda.layout.attention._MOST_PIECES", 2)
    layer, pages = Attention(cuda(), 2, 1, 16, pages=40), range(40)
    prompt = Rows(input_embeds=layer.keys_values[np.arange(400) % 50])
    prompt.add_sequence(pages, [0] * 400)
    layer.write_kv(prompt)

    def drafts(prefixes):
        rows = Rows()
        rows.add_sequence(pages)
        for prefix in prefixes:
            rows.add_node(7, prefix, [400 + prefix // 4])
        return layer(rows)

    prefixes = [5, 128, 200, 270, 399]
    assert np.array_equal(drafts(prefixes), np.concatenate([drafts([each]) for each in prefixes]))
