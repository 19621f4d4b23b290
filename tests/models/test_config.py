import copy
import json

import pytest
import torch
from tiny import LLAMA_LIKE, save_tiny_model
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from foredraft import ForedraftError
from foredraft.models import families
from foredraft.models.families import parse_config
from foredraft.models.source import ModelSource
from foredraft.models.weights import tensor_shapes
from foredraft.ops.dtype import DType

SHAPE = {
    "model_type": "llama",
    "vocab_size": 100,
    "hidden_size": 256,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "pad_token_id": None,
    "num_attention_heads": 32,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}

YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 4096}


def parse(generation=None, **fields):
    return parse_config(SHAPE | fields, generation or {})


def assert_agrees(config, fields):
    """Compare with the layers that transformers builds from the same config.json."""
    theirs = AutoConfig.for_model(**copy.deepcopy(fields))
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(theirs)
    frequencies = type(model.model.rotary_emb)(theirs).inv_freq.tolist()
    assert tensor_shapes(config) == {name: list(tensor.shape) for name, tensor in model.named_parameters()}
    assert (config.norm_eps, config.max_positions) == (theirs.rms_norm_eps, theirs.max_position_embeddings)
    for ours, layer in zip(config.layers, model.model.layers, strict=True):
        # NumPy and PyTorch may round a power differently.
        rope = pytest.approx(frequencies, rel=5e-7, abs=0) if getattr(layer.self_attn, "use_rope", True) else None
        assert (ours.mixer.rope and ours.mixer.rope.frequencies) == rope
        assert (ours.mixer.kv_heads, ours.mixer.head_dim) == (theirs.num_key_value_heads, layer.self_attn.head_dim)
        assert ours.mixer.scale == layer.self_attn.scaling


@pytest.mark.parametrize("family", [*LLAMA_LIKE, "llama3"])
def test_saved_models_agree_with_transformers(tmp_path, family):
    config = ModelSource(save_tiny_model(tmp_path, family)).config
    assert_agrees(config, json.loads((tmp_path / "config.json").read_text()))


@pytest.mark.parametrize("model_type", LLAMA_LIKE)
@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
        {"rope_theta": 1_000_000, "rope_scaling": None, "head_dim": 96},
        {"rope_theta": 500_000.0, "rope_scaling": LLAMA3_ROPE, "head_dim": 128, "max_position_embeddings": 131_072},
        {"rope_theta": 7.0, "rope_parameters": {"rope_type": "default", "rope_theta": 130_000.0}},
    ],
    ids=["defaults", "biases", "old layout", "old llama3 layout", "new layout wins"],
)
def test_written_configs_agree_with_transformers(model_type, fields):
    fields = SHAPE | fields | {"model_type": model_type}
    assert_agrees(parse_config(fields, {}), fields)


@pytest.mark.parametrize("model_type", families.FAMILIES)
def test_a_familys_defaults_are_those_of_transformers(model_type):
    """A short config must describe the same model as the one in which transformers has filled in the rest."""
    theirs = AutoConfig.for_model(model_type)
    needed = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    sizes = ("num_experts", "num_local_experts", "moe_intermediate_size", "shared_expert_intermediate_size")
    whole = json.loads(theirs.to_json_string(use_diff=False))
    little = {name: whole[name] for name in ("model_type", "eos_token_id", *needed, *sizes) if name in whole}
    assert parse_config(little, {}) == parse_config(whole, {})


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "linear", "factor": 3.0},
        YARN,
        YARN | {"beta_fast": 20.0, "beta_slow": 2.0, "truncate": False, "attention_factor": 1.3},
        YARN | {"mscale": 0.7, "mscale_all_dim": 0.4, "partial_rotary_factor": 0.5},
    ],
    ids=str,
)
def test_scaled_rope_agrees_with_transformers(rope):
    fields = SHAPE | {"head_dim": 128, "max_position_embeddings": 32_768, "rope_parameters": rope | {"rope_theta": 1e6}}
    frequencies, factor = ROPE_INIT_FUNCTIONS[rope["rope_type"]](AutoConfig.for_model(**copy.deepcopy(fields)), "cpu")
    ours = parse_config(fields, {}).layers[0].mixer.rope
    assert [*ours.frequencies, ours.factor] == pytest.approx([*frequencies.tolist(), factor], rel=1e-6, abs=0)


@pytest.mark.parametrize(
    ("fields", "window"),
    [
        ({"model_type": "llama", "sliding_window": 8}, None),
        ({"model_type": "mistral"}, 4096),
        ({"model_type": "mistral", "sliding_window": None}, None),
        ({"model_type": "qwen2", "sliding_window": 8, "max_window_layers": 0}, None),
        ({"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}, 8),
        ({"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 8, "max_window_layers": 2}, None),
        ({"model_type": "qwen3", "use_sliding_window": True, "layer_types": ["sliding_attention"] * 2}, 4096),
        ({"model_type": "qwen3", "use_sliding_window": True, "layer_types": ["full_attention"] * 2}, None),
        ({"model_type": "smollm3", "use_sliding_window": True, "sliding_window": 8}, None),
        ({"model_type": "smollm3", "use_sliding_window": True, "sliding_window": 8, "no_rope_layers": [1, 0]}, 8),
    ],
)
def test_sliding_window(fields, window):
    assert parse(**fields).sliding_window == window


def test_context_limit():
    windowed = parse(model_type="mistral", sliding_window=8, max_position_embeddings=64)
    assert [windowed.context_limit(requested) for requested in (None, 5, 9)] == [64, 5, 9]
    with pytest.raises(ForedraftError, match="context length; use at most 64"):
        parse(max_position_embeddings=64).context_limit(65)
    with pytest.raises(ForedraftError, match="max_context"):
        windowed.context_limit(0)


def test_end_of_text_ids_come_from_both_files_and_lie_in_the_vocabulary():
    assert parse({"eos_token_id": [0, 7, 100, -1]}, eos_token_id=2).eos_token_ids == {0, 2, 7}


@pytest.mark.parametrize(
    ("generation", "defaults"),
    [
        ({"max_new_tokens": 5, "top_k": None}, {}),
        ({"temperature": 0.6}, {"temperature": 0.6}),
        ({"do_sample": True, "top_k": 20, "top_p": 0.8}, {"top_k": 20, "top_p": 0.8}),
        ({"do_sample": False, "temperature": 1, "repetition_penalty": 2}, {"temperature": 0, "repetition_penalty": 2}),
    ],
)
def test_sampling_defaults(generation, defaults):
    assert parse(generation).sampling_defaults == defaults


def test_dtype_in_either_layout():
    assert [parse(**fields).dtype for fields in ({"dtype": "float32"}, {"torch_dtype": "float32"})] == [DType.F32] * 2
    assert parse(dtype="float16").dtype is DType.F16


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"model_type": "deepseek_v3"}, "deepseek_v3.* Gemma 4, .* Qwen3.5"),
        ({"model_type": None}, "model_type"),
        ({"model_type": ["llama"]}, "model_type"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"auto_map": {"AutoModelForCausalLM": "modeling.Custom"}}, "its own code"),
        ({"is_causal": False}, "bidirectional"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes"),
        ({"quantization": {"bits": 4}}, "quantised"),
        ({"torch_dtype": "float8_e4m3fn"}, "float8_e4m3fn"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic"),
        ({"rope_scaling": {"type": "linear"}}, "factor .* missing"),
        ({"rope_parameters": {"rope_type": "longrope", "long_factor": [1]}}, "long_factor .* 4 numbers"),
        ({"rope_parameters": {"full_attention": {"rope_type": "yarn"}}}, "by layer type"),
        ({"partial_rotary_factor": 0.4}, "partial_rotary_factor"),
        ({"rope_parameters": {"partial_rotary_factor": 2}}, "partial_rotary_factor"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "low_freq_factor"),
        ({"rope_scaling": LLAMA3_ROPE | {"high_freq_factor": 0.5}}, "high_freq_factor"),
        ({"rope_scaling": "llama3"}, "rope_scaling"),
        ({"rope_theta": float("nan")}, "rope_theta"),
        ({"num_hidden_layers": None}, "num_hidden_layers .* missing"),
        ({"hidden_size": "256"}, "hidden_size"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
        ({"num_key_value_heads": 5}, "num_key_value_heads"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers .* at most"),
        ({"model_type": "smollm3", "no_rope_layers": [1]}, "no_rope_layers .* an entry for each layer"),
        ({"model_type": "granite", "logits_scaling": 0}, "logits_scaling"),
        ({"model_type": "qwen3_moe", "num_experts": 4, "moe_intermediate_size": 32}, "num_experts_per_tok"),
        ({"model_type": "qwen3_5_text", "linear_num_key_heads": 5}, "linear_num_key_heads .* a divisor"),
        ({"model_type": "gemma4_text", "num_kv_shared_layers": 2}, "num_kv_shared_layers"),
        ({"model_type": "gemma3_text", "attn_logit_softcapping": 50.0}, "capped attention"),
        ({"model_type": "gpt_oss", "num_local_experts": 4, "swiglu_limit": 3.0}, "swiglu_limit"),
        ({"model_type": "lfm2", "layer_types": ["conv", "mamba"]}, "mamba"),
        ({"hidden_size": 10**9}, "hidden_size .* at most"),
        ({"max_position_embeddings": 10**9}, "max_position_embeddings .* at most 16777216"),
        (
            {
                "model_type": "gemma4_text",
                "layer_types": None,
                "num_kv_shared_layers": 1,
                "per_layer_config": {"1": {"head_dim": 64}},
            },
            "layer_types in the model's config is missing",
        ),
        ({"head_dim": 7}, "head_dim"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings"),
        ({"eos_token_id": "</s>"}, "eos_token_id"),
        ({"generation": {"temperature": -1}}, "generation_config.json, temperature"),
    ],
)
def test_refusals_name_their_cause(fields, named):
    with pytest.raises(ForedraftError, match=named):
        parse(**fields)
