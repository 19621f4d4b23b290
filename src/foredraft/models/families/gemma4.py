"""Gemma 4: Gemma 3's layers with wider heads in the full ones. Some sizes add shared keys and values, per-layer
inputs, or experts."""

from dataclasses import replace

from foredraft.checkpoints.fields import Json, count, flag, malformed, section, unsupported
from foredraft.checkpoints.keys import Keys
from foredraft.models.config import FULL, MAX_WIDTH, SLIDING, read_mlp, read_model, read_moe
from foredraft.models.families import gemma3
from foredraft.models.family import Family, GgufLayout, PublishedDrafter
from foredraft.models.gguf_config import for_each_layer
from foredraft.models.spec import Attention, LayerSpec, MLPBesideMoE, ModelSpec

NAMES = replace(
    gemma3.NAMES, router="router.proj", expert_gate_up="experts.gate_up_proj", expert_down="experts.down_proj"
)
_SIZES = ("E2B", "E4B", "12B", "26B-A4B", "31B")
_KEYS = gemma3.KEYS | Keys(
    used=(
        *("per_layer_config", "attention_k_eq_v", "num_global_key_value_heads", "num_kv_shared_layers"),
        *("use_double_wide_mlp", "enable_moe_block", "top_k_experts"),
    ),
    inert=("vocab_size_per_layer_input", "expert_intermediate_size"),
)
_LAYER_KEYS = Keys(
    used=("head_dim", "num_attention_heads", "num_key_value_heads", "intermediate_size", "sliding_window")
)

_GGUF_KEYS = gemma3.GGUF_KEYS | Keys(
    used=(
        "attention.key_length_swa",
        "rope.dimension_count_swa",
        "attention.shared_kv_layers",
        "embedding_length_per_layer_input",
    ),
    inert=["attention.value_length_swa"],
)


def _for_layer(config: Json, index: int) -> Json:
    """The config with one layer's own settings. Older configs give those of the full layers under other names."""
    if config.get("per_layer_config") is not None:
        listed = section(config, "per_layer_config")
        own = next((section(listed, key) for key in listed if key.lstrip("0") == str(index or "")), {})
        _LAYER_KEYS.check(own, prefix=f"per_layer_config.{index}.")
        return {**config, **own}
    if gemma3.slides(config, index):
        return config
    kv_heads = flag(config, "attention_k_eq_v") and config.get("num_global_key_value_heads")
    own = {"head_dim": config["global_head_dim"], "num_key_value_heads": kv_heads or config["num_key_value_heads"]}
    return {**config, **own}


def read_attention(config: Json, index: int) -> Attention:
    """The attention of a layer that has keys and values of its own."""
    attention = gemma3.read_gemma_attention(_for_layer(config, index), index)
    values_from_keys = flag(config, "attention_k_eq_v") and not gemma3.slides(config, index)
    return replace(attention, scale=1.0, value_norm=True, values_from_keys=values_from_keys)


def _kv_source(config: Json, index: int) -> int | None:
    """Each of the last layers reads the keys and values of the last layer of its type that has any."""
    shared = count(config, "num_kv_shared_layers", default=0, low=0)
    if index < (owners := config["num_hidden_layers"] - shared):
        return None
    alike = [other for other in range(owners) if gemma3.slides(config, other) == gemma3.slides(config, index)]
    if not alike:
        raise malformed("num_kv_shared_layers", shared, "few enough to leave a layer of each type")
    return alike[-1]


def read_layer(config: Json, index: int) -> LayerSpec:
    attention = replace(read_attention(config, index), kv_from=_kv_source(config, index))
    mlp = read_mlp(_for_layer(config, index), activation="hidden_activation")
    if attention.kv_from is not None and flag(config, "use_double_wide_mlp"):
        mlp = replace(mlp, intermediate_size=2 * mlp.intermediate_size)
    layer = LayerSpec(mixer=attention, ffn=mlp, post_norms=True, scaled=True)
    if not flag(config, "enable_moe_block"):
        return layer
    expert = read_mlp(config, size="moe_intermediate_size", activation="hidden_activation")
    return replace(layer, ffn=MLPBesideMoE(mlp=mlp, moe=read_moe(config, expert, top_k="top_k_experts")))


def read(config: Json) -> ModelSpec:
    if config.get("use_bidirectional_attention") == "all":
        raise unsupported("bidirectional attention", "causal attention")
    spec = gemma3.as_gemma(config, read_model(config, read_layer))
    shapes = [(each.head_dim, each.kv_heads) for each in spec.attentions]
    for shape, each in zip(shapes, spec.attentions, strict=True):
        if each.kv_from is not None and shapes[each.kv_from] != shape:
            expected = "a list in which the layers that share keys have heads of one size"
            raise malformed("layer_types", config.get("layer_types"), expected)
    per_layer_size = count(config, "hidden_size_per_layer_input", default=0, low=0, high=MAX_WIDTH)
    return replace(spec, per_layer_size=per_layer_size, names=NAMES)


def read_gguf_fields(metadata: Json) -> Json:
    """The file's `rope_freqs` stops the pairs that do not turn, and a missing tensor says that values are keys."""
    fields = gemma3.read_gemma_gguf_fields(metadata)
    sizes = (for_each_layer(metadata, key) for key in ("attention.head_count_kv", "feed_forward_length"))
    per_layer = {
        str(index): {
            "head_dim": count(metadata, "attention.key_length" if kind == FULL else "attention.key_length_swa"),
            "num_key_value_heads": kv_heads,
            "intermediate_size": inner,
        }
        for index, (kind, kv_heads, inner) in enumerate(zip(fields["layer_types"], *sizes, strict=True))
    }
    size = count(metadata, "attention.key_length_swa")
    sliding_rope = {"partial_rotary_factor": count(metadata, "rope.dimension_count_swa", default=size) / size}
    return {
        **fields,
        "rope_parameters": {**fields["rope_parameters"], SLIDING: sliding_rope},
        "per_layer_config": per_layer,
        "num_kv_shared_layers": metadata.get("attention.shared_kv_layers"),
        "hidden_size_per_layer_input": metadata.get("embedding_length_per_layer_input"),
        "enable_moe_block": bool(metadata.get("expert_count")),
        "top_k_experts": metadata.get("expert_used_count"),
    }


GGUF = GgufLayout("gemma4", config_fields=read_gguf_fields, keys=_GGUF_KEYS, has_rope_divisors=True)

FAMILY = Family(
    title="Gemma 4",
    class_name="Gemma4ForCausalLM",
    multimodal={"gemma4": "Gemma4ForConditionalGeneration"},
    defaults={
        **gemma3.FAMILY.defaults,
        "vocab_size": 262_144,
        "global_head_dim": 512,
        "sliding_window": 512,
        "hidden_size_per_layer_input": 256,
        "rope_parameters": {FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25}},
    },
    read=read,
    keys=_KEYS,
    gguf=GGUF,
    published_drafters=tuple(
        PublishedDrafter(f"gemma-4-{size}-it", "assistant", f"google/gemma-4-{size}-it-assistant") for size in _SIZES
    ),
)

UNIFIED_FAMILY = replace(
    FAMILY,
    class_name="Gemma4UnifiedForCausalLM",
    multimodal={"gemma4_unified": "Gemma4UnifiedForConditionalGeneration"},
    defaults={
        **FAMILY.defaults,
        "max_position_embeddings": 262_144,
        "sliding_window": 1024,
        "hidden_size_per_layer_input": 0,
    },
    gguf=None,  # Its files call themselves gemma4.
)
