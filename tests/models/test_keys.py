"""Each key and each tensor of a model is used, known to be inert, or refused by name."""

import json
import shutil

import numpy as np
import pytest
import torch
from engines import greedy, outcome, refusal
from gguf_files import convert
from published_layouts import WRAPPERS
from safetensors.torch import load_file, save_file
from tiny import FAMILIES, VOCAB_SIZE, tiny_config
from transformers import AutoConfig, GenerationConfig

from foredraft import LLM, ForedraftError
from foredraft.models.families import parse_config
from foredraft.models.source import ModelSource

LEFTOVERS = {
    "unsloth_fixed": True,
    "unsloth_version": "2026.4.1",
    "_attn_implementation_autoset": True,
    "attn_implementation": "sdpa",
    "gradient_checkpointing": True,
    "pretraining_tp": 2,
    "attention_dropout": 0.1,
    "layer_norm_epsilon": 1e-5,
    "rope_interleaved": False,
    "is_llama_config": True,
    "transformers.js_config": {"kv_cache_dtype": "float16"},
    "trained_by": "someone",
}


def fields_of(family):
    return json.loads(tiny_config(family).to_json_string(use_diff=False))


@pytest.mark.parametrize("family", FAMILIES)
def test_leftovers_change_nothing_and_other_arithmetic_is_refused(family):
    fields = fields_of(family)
    assert parse_config(fields | LEFTOVERS, {}) == parse_config(fields, {})
    for key in ("attn_logit_softcapping", "clip_qkv", "scale_emb", "attention_chunk_size", "num_loops"):
        with pytest.raises(ForedraftError, match=f"{key}|capped attention"):
            parse_config(fields | {key: 4}, {})


@pytest.mark.parametrize("family", WRAPPERS)
def test_both_levels_of_a_multimodal_config(family):
    fields = json.loads(AutoConfig.for_model(WRAPPERS[family][0]).to_json_string(use_diff=False))
    parse_config(fields, {})
    for changed in (fields | {"logit_scale": 2}, fields | {"text_config": fields["text_config"] | {"logit_scale": 2}}):
        with pytest.raises(ForedraftError, match="logit_scale = 2"):
            parse_config(changed, {})


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("llama", "final_logit_softcapping", 30.0),
        ("llama", "layer_types", ["full_attention", "sliding_attention"]),
        ("llama", "rope_interleaved", True),
        ("llama", "use_qk_norm", True),
        ("llama", "rope_parameters", {"rope_type": "default", "llama_4_scaling_beta": 0.1}),
        ("granite", "position_embedding_type", "nope"),
        ("qwen3", "use_qk_norm", False),
        ("qwen3_moe", "routed_scaling_factor", 2.5),
        ("qwen3_5_text", "attn_output_gate", False),
        ("qwen3_5_text", "output_gate_type", "sigmoid"),
        ("qwen3_5_text", "hidden_act", "gelu_pytorch_tanh"),
        ("gemma3_text", "rope_parameters", {"rope_type": "linear", "factor": 8.0}),
        ("gemma4_text", "per_layer_config", {"1": {"skip": ["mlp"]}}),
        ("lfm2", "block_use_swiglu", False),
        ("muse_glimmer_text", "layer_rope_theta", [7.0, 0]),
    ],
)
def test_a_variant_of_a_family_is_refused(family, key, value):
    with pytest.raises(ForedraftError, match=key):
        parse_config(fields_of(family) | {key: value}, {})


def test_suppressed_tokens_come_from_every_list(target, tmp_path):
    generation = {"suppress_tokens": [9, VOCAB_SIZE], "bad_words_ids": [[4], [7]], "eos_token_id": 7}
    assert parse_config(fields_of("llama") | {"suppress_tokens": [2]}, generation).suppress_tokens == (2, 4, 9)
    path = convert(target, tmp_path / "model.gguf", metadata={"tokenizer.ggml.suppress_tokens": [9, 2]})
    assert ModelSource(path).config.suppress_tokens == (2, 9)


def test_generation_settings_pass_while_they_are_off():
    fields, usual = fields_of("llama"), GenerationConfig._get_default_generation_params()
    assert parse_config(fields, usual | {"chat_format": "chatml"}).suppress_tokens == ()
    changes = {"num_beams": 4, "begin_suppress_tokens": [1], "bad_words_ids": [[1, 2]], "no_repeat_ngram_size": 3}
    for key, value in changes.items():
        with pytest.raises(ForedraftError, match=key):
            parse_config(fields, usual | {key: value})


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("llama.attention.scale", 0.5),
        ("llama.final_logit_softcapping", 30.0),
        ("llama.attention.sliding_window_pattern", 2),
        ("llama.rope.local.freq_base", 100.0),
        ("llama.rope.scaling.attn_factor", 1.2),
        ("llama.rope.scaling.yarn_ext_factor", 0.0),
        ("llama.expert_gating_func", 2),
        ("llama.something_new", 1),
        ("maker.hadamard.block_size", 128),
        ("tokenizer.ggml.normalizer.lowercase", True),
    ],
)
def test_a_gguf_key_is_refused(target, tmp_path, key, value):
    named = key.replace("local.freq_base", "freq_base_swa")
    assert f"setting {named} = " in refusal(convert(target, tmp_path / "model.gguf", metadata={key: value}))


def test_harmless_gguf_keys_change_nothing(target, tmp_path):
    yarn = {"llama.rope.scaling.type": "yarn", "llama.rope.scaling.factor": 4.0}
    notes = {"general.quantized_by": "Unsloth", "quantize.imatrix.entries_count": 7, "maker.note": "hello"}
    notes |= {"llama.vocab_size": VOCAB_SIZE, "llama.expert_count": 0, "tokenizer.ggml.add_padding_token": True}
    notes |= {"llama.rope.scaling.yarn_attn_factor": 1 / (1 + 0.1 * np.log(4).item())}  # from a config's attn_factor
    plain, noted = (ModelSource(convert(target, tmp_path / "a.gguf", metadata=yarn | each)) for each in ({}, notes))
    assert noted.config == plain.config


def with_tensors(target, folder, *names):
    path = shutil.copytree(target, folder / "model") / "model.safetensors"
    save_file(load_file(path) | {name: torch.ones(16) for name in names}, path)
    return path.parent


@pytest.mark.parametrize(
    "name",
    [
        "model.layers.0.self_attn.q_norm.weight",
        "model.layers.1.mlp.down_proj.bias",
        "model.layers.2.input_layernorm.weight",
        "model.norm.bias",
        "lm_head.bias",
    ],
)
def test_a_tensor_that_would_be_passed_over_is_refused(target, tmp_path, name):
    assert f"The tensor {name} is no part" in refusal(with_tensors(target, tmp_path, name))


def test_tensors_that_the_text_does_not_depend_on(target, tmp_path):
    names = "model.layers.0.self_attn.rotary_emb.inv_freq", "v_head.summary.bias", "model.vision_tower.norm.weight"
    models = target, with_tensors(target, tmp_path, *names)
    [plain], [other] = (LLM(model, method="plain").generate("Hi", greedy(5)) for model in models)
    assert outcome(other) == outcome(plain)
