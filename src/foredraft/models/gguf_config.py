"""A decoder's shape and generation defaults, read from a GGUF file's metadata as llama.cpp reads them."""

from dataclasses import replace
from typing import Any

import torch

from foredraft.checkpoints.gguf.file import GgufFile
from foredraft.checkpoints.gguf.tensors import ROPE_DIVISORS
from foredraft.checkpoints.safetensors import Checkpoint
from foredraft.errors import ForedraftError
from foredraft.models.config import Json, ModelConfig, count, parse_config, positive, unsupported

_ARCHITECTURES = ("llama", "qwen2", "qwen3")
_COUNTS = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "max_position_embeddings": "context_length",
}
_SAMPLING = {
    "temperature": "temp",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}


def check_architecture(metadata: Json) -> None:
    if (kind := metadata.get("general.type", "model")) != "model":
        raise ForedraftError(f"This GGUF file is of the type {kind!r}; give one that holds a whole language model.")
    if (architecture := metadata.get("general.architecture")) not in _ARCHITECTURES:
        raise unsupported(f"the GGUF architecture {architecture!r}", f"one of {', '.join(_ARCHITECTURES)}")
    own = _own_fields(metadata)
    if own.get("expert_count"):
        raise unsupported("a mixture of experts", "dense layers")
    if own.get("pooling_type"):
        raise unsupported("an embedding or ranking model (pooling_type)", "a head that writes text")
    if own.get("attention.causal") is False:
        raise unsupported("bidirectional attention", "causal attention")
    stretched = own.get("rope.scaling.factor", own.get("rope.scale_linear")) not in (None, 0, 1)
    if (scaling := own.get("rope.scaling.type", "linear" if stretched else "none")) != "none":
        raise unsupported(f"the RoPE type {scaling!r}", "default or llama3 RoPE")


def parse_gguf_config(file: GgufFile, end_tokens: list[int]) -> ModelConfig:
    """Of a file that has passed `check_architecture`. Llama 3's scaling comes later, from `scale_rope`."""
    own, tensors = _own_fields(file.metadata), file.tensors
    if (embedding := tensors.get("token_embd.weight")) is None or len(embedding.shape) != 2:
        raise ForedraftError("The file has no matrix token_embd.weight; give one that holds the whole model.")
    fields: dict[str, Any] = {name: count(own, key) for name, key in _COUNTS.items()}
    heads = fields["num_attention_heads"]
    head_dim = count(own, "attention.key_length", default=fields["hidden_size"] // heads)
    if own.get("rope.dimension_count", head_dim) != head_dim:
        raise unsupported(f"rope.dimension_count {own['rope.dimension_count']!r}", "RoPE over the whole head")
    fields |= {
        "model_type": file.metadata["general.architecture"],
        "vocab_size": embedding.shape[0],
        "num_key_value_heads": count(own, "attention.head_count_kv", default=heads),
        "head_dim": head_dim,
        "rms_norm_eps": positive(own, "attention.layer_norm_rms_epsilon"),
        "rope_theta": own.get("rope.freq_base", 10_000.0),
        "tie_word_embeddings": "output.weight" not in tensors,
        "dtype": "float32" if embedding.dtype == "F32" else "float16",
        "eos_token_id": end_tokens,
    }
    generation = {name: file.metadata.get(f"general.sampling.{key}") for name, key in _SAMPLING.items()}
    return replace(
        parse_config(fields, generation),
        qkv_bias="blk.0.attn_q.bias" in tensors,
        out_bias="blk.0.attn_output.bias" in tensors,
        mlp_bias="blk.0.ffn_up.bias" in tensors,
        sliding_window=count(own, "attention.sliding_window", default=0, low=0) or None,
    )


def scale_rope(config: ModelConfig, checkpoint: Checkpoint) -> ModelConfig:
    """llama.cpp keeps Llama 3's scaling among the tensors, as a divisor for each frequency."""
    if ROPE_DIVISORS not in checkpoint:
        return config
    divisors = checkpoint.read(ROPE_DIVISORS, [config.head_dim // 2]).float()
    frequencies = torch.tensor(config.rope_frequencies, dtype=torch.float32, device="cpu") / divisors
    return replace(config, rope_frequencies=tuple(frequencies.tolist()))


def _own_fields(metadata: Json) -> Json:
    prefix = f"{metadata['general.architecture']}."
    return {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
