"""Logits against transformers in fp32."""

import numpy as np
import pytest
from logits import FP16_CACHE, TOKENS, assert_agree, ours, theirs
from published_layouts import WRAPPERS, save_in_mxfp4, save_multimodal, save_with_stacked_experts
from safetensors.torch import load_file, save_file
from tiny import FAMILIES, save_tiny_model
from transformers import AutoModelForImageTextToText, AutoTokenizer

from foredraft import LLM, ForedraftError, SamplingParams
from foredraft.ops.cpu.backend import CpuBackend


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_each_family(tmp_path, family, dtype):
    assert_agree(save_tiny_model(tmp_path, family, dtype=dtype, shards=dtype == "bfloat16"))


@pytest.mark.parametrize("family", WRAPPERS)
def test_the_text_model_inside_a_multimodal_checkpoint(tmp_path, family):
    # transformers' multimodal Gemma 3 ignores a cap on the logits, which no real one has.
    settings = {"final_logit_softcapping": None} if family == "gemma3_text" else {"pad_token_id": 256}
    whole = save_multimodal(tmp_path / "whole", save_tiny_model(tmp_path / "text", family, **settings))
    assert_agree(whole, loader=AutoModelForImageTextToText)


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5_moe_text"])
def test_stacked_experts(tmp_path, family):
    original = save_tiny_model(tmp_path / "apart", family)
    assert_agree(save_with_stacked_experts(tmp_path / "stacked", original), original)


def test_experts_in_mxfp4(tmp_path):
    original = save_tiny_model(tmp_path / "floats", "gpt_oss")
    assert_agree(save_in_mxfp4(tmp_path / "packed", original), original, quantised=True)


def test_longrope_gives_transformers_text_by_default_and_refuses_what_the_short_factors_do_not_cover(tmp_path, caplog):
    model, greedy = save_tiny_model(tmp_path, "phi3"), SamplingParams(temperature=0, max_tokens=20, ignore_eos=True)

    def assert_transformers_text(llm, prompt):
        [result] = llm.generate([prompt], greedy)
        assert result.token_ids == theirs(model, prompt + result.token_ids[:-1])[len(prompt) - 1 :].argmax(1).tolist()

    with LLM(model, method="plain") as llm:
        assert "The context is the 32 tokens" in caplog.text
        assert_transformers_text(llm, TOKENS[:12])
        assert len(llm.generate([TOKENS[:30]], greedy)[0].token_ids) == 2
        with pytest.raises(ForedraftError, match="the context holds 32"):
            llm.generate([TOKENS], greedy)
    with LLM(model, method="plain", max_context=128) as llm:
        assert "long factors also apply" in caplog.text
        assert_transformers_text(llm, TOKENS)


def test_biases_and_odd_sizes(tmp_path):
    sizes = {"hidden_size": 60, "intermediate_size": 77, "num_attention_heads": 3, "num_key_value_heads": 1}
    assert_agree(save_tiny_model(tmp_path, attention_bias=True, mlp_bias=True, **sizes))


def test_a_context_that_just_fits_the_sliding_window(tmp_path):
    assert_agree(save_tiny_model(tmp_path, "mistral", sliding_window=len(TOKENS)))


@pytest.mark.parametrize("change", ["mixed precision", "own head", "copied head"])
def test_untidy_checkpoints(tmp_path, change):
    path = save_tiny_model(tmp_path, "llama3") / "model.safetensors"
    tensors = load_file(path)
    table, keys = tensors["model.embed_tokens.weight"], "model.layers.0.self_attn.k_proj.weight"
    changes = {
        "mixed precision": {keys: tensors[keys].bfloat16()},
        "own head": {"lm_head.weight": table.flip(0)},
        "copied head": {"lm_head.weight": table.clone()},
    }
    save_file(tensors | changes[change], path, {"format": "pt"})
    assert_agree(tmp_path)


def test_every_instruction_set(target, cpu):
    assert np.abs(ours(target, TOKENS, cpu) - theirs(target, TOKENS)).max() < FP16_CACHE


def test_smollm2():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    text = "The capital of France is Paris. def add(a, b):\n    return a + b\n\nOnce upon a time there lived 3 bears."
    tokens = AutoTokenizer.from_pretrained(name)(text)["input_ids"]
    assert_agree(name, tokens=tokens)
    assert (
        ours(name, tokens, CpuBackend(2), quantize="int8").argmax(1) == theirs(name, tokens).argmax(1)
    ).mean() > 0.85
