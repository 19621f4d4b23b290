"""Ministral 3: Mistral's layers with YaRN, and attention scores that grow slowly with the position."""

from dataclasses import replace

from foredraft.checkpoints.fields import Json, count, positive
from foredraft.checkpoints.keys import Keys
from foredraft.models.config import read_model
from foredraft.models.config_keys import WINDOW_KEYS
from foredraft.models.families import mistral
from foredraft.models.family import Family, GgufLayout
from foredraft.models.gguf_config import rope_scaling
from foredraft.models.rope import rope_parameters
from foredraft.models.spec import LayerSpec

_GROWTH = "llama_4_scaling_beta"
_YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16_384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    _GROWTH: 0.1,
}
_GGUF_ROPE = {
    "mscale": "rope.scaling.mscale",
    "mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    _GROWTH: "attention.temperature_scale",
}


def read_layer(config: Json, index: int) -> LayerSpec:
    rope = rope_parameters(config)
    layer = mistral.read_layer({**config, "rope_scaling": {**rope, _GROWTH: None}}, index)
    if not rope.get(_GROWTH):
        return layer
    growth, period = positive(rope, _GROWTH), count(rope, "original_max_position_embeddings")
    return replace(layer, mixer=replace(layer.attention, growth=growth, growth_period=period))


def read_gguf_fields(metadata: Json) -> Json:
    own = {name: metadata[key] for name, key in _GGUF_ROPE.items() if key in metadata}
    return {"rope_parameters": {**rope_scaling(metadata), "mscale": 1.0, **own}}


FAMILY = Family(
    title="Ministral 3",
    class_name="Ministral3ForCausalLM",
    multimodal={"mistral3": "Mistral3ForConditionalGeneration"},
    defaults={
        "max_position_embeddings": 262_144,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "rms_norm_eps": 1e-5,
        "rope_parameters": _YARN,
    },
    read=lambda config: read_model(config, read_layer),
    keys=WINDOW_KEYS,
    gguf=GgufLayout(
        "mistral3", interleaved_rope=True, config_fields=read_gguf_fields, keys=Keys(used=_GGUF_ROPE.values())
    ),
)
