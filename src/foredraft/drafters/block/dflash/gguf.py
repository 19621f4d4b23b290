"""A block drafter in llama.cpp's GGUF format, whose architecture is "dflash" for DFlash, DSpark and DFlash2 alike.

Its metadata is translated to the settings of a config.json, and its tensors get the names that safetensors uses.
"""

from dataclasses import replace

from foredraft.checkpoints.fields import Json, count, malformed
from foredraft.checkpoints.gguf.file import GgufFile
from foredraft.checkpoints.gguf.tensors import GgufCheckpoint
from foredraft.checkpoints.keys import Keys
from foredraft.drafters.block.dflash import head_weights
from foredraft.drafters.block.dflash.config import NAMES, BlockConfig, parse_block_config
from foredraft.drafters.block.dflash.layouts import GGUF_ARCHITECTURE, MUSE_MASK_TOKEN, unsupported_variant
from foredraft.models import gguf, gguf_names
from foredraft.models.family import GgufLayout
from foredraft.models.gguf_config import WINDOW_PATTERN, config_fields

_SETTINGS = {
    "block_size": "block_size",
    "target_layers": "aux_hidden_state_layer_ids",
    "sample_from_anchor": "sample_from_anchor",
    "attention.causal": "is_causal",
    "attention.sliding_window": "sliding_window",
    "embedding_scale": "input_embedding_scale",
    "logit_scale": "output_multiplier",
    "final_logit_softcapping": "final_logit_softcapping",
    "hidden_activation": "hidden_act",
    **{key: key for key in ("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k")},
}
_LAYOUT = GgufLayout(GGUF_ARCHITECTURE, keys=Keys(used=(*_SETTINGS, WINDOW_PATTERN), inert=["has_confidence_head"]))
_QWEN3_PARTS = (
    *("embedding", "final_norm", "head", "layers", "attention_norm", "mlp_norm"),
    *("query", "key", "value", "query_norm", "key_norm", "out", "gate", "up", "down"),
)
# Each part of a tensor's name between the dots, with the same part of its name in safetensors.
_NAME_PARTS = {
    **{getattr(gguf_names.NAMES, part): getattr(NAMES, part) for part in _QWEN3_PARTS},
    "markov_w1": head_weights.MARKOV_IN,
    "markov_w2": head_weights.MARKOV_OUT,
    "conf_proj": head_weights.CONFIDENCE,
    "selector_predecessor": head_weights.PREDECESSORS,
    "selector_successor": head_weights.SUCCESSORS,
    "selector_hidden": head_weights.SELECTOR_PROJECTION,
    "attn_conv_base": "attention_conv.base_kernel",
    "attn_conv_proj": "attention_conv.kernel_projection",
    "ffn_conv_base": "mlp_conv.base_kernel",
    "ffn_conv_proj": "mlp_conv.kernel_projection",
}


def read_block_gguf(name: str, file: GgufFile) -> tuple[BlockConfig, GgufCheckpoint]:
    """The converter leaves the queries and keys in Qwen3's order, so no rows need to move."""
    file = replace(file, tensors={_renamed(tensor): entry for tensor, entry in file.tensors.items()})
    return parse_block_config(_settings(file)), GgufCheckpoint(name, file, {})


def _settings(file: GgufFile) -> Json:
    """The config.json that describes the drafter in this file."""
    gguf.check_header(file, _LAYOUT)
    metadata = gguf.own_metadata(file, GGUF_ARCHITECTURE)
    if (shared := config_fields(metadata))["partial_rotary_factor"] != 1:
        raise unsupported_variant(f"{GGUF_ARCHITECTURE}.rope.dimension_count", metadata["rope.dimension_count"])
    tokens = file.metadata.get("tokenizer.ggml.tokens")
    mask_token = count(file.metadata, "tokenizer.ggml.mask_token_id", low=0)
    markov, reduced = file.tensors.get(f"{head_weights.MARKOV_IN}.weight"), file.tensors.get("d2t")
    return {
        **shared,
        "vocab_size": count(metadata, "vocab_size", default=len(tokens) if isinstance(tokens, list) else None),
        "draft_vocab_size": reduced.shape[0] if reduced else None,
        "mask_token_id": mask_token,
        "attention_bias": f"{NAMES.in_layer(0, NAMES.query)}.bias" in file.tensors,
        # The converter does not record that the sliding layers of Muse Glimmer's drafter see both ways.
        "sliding_window_non_causal": mask_token == MUSE_MASK_TOKEN,
        "markov_rank": markov.shape[-1] if markov else 0,
        "sample_from_anchor": markov is not None,
        "layer_types": _layer_types(metadata),
        **{name: metadata[key] for key, name in _SETTINGS.items() if key in metadata},
    }


def _layer_types(metadata: Json) -> list[str] | None:
    if not metadata.get("attention.sliding_window"):
        return None
    if not isinstance(pattern := metadata.get(WINDOW_PATTERN), list):
        raise malformed(WINDOW_PATTERN, pattern, "a list with an entry for each layer")
    return ["sliding_attention" if slides else "full_attention" for slides in pattern]


def _renamed(name: str) -> str:
    if name == "enc.output_norm.weight":
        return "hidden_norm.weight"
    return ".".join(_NAME_PARTS.get(part, part) for part in name.split("."))
