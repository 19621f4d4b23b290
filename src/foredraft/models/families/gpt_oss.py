"""gpt-oss: experts with biases and a clamped SwiGLU, attention sinks, and a short window in every other layer."""

from dataclasses import replace

from foredraft.checkpoints.fields import Json, count, unsupported
from foredraft.checkpoints.keys import Keys
from foredraft.models.config import read_attention, read_model, read_moe, read_window
from foredraft.models.config_keys import WINDOW_KEYS
from foredraft.models.family import Family, GgufLayout, PublishedDrafter
from foredraft.models.gguf_config import WINDOW_PATTERN, rope_scaling, window_fields
from foredraft.models.names import TensorNames
from foredraft.models.spec import MLP, LayerSpec, ModelSpec

_SWIGLU = {"swiglu_alpha": 1.702, "swiglu_limit": 7.0}


def read_layer(config: Json, index: int) -> LayerSpec:
    attention = replace(read_attention(config), window=read_window(config, index, slides=index % 2 == 0), sinks=True)
    expert = MLP(intermediate_size=count(config, "intermediate_size"), activation="clamped_swiglu", bias=True)
    return LayerSpec(mixer=attention, ffn=replace(read_moe(config, expert), interleaved=True))


def read(config: Json) -> ModelSpec:
    for name, usual in _SWIGLU.items():
        if config[name] != usual:
            raise unsupported(f"{name} {config[name]!r}", f"the usual {usual}")
    return replace(read_model(config, read_layer), names=TensorNames(router="mlp.router"))


def read_gguf_fields(metadata: Json) -> Json:
    return {**window_fields(metadata, 2), "rope_parameters": {**rope_scaling(metadata), "truncate": False}}


FAMILY = Family(
    title="gpt-oss",
    class_name="GptOssForCausalLM",
    defaults={
        **_SWIGLU,
        "max_position_embeddings": 131_072,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "attention_bias": True,
        "sliding_window": 128,
        "rms_norm_eps": 1e-5,
        "num_experts_per_tok": 4,
        "rope_theta": 150_000.0,
        "rope_parameters": {
            "rope_type": "yarn",
            "factor": 32.0,
            "truncate": False,
            "original_max_position_embeddings": 4096,
        },
    },
    read=read,
    keys=WINDOW_KEYS | Keys(inert=["experts_per_token"]),
    gguf=GgufLayout(
        "gpt-oss",
        config_fields=read_gguf_fields,
        keys=Keys(used=[WINDOW_PATTERN]),
        defaults={"rope.scaling.type": "yarn"},
        names={"mlp_norm": "post_attention_norm"},
    ),
    published_drafters=(
        PublishedDrafter("gpt-oss-20b", "dflash", "z-lab/gpt-oss-20b-DFlash"),
        PublishedDrafter("gpt-oss-120b", "dflash", "z-lab/gpt-oss-120b-DFlash"),
        PublishedDrafter("gpt-oss-20b", "eagle3", "RedHatAI/gpt-oss-20b-speculator.eagle3"),
    ),
)
