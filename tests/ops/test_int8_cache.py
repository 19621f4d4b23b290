"""The KV cache in 8 bits: the reference back end against llama.cpp's format, and the CPU's against its oracle."""

import gguf
import integer_attention
import numpy as np
import pytest
import torch
from attention import PAGES, SHAPES, VARIANTS, Attention, assert_nodes_are_plain_steps, forest

from foredraft.ops.cache_spec import LayerCache, RecurrentCache
from foredraft.ops.cpu.backend import CpuBackend
from foredraft.ops.reference.backend import ReferenceBackend
from foredraft.ops.reference.paged import dequantize_heads, quantize_heads
from foredraft.ops.rows import PAGE_SIZE, Rows, locate

REFERENCE = ReferenceBackend(kv_cache_dtype="int8")
CASES = {str(shape): (shape, {}) for shape in [*SHAPES, (2, 1, 512)]}
CASES |= {name: ((4, 2, 16), variant) for name, variant in VARIANTS.items()}


@pytest.fixture
def kernels(instruction_set):
    return CpuBackend(2, instruction_set, kv_cache_dtype="int8")


def test_the_format_is_q8_0_along_a_head():
    """llama.cpp divides by the scale before it is rounded to fp16, so a few codes differ by one."""
    heads = torch.randn(200, 96, generator=torch.Generator().manual_seed(0))
    blocks = gguf.quantize(heads.numpy(), gguf.GGMLQuantizationType.Q8_0).reshape(200, 3, 34)
    codes, scales = quantize_heads(heads)
    assert np.array_equal(scales.numpy(), blocks[..., :2].copy().view(np.float16)[..., 0])
    differences = np.abs(codes.numpy() - blocks[..., 2:].view(np.int8).reshape(200, 96))
    assert differences.max() == 1
    assert differences.mean() < 0.02


def test_zeros_the_largest_numbers_and_a_short_group():
    head = torch.cat([torch.zeros(32), torch.full((32,), -65504.0), torch.tensor([127.0, 2.5, -3.5])])
    expected = [0] * 32 + [-127 * 515.5] * 32 + [127, 2, -4]
    assert dequantize_heads(*quantize_heads(head)).tolist() == expected


@pytest.mark.parametrize(("shape", "variant"), CASES.values(), ids=CASES)
def test_ragged_trees_agree_with_the_reference_and_with_plain_steps(
    kernels, instruction_set, shape, variant, monkeypatch
):
    oracle = integer_attention.imitation(instruction_set, monkeypatch)
    rows, _ = forest(0)
    errors = np.abs(Attention(kernels, *shape, **variant)(rows) - Attention(oracle, *shape, **variant)(rows))
    assert errors.max() < 1e-2  # A key that lies between two codes may round either way.
    assert np.median(errors) < 1e-6
    assert_nodes_are_plain_steps(lambda backend: Attention(backend, *shape, **variant), instruction_set, "int8")


def test_attention_stays_close_to_that_over_fp16():
    rows, _ = forest(0)
    errors = Attention(REFERENCE, 4, 2, 64)(rows) - Attention(ReferenceBackend(), 4, 2, 64)(rows)
    assert 1e-3 < np.abs(errors).max() < 0.03


def test_whole_numbers_stray_at_most_about_twice_as_far_as_the_cache_alone(kernels):
    rows, _ = forest(0)
    exact, cached, integer = (Attention(each, 4, 2, 64)(rows) for each in (ReferenceBackend(), REFERENCE, kernels))
    assert 1 < (integer - exact).std() / (cached - exact).std() < 2.2


def test_a_path_over_several_chunks_with_a_tree_across_their_border(kernels, instruction_set, monkeypatch):
    oracle = integer_attention.imitation(instruction_set, monkeypatch)
    text, pages = np.random.default_rng(0).integers(100, size=600).tolist(), list(range(50))
    tree = Rows()
    tree.add_sequence(pages)
    for depth, token in enumerate(text[500:], 1):  # Every second slot, so that no node lies where a plain step would.
        tree.add_node(token, 500, tuple(range(501, 501 + 2 * depth, 2)))
    layers = [Attention(backend, 6, 2, 40, pages=len(pages)) for backend in (kernels, oracle)]
    actual, expected = (layer.causal(pages, text) for layer in layers)
    assert np.abs(actual - expected).max() < 1e-2
    assert np.median(np.abs(actual - expected)) < 1e-6
    assert np.array_equal(layers[0](tree), actual[500:])


@pytest.mark.parametrize("scale", [0.0, 1e-9, 1e-5, 1.0, 1e5])
def test_values_of_any_size_are_read_back_to_8_bits(kernels, scale):
    rows = Rows()
    for token in range(PAGES):
        rows.add_sequence([token], [token])
    values = Attention(ReferenceBackend(torch.float32), 1, 1, 70, scale=scale)(rows)  # a lone row's output is its value
    values = values.clip(-65504, 65504)
    assert np.linalg.norm(Attention(kernels, 1, 1, 70, scale=scale)(rows) - values) <= np.linalg.norm(values) / 125


def attention_over(backend, queries, keys, values):
    """The causal attention of one head, without RoPE."""
    store, width = backend.kv_store((LayerCache(1, keys.shape[1]),), 8), 3 * keys.shape[1]
    rows = Rows(input_embeds=np.hstack([queries, keys, values]).astype("f"))
    rows.add_sequence(list(range(8)), [0] * len(keys))

    def forward(ops):
        return [ops.attention(ops.input_embeds(width), ops.rope_table([0.0]), 0, None, None, 1.0)]

    return backend.compile(forward, store)(rows)[0]


@pytest.mark.parametrize("sign", [1, -1])
def test_products_at_their_largest_do_not_saturate(kernels, sign):
    """A head with one number is flat once it is turned, so all its codes are as large as they can be."""
    heads = np.eye(64)[[0] * 100]
    keys, values = heads * np.resize([sign, sign / 2], (100, 1)), heads * np.resize([1, 1, 1, -1], (100, 1))
    for queries in (heads, 0 * heads):
        exact = attention_over(ReferenceBackend(), queries, keys, values)
        assert attention_over(kernels, queries, keys, values) == pytest.approx(exact, abs=0.02)


def test_an_outlier_among_the_keys_costs_less_than_in_q8_0(kernels):
    queries, keys, values = np.random.default_rng(0).normal(size=(3, 100, 64))
    queries, keys[:, 5] = queries / 8, keys[:, 5] + 60
    exact, q8_0, ours = (
        attention_over(each, queries, keys, values) for each in (ReferenceBackend(torch.float32), REFERENCE, kernels)
    )
    assert (ours - exact).std() < 0.5 * (q8_0 - exact).std()


def test_threads_that_share_a_long_path_change_no_bit(instruction_set):
    text, pages = np.random.default_rng(0).integers(100, size=1100).tolist(), list(range(69))
    results = []
    for threads in (1, 7):
        attention = Attention(CpuBackend(threads, instruction_set, kv_cache_dtype="int8"), 4, 1, 40, pages=len(pages))
        results += [attention.causal(pages, text)[-1], attention.causal(pages, text[-1:], len(text) - 1)[0]]
    assert all(np.array_equal(result, results[0]) for result in results)


def test_copied_slots_bring_their_scales(kernels):
    for backend in (kernels, REFERENCE):
        attention, old, new = Attention(backend, 4, 2, 72, first_layer=LayerCache(1, 8)), [3, 9, 4], [7, 0]
        attention.causal(old, [50] * 5 + list(range(20)))
        attention.store.copy([locate(old, 5 + slot) for slot in range(20)], [locate(new, slot) for slot in range(20)])
        results = []
        for pages, first in ((old, 5), (new, 0)):
            rows = Rows()
            rows.add_sequence(pages)
            rows.add_node(20, 0, tuple(range(first, first + 21)))
            results.append(attention(rows))
        assert np.array_equal(*results)


def test_a_page_has_a_byte_for_each_number_with_the_scales_and_records_stay_in_fp32(kernels):
    spec = (LayerCache(8, 128), None, LayerCache(2, 64, 100), RecurrentCache(10, 4))
    numbers, records = 2 * (8 * 128 + 2 * 64), 4 * 10
    assert REFERENCE.page_bytes(spec) == PAGE_SIZE * (numbers * 8.5 / 8 + records)
    assert kernels.page_bytes(spec) == PAGE_SIZE * (numbers + 4 * 2 * (8 + 2) + records)
