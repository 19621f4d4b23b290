"""Qwen2 and Qwen2.5: Llama's layers with biases on the queries, keys and values."""

from dataclasses import replace

from foredraft.checkpoints.fields import Json, count, flag
from foredraft.checkpoints.keys import Keys
from foredraft.models.config import read_attention, read_mlp, read_model, read_window
from foredraft.models.config_keys import WINDOW_KEYS
from foredraft.models.family import DraftModel, Family, GgufLayout
from foredraft.models.spec import LayerSpec


def read_qwen_window(config: Json, index: int) -> int | None:
    """With `use_sliding_window`, the layers from `max_window_layers` on have a window."""
    if not flag(config, "use_sliding_window"):
        return None
    return read_window(config, index, slides=index >= count(config, "max_window_layers", low=0))


def read_layer(config: Json, index: int) -> LayerSpec:
    attention = replace(read_attention(config), window=read_qwen_window(config, index), qkv_bias=True, out_bias=False)
    return LayerSpec(mixer=attention, ffn=read_mlp(config))


def _draft_model(base: str, *, token: str = "", word: str = "") -> DraftModel:
    return DraftModel(
        base=base,
        instruct=f"{base}-Instruct",
        parameters=494e6,
        layers=24,
        vocab_sizes=range(151_646, 152_065),
        end_of_turn=151_645,
        token=token,
        word=word,
    )


FAMILY = Family(
    title="Qwen2 and Qwen2.5",
    class_name="Qwen2ForCausalLM",
    multimodal={"qwen2_5_vl": "Qwen2_5_VLForConditionalGeneration"},
    defaults={
        "max_position_embeddings": 32_768,
        "num_key_value_heads": 32,
        "sliding_window": 4096,
        "max_window_layers": 28,
    },
    read=lambda config: read_model(config, read_layer),
    keys=WINDOW_KEYS | Keys(inert=["dual_chunk_attention_config"]),  # transformers runs these with plain attention
    gguf=GgufLayout("qwen2", multimodal=("qwen2vl", "qwen25vl")),
    draft_models=(
        _draft_model("Qwen/Qwen2.5-Coder-0.5B", token="<tool_call>", word="coder"),
        _draft_model("Qwen/Qwen2.5-0.5B", token="<tool_call>"),
        _draft_model("Qwen/Qwen2-0.5B"),
    ),
)
