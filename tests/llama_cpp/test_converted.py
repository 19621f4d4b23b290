"""Files that llama.cpp's converter makes of tiny models, against transformers on the originals."""

import pytest
from engines import greedy, outcome
from logits import assert_agree
from own_drafters import (
    add_mtp_head,
    assert_drafts_like,
    assistant_logits,
    mtp_logits,
    save_assistant,
    unquantise_drafters,
)
from published_layouts import save_in_mxfp4, save_multimodal
from tiny import FAMILIES, save_tiny_model

from foredraft import LLM

# GGUF has no key for these settings, so llama.cpp assumes those of the real models.
AS_THE_REAL_ONES = {
    "gemma3_text": {"query_pre_attn_scalar": 32, "num_hidden_layers": 6, "layer_types": None},
    "smollm3": {"num_hidden_layers": 4, "no_rope_layer_interval": 4},
    "qwen3_moe": {"mlp_only_layers": [], "norm_topk_prob": True},
    "gemma4_unified_text": {"moe_intermediate_size": 32},
    "mistral": {"sliding_window": None},
    "muse_glimmer_text": {"post_norm_eps": 1e-8},
}


def flags_for(family):
    return ["--no-mtp"] if family.startswith("qwen3_5") else []


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family(convert, tmp_path, family):
    original = save_tiny_model(tmp_path / "model", family, **AS_THE_REAL_ONES.get(family, {}))
    # The converter knows these families only with their other parts.
    whole = (
        save_multimodal(tmp_path / "whole", original)
        if family in ("gemma4_unified_text", "muse_glimmer_text")
        else original
    )
    assert_agree(convert(whole, *flags_for(family)), original)


@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "gemma4_moe"])
def test_the_text_model_of_a_multimodal_checkpoint_with_fused_tensors(convert, tmp_path, family):
    original = save_tiny_model(tmp_path / "text", family)
    whole = save_multimodal(tmp_path / "whole", original)
    assert_agree(convert(whole, "--fuse-gate-up-exps", "--fuse-qkv", *flags_for(family)), original)


@pytest.mark.parametrize("family", ["qwen2", "qwen3"])
def test_a_multimodal_model_with_an_architecture_of_its_own(convert, tmp_path, family):
    original = save_tiny_model(tmp_path / "text", family)
    assert_agree(convert(save_multimodal(tmp_path / "whole", original)), original)


def test_experts_in_mxfp4(convert, tmp_path):
    original = save_tiny_model(tmp_path / "floats", "gpt_oss")
    assert_agree(convert(save_in_mxfp4(tmp_path / "packed", original)), original, quantised=True)


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_5_moe_text"])
def test_an_mtp_head_inside_the_file_or_in_one_of_its_own(convert, tmp_path, monkeypatch, family):
    unquantise_drafters(monkeypatch)
    original = add_mtp_head(save_tiny_model(tmp_path / "model", family))
    without, head = convert(original, "--no-mtp", name="without"), convert(original, "--mtp", name="head")
    assert_drafts_like(mtp_logits(original), convert(original))
    assert_drafts_like(mtp_logits(original), without, draft=head)


def test_an_assistant(convert, tmp_path, monkeypatch):
    unquantise_drafters(monkeypatch)
    target = save_tiny_model(tmp_path / "target", "gemma4_text")
    assistant = save_assistant(tmp_path / "assistant", target)
    assert_drafts_like(assistant_logits(target, assistant), convert(target), draft=convert(assistant))


@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "gemma4_text", "granitemoe", "lfm2"])
def test_a_file_in_8_bits_gives_the_same_text_under_speculation(convert, tmp_path, family):
    original = save_tiny_model(tmp_path / "model", family, intermediate_size=96)
    model = convert(original, "--outtype", "q8_0", *flags_for(family))
    prompt, params = "abab" * 12, greedy(60, logit_bias=dict.fromkeys(b"ab", 100))
    [plain], [drafted] = (
        LLM(model, **settings).generate(prompt, params)
        for settings in ({"method": "plain"}, {"method": "lookup", "draft_tokens": 3})
    )
    assert outcome(drafted) == outcome(plain)
    assert drafted.stats.accepted
