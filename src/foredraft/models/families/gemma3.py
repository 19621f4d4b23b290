"""Gemma 3: norms before and after each block, and a sliding window in five layers of six."""

from dataclasses import replace

from foredraft.checkpoints.fields import Json, count, flag, positive, section, unsupported
from foredraft.checkpoints.keys import Keys
from foredraft.models.config import FULL, SLIDING, layer_type, read_attention, read_mlp, read_model, read_window
from foredraft.models.config_keys import WINDOW_KEYS
from foredraft.models.family import Family, GgufLayout
from foredraft.models.gguf_config import WINDOW_PATTERN, config_fields, rope_scaling, window_fields
from foredraft.models.names import TensorNames
from foredraft.models.spec import Attention, LayerSpec, ModelSpec

NAMES = TensorNames(
    post_attention_norm="post_attention_layernorm",
    mlp_norm="pre_feedforward_layernorm",
    post_mlp_norm="post_feedforward_layernorm",
)
PERIOD = 6
KEYS = WINDOW_KEYS | Keys(used=("sliding_window_pattern", "final_logit_softcapping", "use_bidirectional_attention"))
GGUF_KEYS = Keys(used=(WINDOW_PATTERN, "rope.freq_base_swa", "final_logit_softcapping"))
_LAYERS_OF_27B = 62


def slides(config: Json, index: int) -> bool:
    usual = SLIDING if (index + 1) % count(config, "sliding_window_pattern", default=PERIOD) else FULL
    return layer_type(config, index, (SLIDING, FULL), usual) == SLIDING


def read_gemma_attention(config: Json, index: int) -> Attention:
    """Each type of layer has RoPE settings of its own. Older configs keep the full layers' at the top level."""
    is_sliding = slides(config, index)
    by_type = section(config, "rope_parameters")
    Keys(used=(FULL, SLIDING), fixed={"rope_type": ["default"]}).check(by_type, prefix="rope_parameters.")
    own = section(by_type, SLIDING if is_sliding else FULL)
    rope = {"rope_theta": config["rope_local_base_freq" if is_sliding else "rope_theta"], **own}
    rope |= {} if is_sliding else section(config, "rope_scaling")
    attention = read_attention({**config, "rope_parameters": rope, "rope_scaling": None})
    return replace(attention, window=read_window(config, index, slides=is_sliding), qk_norm=True)


def with_logit_cap(config: Json, spec: ModelSpec) -> ModelSpec:
    cap = config.get("final_logit_softcapping") and positive(config, "final_logit_softcapping")
    return replace(spec, logit_cap=cap or None)


def as_gemma(config: Json, spec: ModelSpec) -> ModelSpec:
    return replace(with_logit_cap(config, spec), embedding_scale=spec.hidden_size**0.5)


def read_layer(config: Json, index: int) -> LayerSpec:
    attention = replace(read_gemma_attention(config, index), scale=positive(config, "query_pre_attn_scalar") ** -0.5)
    return LayerSpec(mixer=attention, ffn=read_mlp(config, activation="hidden_activation"), post_norms=True)


def read(config: Json) -> ModelSpec:
    if flag(config, "use_bidirectional_attention") or config.get("attn_logit_softcapping"):
        raise unsupported("bidirectional attention or capped attention scores", "plain causal attention")
    return replace(as_gemma(config, read_model(config, read_layer)), norm_offset=1.0, names=NAMES)


def read_gemma_gguf_fields(metadata: Json) -> Json:
    return {
        **window_fields(metadata, PERIOD),
        "rope_parameters": {FULL: rope_scaling(metadata)},
        "rope_local_base_freq": metadata.get("rope.freq_base_swa", 10_000.0),
        "final_logit_softcapping": metadata.get("final_logit_softcapping"),
    }


def read_gguf_fields(metadata: Json) -> Json:
    """GGUF has no key for the scale of the scores. llama.cpp knows the one model that differs by its depth."""
    fields = config_fields(metadata)
    is_27b = fields["num_hidden_layers"] == _LAYERS_OF_27B
    scalar = fields["hidden_size"] // fields["num_attention_heads"] if is_27b else fields["head_dim"]
    return {**read_gemma_gguf_fields(metadata), "query_pre_attn_scalar": scalar}


FAMILY = Family(
    title="Gemma 3",
    class_name="Gemma3ForCausalLM",
    multimodal={"gemma3": "Gemma3ForConditionalGeneration"},
    defaults={
        "vocab_size": 262_208,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "hidden_activation": "gelu_pytorch_tanh",
        "max_position_embeddings": 131_072,
        "tie_word_embeddings": True,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "rope_theta": 1_000_000.0,
        "rope_local_base_freq": 10_000.0,
    },
    read=read,
    keys=KEYS,
    gguf=GgufLayout(
        "gemma3",
        config_fields=read_gguf_fields,
        keys=GGUF_KEYS,
        defaults={"attention.sliding_window": 0, "rope.freq_base": 1e6},
    ),
)
