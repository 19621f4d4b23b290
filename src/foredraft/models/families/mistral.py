"""Mistral: Llama's layers without biases, all with the same sliding window. Its GGUF files call themselves Llama's."""

from dataclasses import replace

from foredraft.checkpoints.fields import Json
from foredraft.models.config import read_attention, read_mlp, read_model, read_window
from foredraft.models.config_keys import WINDOW_KEYS
from foredraft.models.family import Family
from foredraft.models.spec import LayerSpec


def read_layer(config: Json, index: int) -> LayerSpec:
    window = read_window(config, index, slides=True)
    attention = replace(read_attention(config), window=window, qkv_bias=False, out_bias=False)
    return LayerSpec(mixer=attention, ffn=read_mlp(config))


FAMILY = Family(
    title="Mistral",
    class_name="MistralForCausalLM",
    defaults={"max_position_embeddings": 131_072, "num_key_value_heads": 8, "sliding_window": 4096},
    read=lambda config: read_model(config, read_layer),
    keys=WINDOW_KEYS,
)
