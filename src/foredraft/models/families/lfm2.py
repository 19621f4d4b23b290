"""LFM2 and LFM2.5: a short gated convolution takes the place of attention in most layers."""

from dataclasses import replace

from foredraft.checkpoints.fields import Json, count, flag, positive
from foredraft.checkpoints.keys import Keys
from foredraft.models.config import FULL, layer_type, read_attention, read_model, read_taps
from foredraft.models.family import Family, GgufLayout
from foredraft.models.gguf_config import for_each_layer
from foredraft.models.names import TensorNames
from foredraft.models.spec import MLP, LayerSpec, ModelSpec, ShortConv

NAMES = TensorNames(
    final_norm="model.embedding_norm",
    attention_norm="operator_norm",
    query_norm="self_attn.q_layernorm",
    key_norm="self_attn.k_layernorm",
    out="self_attn.out_proj",
    mlp_norm="ffn_norm",
    gate="feed_forward.w1",
    up="feed_forward.w3",
    down="feed_forward.w2",
)
_CONV = "conv"
_KEYS = Keys(
    used=("layer_types", "full_attn_idxs", "block_ff_dim", "conv_bias", "tie_embedding"),
    fixed={"block_use_swiglu": [True], "use_pos_enc": [True]},
    inert=("block_*", "ffn_te_*"),  # from its makers' training code; transformers reads only those above
)


def read_mlp(config: Json) -> MLP:
    size = count(config, "block_ff_dim" if "block_ff_dim" in config else "intermediate_size")
    if flag(config, "block_auto_adjust_ff_dim"):
        size = 2 * size // 3
        if config["block_ffn_dim_multiplier"] is not None:
            size = int(positive(config, "block_ffn_dim_multiplier") * size)
            size += -size % count(config, "block_multiple_of")
    return MLP(intermediate_size=size)


def read_layer(config: Json, index: int) -> LayerSpec:
    listed = config.get("full_attn_idxs")
    usual = _CONV if isinstance(listed, list) and index not in listed else FULL
    if layer_type(config, index, (_CONV, FULL), usual) == FULL:
        return LayerSpec(mixer=replace(read_attention(config), qk_norm=True), ffn=read_mlp(config))
    width, taps = count(config, "hidden_size"), read_taps(config, "conv_L_cache")
    return LayerSpec(mixer=ShortConv(width=width, taps=taps, bias=flag(config, "conv_bias")), ffn=read_mlp(config))


def read(config: Json) -> ModelSpec:
    tied = config.get("tie_embedding", config["tie_word_embeddings"])
    config = {**config, "rms_norm_eps": positive(config, "norm_eps"), "tie_word_embeddings": tied}
    return replace(read_model(config, read_layer), names=NAMES)


def read_gguf_fields(metadata: Json) -> Json:
    return {
        "layer_types": [FULL if heads else _CONV for heads in for_each_layer(metadata, "attention.head_count_kv")],
        "conv_L_cache": count(metadata, "shortconv.l_cache"),
        "norm_eps": metadata.get("attention.layer_norm_rms_epsilon"),
        "block_auto_adjust_ff_dim": False,
    }


FAMILY = Family(
    title="LFM2",
    class_name="Lfm2ForCausalLM",
    multimodal={"lfm2_vl": "Lfm2VlForConditionalGeneration"},
    defaults={
        "max_position_embeddings": 128_000,
        "num_key_value_heads": 8,
        "norm_eps": 1e-5,
        "rope_theta": 1_000_000.0,
        "tie_word_embeddings": True,
        "conv_L_cache": 3,
        "block_auto_adjust_ff_dim": True,
        "block_ffn_dim_multiplier": 1.0,
        "block_multiple_of": 256,
    },
    read=read,
    keys=_KEYS,
    gguf=GgufLayout(
        "lfm2",
        config_fields=read_gguf_fields,
        keys=Keys(used=["shortconv.l_cache"]),
        names={"final_norm": "token_embd_norm"},
    ),
)
