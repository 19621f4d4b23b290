"""Translates a GGUF file's metadata to the fields of config.json. The keys lack the architecture's prefix."""

import math
from typing import Any

from foredraft.checkpoints.fields import Json, count, malformed, positive
from foredraft.checkpoints.keys import Keys

_COUNTS = {
    "hidden_size": "embedding_length",
    "num_attention_heads": "attention.head_count",
    "max_position_embeddings": "context_length",
}
_EXPERTS = {
    "num_local_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
}
_ROPE_SCALING = {
    "original_max_position_embeddings": "original_context_length",
    "beta_fast": "yarn_beta_fast",
    "beta_slow": "yarn_beta_slow",
    "attention_factor": "yarn_attn_factor",
}

GGUF_KEYS = Keys(
    used=(
        *_COUNTS.values(),
        *_EXPERTS.values(),
        *(f"rope.scaling.{key}" for key in ("type", "factor", *_ROPE_SCALING.values())),
        *("block_count", "nextn_predict_layers", "feed_forward_length", "pooling_type", "attention.causal"),
        *("attention.head_count_kv", "attention.key_length", "attention.layer_norm_rms_epsilon"),
        *("attention.sliding_window", "rope.freq_base", "rope.dimension_count", "rope.scale_linear"),
    ),
    fixed={
        "rope.scaling.attn_factor": [1],
        "rope.scaling.yarn_ext_factor": [1, -1],
        "expert_weights_norm": [True],
        "expert_weights_scale": [0, 1],
        "expert_gating_func": [0, 1],  # softmax
        "expert_group_count": [0, 1],
        "expert_group_used_count": [0, 1],
    },
    inert=(
        *("vocab_size", "attention.value_length", "attention.layer_norm_epsilon", "rope.scaling.finetuned"),
        *("rope.dimension_sections", "n_deepstack_layers", "deepstack_mapping"),  # These act only on images.
    ),
)
"""The keys that all families share. llama.cpp's converter writes no notes here, so any other key is refused."""
WINDOW_PATTERN = "attention.sliding_window_pattern"


def config_fields(metadata: Json) -> dict[str, Any]:
    """The fields that all families share. Of a size that is listed for each layer, this gives the first but for 0."""
    fields = {name: count(metadata, key) for name, key in _COUNTS.items()}
    heads = fields["num_attention_heads"]
    head_dim = count(metadata, "attention.key_length", default=fields["hidden_size"] // heads)
    sizes = {key: next(filter(None, each), 0) if isinstance(each, list) else each for key, each in metadata.items()}
    return {
        **fields,
        **{name: metadata[key] for name, key in _EXPERTS.items() if metadata.get(key)},
        "num_hidden_layers": layer_count(metadata),
        "intermediate_size": sizes.get("feed_forward_length"),
        "num_key_value_heads": count(sizes, "attention.head_count_kv", default=heads),
        "head_dim": head_dim,
        "rms_norm_eps": positive(metadata, "attention.layer_norm_rms_epsilon"),
        "rope_theta": metadata.get("rope.freq_base", 10_000.0),
        "partial_rotary_factor": count(metadata, "rope.dimension_count", default=head_dim) / head_dim,
        "rope_parameters": rope_scaling(metadata),
    }


def layer_count(metadata: Json) -> int:
    """A file counts the layers of an MTP head among its blocks."""
    return count(metadata, "block_count") - count(metadata, "nextn_predict_layers", default=0, low=0)


def rope_scaling(metadata: Json) -> dict[str, Any]:
    factor = metadata.get("rope.scaling.factor", metadata.get("rope.scale_linear")) or None
    kind = metadata.get("rope.scaling.type") or ("none" if factor in (None, 1) else "linear")
    given = {name: metadata.get(f"rope.scaling.{key}") for name, key in _ROPE_SCALING.items()}
    given = {name: value for name, value in given.items() if value}
    if "attention_factor" in given and factor and _cancels_yarn(metadata):
        del given["attention_factor"]
    return {"rope_type": "default", **given} if kind == "none" else {"rope_type": kind, "factor": factor, **given}


def _cancels_yarn(metadata: Json) -> bool:
    """The converter writes a config's `attn_factor` under the same key as `attention_factor`, which replaces YaRN's.

    transformers and llama.cpp ignore the former. DeepSeek's Qwen3 sets it to the inverse of YaRN's.
    """
    usual = 1 + 0.1 * math.log(positive(metadata, "rope.scaling.factor"))
    return math.isclose(positive(metadata, "rope.scaling.yarn_attn_factor") * usual, 1, rel_tol=1e-3)


def for_each_layer(metadata: Json, key: str) -> list[Any]:
    """A setting that is either the same for all layers or listed for each."""
    value, layers = metadata.get(key), layer_count(metadata)
    if isinstance(value, list) and len(value) < layers:
        raise malformed(key, value, "a list with an entry for each layer")
    return value[:layers] if isinstance(value, list) else [value] * min(layers, 1 << 12)


def window_fields(metadata: Json, period: int) -> Json:
    """The sliding window, and the layers that have it: unless the file lists them, all but the last of each period."""
    slides = for_each_layer(metadata, WINDOW_PATTERN)
    if not isinstance(metadata.get(WINDOW_PATTERN), list):
        slides = [(index + 1) % count(metadata, WINDOW_PATTERN, default=period) for index in range(len(slides))]
    window = count(metadata, "attention.sliding_window", low=0)
    return {
        "sliding_window": window or None,
        "layer_types": ["sliding_attention" if each and window else "full_attention" for each in slides],
    }
