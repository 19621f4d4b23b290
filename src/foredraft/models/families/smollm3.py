"""SmolLM3: Llama's layers, of which every fourth has no RoPE."""

from dataclasses import replace

from foredraft.checkpoints.fields import Json, count, flag
from foredraft.checkpoints.keys import Keys
from foredraft.models.config import per_layer, read_model, read_window
from foredraft.models.config_keys import WINDOW_KEYS
from foredraft.models.families import llama
from foredraft.models.family import Family, GgufLayout
from foredraft.models.spec import LayerSpec


def read_layer(config: Json, index: int) -> LayerSpec:
    if config.get("no_rope_layers") is None:
        has_rope = (index + 1) % count(config, "no_rope_layer_interval") != 0
    else:
        has_rope = bool(per_layer(config, "no_rope_layers", index))  # despite its name, 1 means RoPE
    layer = llama.read_layer(config, index)
    window = read_window(config, index, slides=flag(config, "use_sliding_window") and not has_rope)
    rope = layer.attention.rope if has_rope else None
    return replace(layer, mixer=replace(layer.attention, rope=rope, window=window))


FAMILY = Family(
    title="SmolLM3",
    class_name="SmolLM3ForCausalLM",
    defaults={
        "max_position_embeddings": 32_768,
        "num_key_value_heads": 4,
        "rope_theta": 2_000_000.0,
        "no_rope_layer_interval": 4,  # GGUF has no key for it, and llama.cpp assumes the same
        "tie_word_embeddings": True,
    },
    read=lambda config: read_model(config, read_layer),
    keys=WINDOW_KEYS | Keys(used=["no_rope_layers"]),
    gguf=GgufLayout("smollm3", interleaved_rope=True),
)
