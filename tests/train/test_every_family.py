"""The real command trains each method's drafter for every family, which then speeds up the text of plain decoding."""

import pytest
from engines import assert_idle, greedy, outcome
from gguf_files import save_tiny_gguf
from quantized_files import WIDE, Words, save_quantized
from tiny import FAMILIES, save_deep_model
from training import train

from foredraft import LLM, FlexDraftSettings

CHATS = [[{"role": "user", "content": f"question {number}"}] for number in range(6)]
OPTIONS = ["--max-tokens", 24, "--block-size", 4, "--mlp-size", 64, "--learning-rate", 0.01]
EPOCHS = {"flexdraft": 12, "d2sd": 6}
METHODS = {
    "flexdraft": [FlexDraftSettings(mode="sequential"), FlexDraftSettings(mode="parallel")],
    "d2sd": ["dflash", "d2sd"],
}


def assert_trains_and_drafts(model, folder, method):
    """An untrained drafter takes about 1 token a step. These have seen most of the replies."""
    draft = train(model, folder / "out", "--method", method, "--epochs", EPOCHS[method], *OPTIONS, prompts=8)
    with LLM(model, method="plain", threads=1) as llm:
        expected = list(map(outcome, llm.chat(CHATS, greedy(24))))
    for each in METHODS[method]:
        with LLM(model, method=each, draft=draft, draft_tokens=3, threads=1) as llm:
            results = llm.chat(CHATS, greedy(24))
            assert_idle(llm)
        assert list(map(outcome, results)) == expected
        assert sum(result.stats.tokens_per_step for result in results) / len(results) > 1.2


@pytest.mark.slow_unless(family=["llama"])
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family(tmp_path, family, method):
    assert_trains_and_drafts(save_deep_model(tmp_path / "model", family), tmp_path, method)


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_a_gguf_file(tmp_path, method):
    assert_trains_and_drafts(save_tiny_gguf(tmp_path / "model", kind="Q4_0", num_hidden_layers=3), tmp_path, method)


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_a_quantised_mixture_with_heads_of_an_odd_size(tmp_path, method):
    original = save_deep_model(tmp_path / "original", "qwen3_moe", head_dim=96, moe_intermediate_size=128, **WIDE)
    assert_trains_and_drafts(save_quantized(tmp_path / "model", original, Words("gptq", sym=True)), tmp_path, method)
