"""Muse Glimmer: Gemma's norms around each block, and gated attention. Three layers of four have a sliding window and
RoPE, and the fourth has neither."""

from dataclasses import replace

from foredraft.checkpoints.fields import Json, flag, malformed, positive, unsupported
from foredraft.checkpoints.keys import Keys
from foredraft.models.config import FULL, per_layer, read_attention, read_mlp, read_model, read_window
from foredraft.models.config_keys import WINDOW_KEYS
from foredraft.models.families import gemma3
from foredraft.models.family import Family, GgufLayout, PublishedDrafter
from foredraft.models.gguf_config import window_fields
from foredraft.models.rope import rope_parameters
from foredraft.models.spec import LayerSpec, ModelSpec

NAMES = replace(gemma3.NAMES, output_gate="self_attn.gate_proj")
_PERIOD = 4


def _is_local(config: Json, index: int) -> bool:
    """The period is counted back from the last layer."""
    return bool((config["num_hidden_layers"] - 1 - index) % _PERIOD)


def _has_rope(config: Json, index: int) -> bool:
    """transformers takes each layer's base only as a switch, though it describes it as the base."""
    if config.get("layer_rope_theta") is None:
        return _is_local(config, index)
    if (own := per_layer(config, "layer_rope_theta", index)) not in (0, usual := rope_parameters(config)["rope_theta"]):
        raise malformed("layer_rope_theta", own, f"0 or rope_theta ({usual}) in each layer")
    return bool(own)


def read_layer(config: Json, index: int) -> LayerSpec:
    attention = read_attention(config)
    attention = replace(
        attention,
        scale=attention.scale * positive(config, "qk_scale_factor"),
        rope=attention.rope if _has_rope(config, index) else None,
        window=read_window(config, index, slides=_is_local(config, index)),
        qk_norm=True,
        qk_norm_weights=False,
        gated=True,
    )
    mlp = read_mlp(config, activation="hidden_activation")
    return LayerSpec(mixer=attention, ffn=mlp, post_norms=True, post_norm_eps=positive(config, "post_norm_eps"))


def read(config: Json) -> ModelSpec:
    if flag(config, "attention_bias"):
        raise unsupported("attention_bias in this family", "no biases")
    return replace(
        gemma3.with_logit_cap(config, read_model(config, read_layer)),
        embedding_norm=True,
        norm_offset=1.0,
        final_norm_has_offset=False,
        logit_scale=positive(config, "output_multiplier"),
        names=NAMES,
    )


def read_gguf_fields(metadata: Json) -> Json:
    """The converter gives weights to the norms of the queries and keys, and puts `qk_scale_factor` in the former."""
    windows = window_fields(metadata, _PERIOD)
    theta = metadata.get("rope.freq_base_swa", metadata.get("rope.freq_base"))
    return {
        **windows,
        "rope_theta": theta,
        "layer_rope_theta": [0 if kind == FULL else theta for kind in windows["layer_types"]],
        "qk_scale_factor": 1.0,
        "output_multiplier": positive(metadata, "logit_scale"),
        "final_logit_softcapping": metadata.get("final_logit_softcapping"),
    }


FAMILY = Family(
    title="Muse Glimmer",
    class_name="MuseGlimmerForCausalLM",
    multimodal={"muse_glimmer": "MuseGlimmerForConditionalGeneration"},
    defaults={
        "num_key_value_heads": 2,
        "head_dim": 128,
        "hidden_activation": "silu",
        "max_position_embeddings": 131_072,
        "rms_norm_eps": 1e-5,
        "post_norm_eps": 1e-8,  # GGUF has no key for it, and llama.cpp assumes the same
        "sliding_window": 2048,
        "qk_scale_factor": 3.87,
        "output_multiplier": 0.19611613513818404,
        "final_logit_softcapping": 20.0,
    },
    read=read,
    keys=WINDOW_KEYS | Keys(used=["layer_rope_theta"]),
    gguf=GgufLayout(
        "muse-glimmer",
        interleaved_rope=True,
        config_fields=read_gguf_fields,
        keys=gemma3.GGUF_KEYS | Keys(used=["logit_scale"]),
        names={"output_gate": "attn_gate"},
    ),
    published_drafters=(PublishedDrafter("Muse-Glimmer-30B", "dflash", "meta-models/Muse-Glimmer-30B-assistant"),),
)
