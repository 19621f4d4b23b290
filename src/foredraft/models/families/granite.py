"""Dense Granite 3: Llama's layers, with factors on the embedding, attention scores, residual branches and logits."""

from dataclasses import replace

from foredraft.checkpoints.fields import Json, positive, unsupported
from foredraft.checkpoints.keys import Keys
from foredraft.models.config import read_model
from foredraft.models.families import llama
from foredraft.models.family import Family, GgufLayout
from foredraft.models.spec import LayerSpec, ModelSpec

_FACTORS = {
    "embedding_multiplier": "embedding_scale",
    "attention_multiplier": "attention.scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}
GGUF_KEYS = Keys(used=_FACTORS.values(), inert=["ssm.*"])  # Granite 4 without Mamba layers still has their sizes.


def read_layer(config: Json, index: int) -> LayerSpec:
    layer = llama.read_layer(config, index)
    attention = replace(layer.attention, scale=positive(config, "attention_multiplier"))
    return replace(layer, mixer=attention, residual_scale=positive(config, "residual_multiplier"))


def read(config: Json) -> ModelSpec:
    return replace(
        read_model(config, read_layer),
        embedding_scale=positive(config, "embedding_multiplier"),
        logit_scale=1 / positive(config, "logits_scaling"),
    )


def read_gguf_fields(metadata: Json) -> Json:
    if metadata.get("rope.scaling.finetuned") is False:  # llama.cpp's switch for a Granite without RoPE
        raise unsupported("a Granite without RoPE", "RoPE, such as Granite 3")
    return {field: positive(metadata, key) for field, key in _FACTORS.items()}


FAMILY = Family(
    title="Granite 3",
    class_name="GraniteForCausalLM",
    defaults={"max_position_embeddings": 2048, **dict.fromkeys(_FACTORS, 1.0)},
    read=read,
    gguf=GgufLayout("granite", interleaved_rope=True, config_fields=read_gguf_fields, keys=GGUF_KEYS),
)
