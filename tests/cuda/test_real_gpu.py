"""What the interpreter cannot imitate."""

import pytest
import torch
from engines import greedy
from training import train

from foredraft import LLM
from foredraft.ops.cuda.stream import Stream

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
    settings = {"draft": target, "draft_tokens": 3, "draft_device": "cuda:1", "cuda_graphs": True, "cache_tokens": 1024}
    with LLM(target, method="minedraft", device="cuda:0", **settings) as llm:
        assert all(result.stats.tokens_per_step > 2 for result in llm.generate(["a", "b", "c"], greedy(20)))


def test_closing_gives_the_memory_back(target):
    with LLM(target, method="plain", device="cuda", cuda_graphs=True, cache_tokens=1 << 21) as llm:
        llm.generate("a", greedy(4))
        held = torch.cuda.memory_reserved()
    assert held - torch.cuda.memory_reserved() >= 1 << 29


def test_a_stream_in_use_is_not_handed_out_again():
    kept = Stream(device := torch.device("cuda", 0))
    assert all(Stream(device)._stream != kept._stream for _ in range(70))
