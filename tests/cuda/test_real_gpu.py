"""Tests that need a real GPU: training, memory, streams, and layers of full size."""

import numpy as np
import pytest
import torch
from engines import greedy
from tiny import save_tiny_model
from training import train
from transformers import AutoModelForCausalLM

from foredraft import LLM
from foredraft.models.source import ModelSource
from foredraft.ops.cuda.stream import Stream
from foredraft.ops.rows import Rows
from foredraft.runtime.footprint import Planned

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("method", ["d2sd", "flexdraft"])
def test_a_drafter_is_trained_on_the_gpu(deep, tmp_path, capsys, method):
    options = ["--device", "auto", "--method", method, "--epochs", 10, "--learning-rate", 0.005]
    drafter = train(deep, tmp_path / "out", *options, prompts=80)
    assert "1 x cuda" in capsys.readouterr().err
    with LLM(deep, method=method, draft=drafter, draft_tokens=3, cache_tokens=1024) as llm:
        assert llm.generate("question 1", greedy(40))[0].stats.accepted


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_the_drafter_runs_on_a_second_gpu(target):
    settings = {"draft": target, "draft_tokens": 3, "draft_device": "cuda:1", "cache_tokens": 1024}
    with LLM(target, method="minedraft", device="cuda:0", **settings) as llm:
        assert all(result.stats.tokens_per_step > 2 for result in llm.generate(["a", "b", "c"], greedy(20)))


def test_closing_gives_the_memory_back(target):
    with LLM(target, method="plain", device="cuda", cache_tokens=1 << 21) as llm:
        llm.generate("a", greedy(4))
        held = torch.cuda.memory_reserved()
    assert held - torch.cuda.memory_reserved() >= 1 << 29


def test_a_stream_in_use_is_not_handed_out_again():
    kept = Stream(device := torch.device("cuda", 0))
    side = Stream(device, kept)
    assert all(Stream(device, kept)._stream not in (side._stream, kept._capture_stream) for _ in range(70))


def test_the_host_may_run_many_launches_ahead_on_two_streams(cuda):
    def work(values):
        torch.cuda._sleep(1_000_000)
        return (values * 2,)

    backend, handles = cuda(), []
    context = backend.execution_context(1)
    for number in range(50):
        with context():
            [doubled] = backend.launch(work, np.full(1000, number))
        handles += backend.launch(work, doubled)
        handles[-1].prefetch()
    assert [set(handle.read()) for handle in handles] == [{4 * number} for number in range(50)]
    assert 0 < handles[-1].seconds < 0.1


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Two layers of Qwen3-8B's size, whose kernels fill the GPU and run long enough to overlap."""
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
    sizes = {"hidden_size": 4096, "intermediate_size": 12_288, "max_position_embeddings": 4096}
    return save_tiny_model(tmp_path_factory.mktemp("wide"), "qwen3", dtype="bfloat16", **heads | sizes)


def logits_in_chunks(folder, backend, tokens, chunks, repeats=1, quantize=None):
    """The logits of every token, from passes of the given sizes. A repeated pass must give the same bits."""
    decoder, start, logits = Planned(ModelSource(folder), backend, quantize).decoder(200), 0, []
    for count in chunks:
        rows = Rows(outputs=list(range(count)))
        rows.add_sequence(range(199, -1, -1), tokens[start : start + count], start)
        first, *others = (np.asarray(decoder.run(rows)) for _ in range(repeats))
        assert all(np.array_equal(other, first) for other in others)
        logits.append(first)
        start += count
    return np.concatenate(logits)


CHUNKS = [2000, 1, 3, 16, 20, 32, 64, 100, 256, 1]
TOKENS = np.random.default_rng(0).integers(256, size=sum(CHUNKS)).tolist()


@pytest.mark.parametrize("row_invariant", [False, True])
def test_full_size_layers_are_as_close_to_fp32_as_transformers_bf16_is(cuda, wide, row_invariant):
    @torch.no_grad()
    def by_transformers(dtype):
        model = AutoModelForCausalLM.from_pretrained(wide, dtype=dtype).cuda()
        return model(torch.tensor([TOKENS]).cuda()).logits[0].float().cpu().numpy()

    exact, rounded = by_transformers(torch.float32), by_transformers(torch.bfloat16)
    ours = logits_in_chunks(wide, cuda(row_invariant=row_invariant), TOKENS, CHUNKS)
    worst, allowed = (np.linalg.norm(each - exact, axis=1).max() for each in (ours, rounded))
    assert worst < allowed


def test_graphs_and_overlapping_kernels_change_no_bit(cuda, wide):
    replayed = logits_in_chunks(wide, cuda(), TOKENS, CHUNKS, repeats=50)
    assert np.array_equal(replayed, logits_in_chunks(wide, cuda(cuda_graphs=False), TOKENS, CHUNKS))


@pytest.mark.parametrize(("quantize", "kv_cache_dtype"), [(None, "fp16"), ("int8", "fp16"), ("int4", "int8")])
def test_full_size_layers_are_row_invariant(cuda, wide, quantize, kv_cache_dtype):
    backend = cuda(kv_cache_dtype=kv_cache_dtype)
    whole = logits_in_chunks(wide, backend, TOKENS, [len(TOKENS)], quantize=quantize)
    assert np.array_equal(logits_in_chunks(wide, backend, TOKENS, CHUNKS, quantize=quantize), whole)
