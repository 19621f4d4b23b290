"""Qwen3.5 and its successors: gated DeltaNet, with gated attention in every fourth layer, dense or with experts."""

from dataclasses import replace

from foredraft.checkpoints.fields import Json, count, malformed, unsupported
from foredraft.checkpoints.keys import Keys
from foredraft.models.config import (
    layer_type,
    read_attention,
    read_mlp,
    read_model,
    read_moe,
    read_taps,
)
from foredraft.models.family import DraftModel, Family, GgufLayout
from foredraft.models.gguf_config import for_each_layer
from foredraft.models.spec import MLP, Attention, GatedDelta, LayerSpec, ModelSpec, MoE

_LINEAR, _FULL = "linear_attention", "full_attention"
_MAX_STATE_SIDE = 512


def read_delta(config: Json) -> GatedDelta:
    key_heads, value_heads = count(config, "linear_num_key_heads"), count(config, "linear_num_value_heads", high=1024)
    if value_heads % key_heads:
        raise malformed("linear_num_key_heads", key_heads, f"a divisor of linear_num_value_heads ({value_heads})")
    return GatedDelta(
        key_heads=key_heads,
        value_heads=value_heads,
        key_dim=count(config, "linear_key_head_dim", high=_MAX_STATE_SIDE),
        value_dim=count(config, "linear_value_head_dim", high=_MAX_STATE_SIDE),
        taps=read_taps(config, "linear_conv_kernel_dim"),
    )


def read_gated_attention(config: Json) -> Attention:
    """For text, the three positions of multimodal RoPE are equal, which makes it ordinary RoPE."""
    return replace(read_attention(config), qk_norm=True, gated=True)


def read_ffn(config: Json) -> MLP | MoE:
    if config["model_type"] != "qwen3_5_moe_text":
        return read_mlp(config)
    moe = read_moe(config, read_mlp(config, size="moe_intermediate_size"))
    return replace(moe, shared=read_mlp(config, size="shared_expert_intermediate_size"))


def read_layer(config: Json, index: int) -> LayerSpec:
    usual = _LINEAR if (index + 1) % count(config, "full_attention_interval") else _FULL
    is_linear = layer_type(config, index, (_LINEAR, _FULL), usual) == _LINEAR
    return LayerSpec(mixer=read_delta(config) if is_linear else read_gated_attention(config), ffn=read_ffn(config))


def read(config: Json) -> ModelSpec:
    if read_mlp(config, size="hidden_size").activation != "silu":
        raise unsupported(f"hidden_act {config['hidden_act']!r} in the convolution of gated DeltaNet", "silu")
    has_mtp = count(config, "mtp_num_hidden_layers", default=0, low=0) > 0
    mtp_layer = LayerSpec(mixer=read_gated_attention(config), ffn=read_ffn(config)) if has_mtp else None
    return replace(read_model(config, read_layer), mtp_layer=mtp_layer, norm_offset=1.0)


def read_gguf_fields(metadata: Json) -> Json:
    value_heads, recurrent = count(metadata, "ssm.time_step_rank"), "attention.recurrent_layers"
    layer_types = [_LINEAR if each else _FULL for each in for_each_layer(metadata, recurrent)]
    return {
        "linear_conv_kernel_dim": count(metadata, "ssm.conv_kernel"),
        "linear_key_head_dim": count(metadata, "ssm.state_size"),
        "linear_num_key_heads": count(metadata, "ssm.group_count"),
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": count(metadata, "ssm.inner_size") // value_heads,
        "layer_types": layer_types if recurrent in metadata else None,
        "full_attention_interval": metadata.get("full_attention_interval", 4),
        "mtp_num_hidden_layers": metadata.get("nextn_predict_layers"),
    }


_KEYS = Keys(
    used=("layer_types", "mtp_num_hidden_layers", "shared_expert_intermediate_size"),
    # transformers ignores these, and vLLM follows them.
    fixed={"attn_output_gate": [True], "output_gate_type": ["swish", "silu"], "norm_topk_prob": [True]},
    inert=["mtp_*"],  # A wrong drafter cannot change the text.
)
_SSM_SIZES = ("conv_kernel", "state_size", "group_count", "time_step_rank", "inner_size")
_GGUF = GgufLayout(
    "qwen35",
    config_fields=read_gguf_fields,
    keys=Keys(
        used=("attention.recurrent_layers", "full_attention_interval", *(f"ssm.{size}" for size in _SSM_SIZES)),
        fixed={"ssm.v_head_reordered": [True]},
    ),
    names={"mlp_norm": "post_attention_norm"},
)
_SMALLEST = DraftModel(
    base="Qwen/Qwen3.5-0.8B",  # Many instruction-tuned configs leave out the end of turn, and so look like bases.
    instruct="Qwen/Qwen3.5-0.8B",
    parameters=752e6,
    layers=24,
    vocab_sizes=range(248_320, 248_321),
    end_of_turn=248_046,
)

FAMILY = Family(
    title="Qwen3.5",
    class_name="Qwen3_5ForCausalLM",
    multimodal={"qwen3_5": "Qwen3_5ForConditionalGeneration"},
    defaults={
        "max_position_embeddings": 32_768,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
        "full_attention_interval": 4,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
    },
    read=read,
    keys=_KEYS,
    gguf=_GGUF,
    draft_models=(_SMALLEST,),
)

MOE_FAMILY = Family(
    title="Qwen3.5 MoE",
    class_name="Qwen3_5MoeForCausalLM",
    multimodal={"qwen3_5_moe": "Qwen3_5MoeForConditionalGeneration"},
    defaults={**FAMILY.defaults, "num_key_value_heads": 2, "num_experts_per_tok": 8},
    read=read,
    keys=_KEYS,
    gguf=replace(_GGUF, architecture="qwen35moe"),
    draft_models=(_SMALLEST,),
)
