"""Opens a GGUF file as a model. Its metadata is translated to the fields of config.json, which the family reads."""

import math
from collections import Counter
from dataclasses import replace
from typing import Any

from foredraft.checkpoints.fields import Json, count, positive, unsupported
from foredraft.checkpoints.gguf.file import GgufFile
from foredraft.checkpoints.gguf.tensors import GgufCheckpoint
from foredraft.checkpoints.gguf.vocabulary import read_vocabulary
from foredraft.errors import ForedraftError
from foredraft.models.families import FAMILIES, parse_config
from foredraft.models.family import GgufLayout
from foredraft.models.spec import LayerSpec, ModelSpec, TensorNames
from foredraft.models.weights import tensor_shapes
from foredraft.ops.dtype import QUANTIZED, DType
from foredraft.params import Quantization

NAMES = TensorNames(
    embedding="token_embd",
    final_norm="output_norm",
    head="output",
    layers="blk",
    attention_norm="attn_norm",
    query="attn_q",
    key="attn_k",
    value="attn_v",
    query_norm="attn_q_norm",
    key_norm="attn_k_norm",
    out="attn_output",
    mlp_norm="ffn_norm",
    gate="ffn_gate",
    up="ffn_up",
    down="ffn_down",
    post_attention_norm="post_attention_norm",
    post_mlp_norm="post_ffw_norm",
)
_ROPE_DIVISORS = "rope_freqs.weight"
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


class GgufModel:
    def __init__(self, name: str, file: GgufFile) -> None:
        model_type, layout = _find_family(file.metadata)
        self.vocabulary = read_vocabulary(file.metadata)
        if (embedding := file.tensors.get(f"{NAMES.embedding}.weight")) is None or len(embedding.shape) != 2:
            raise ForedraftError(
                f"The file has no matrix {NAMES.embedding}.weight; give one that holds the whole model."
            )
        config = {
            "model_type": model_type,
            "vocab_size": embedding.shape[0],
            "eos_token_id": self.vocabulary.end_tokens,
            "tie_word_embeddings": f"{NAMES.head}.weight" not in file.tensors,
            "dtype": "float32" if embedding.dtype == "F32" else "float16",
        }
        self.spec, self.checkpoint = read_layers(name, file, layout, config)
        if unknown := self.checkpoint.names() - tensor_shapes(self.spec).keys() - {_ROPE_DIVISORS}:
            raise ForedraftError(
                f"The tensor {min(unknown)} is no part of a plain {model_type} model; use a model with the standard "
                "layers."
            )

    @property
    def quantization(self) -> Quantization | None:
        """How most weights of the layers are stored, if not as floats."""
        sizes = Counter[DType]()
        for name in self.checkpoint.names():
            if name.startswith(NAMES.layers):
                sizes[self.checkpoint.storage(name)] += math.prod(self.checkpoint.shape(name))
        commonest = max(sizes, key=sizes.__getitem__, default=None)
        return next((setting for setting, dtype in QUANTIZED.items() if dtype is commonest), None)


def own_metadata(file: GgufFile, architecture: str) -> Json:
    """The metadata whose keys begin with the architecture's name, without that prefix."""
    prefix = f"{architecture}."
    return {key.removeprefix(prefix): value for key, value in file.metadata.items() if key.startswith(prefix)}


def read_layers(name: str, file: GgufFile, layout: GgufLayout, config: Json) -> tuple[ModelSpec, GgufCheckpoint]:
    """Describe the layers of a model or of a drafter, and open their tensors.

    `config` has the fields of config.json that the metadata lacks, such as `model_type` and `vocab_size`.
    """
    metadata = own_metadata(file, layout.architecture)
    _refuse_variants(metadata)
    generation = {field: file.metadata.get(f"general.sampling.{key}") for field, key in _SAMPLING.items()}
    spec = parse_config({**config, **config_fields(metadata), **layout.config_fields(metadata)}, generation)
    checkpoint = GgufCheckpoint(name, file, _interleaved_tensors(spec) if layout.interleaved_rope else {})
    layers = tuple(_complete_layer(layer, metadata, checkpoint) for layer in spec.layers)
    # llama.cpp's converter has added any offset to the norms' weights already.
    return replace(spec, layers=layers, names=NAMES, norm_offset=0.0), checkpoint


def _complete_layer(layer: LayerSpec, metadata: Json, checkpoint: GgufCheckpoint) -> LayerSpec:
    """Add what GGUF does not say in the family's own terms: the biases, the window and Llama 3's RoPE scaling."""

    def has_bias(part: str) -> bool:
        return f"{NAMES.in_layer(0, part)}.bias" in checkpoint

    attention = replace(layer.mixer, qkv_bias=has_bias(NAMES.query), out_bias=has_bias(NAMES.out))
    if window := count(metadata, "attention.sliding_window", default=0, low=0):
        attention = replace(attention, window=window)
    if attention.rope and _ROPE_DIVISORS in checkpoint:
        divisors = checkpoint.read(_ROPE_DIVISORS, [len(attention.rope)]).astype(float)
        attention = replace(attention, rope=tuple((attention.rope / divisors).tolist()))
    return replace(layer, mixer=attention, ffn=replace(layer.ffn, bias=has_bias(NAMES.up)))


def _find_family(metadata: Json) -> tuple[str, GgufLayout]:
    if (kind := metadata.get("general.type", "model")) != "model":
        raise ForedraftError(f"This GGUF file is of the type {kind!r}; give one that holds a whole language model.")
    known = {family.gguf.architecture: (name, family.gguf) for name, family in FAMILIES.items() if family.gguf}
    if (architecture := str(metadata.get("general.architecture"))) not in known:
        raise unsupported(f"the GGUF architecture {architecture!r}", f"one of {', '.join(known)}")
    return known[architecture]


def _refuse_variants(metadata: Json) -> None:
    if metadata.get("expert_count"):
        raise unsupported("a mixture of experts", "dense layers")
    if metadata.get("pooling_type"):
        raise unsupported("an embedding or ranking model (pooling_type)", "a head that writes text")
    if metadata.get("attention.causal") is False:
        raise unsupported("bidirectional attention", "causal attention")
    stretched = metadata.get("rope.scaling.factor", metadata.get("rope.scale_linear")) not in (None, 0, 1)
    if (scaling := metadata.get("rope.scaling.type", "linear" if stretched else "none")) != "none":
        raise unsupported(f"the RoPE type {scaling!r}", "default or llama3 RoPE")


def config_fields(metadata: Json) -> dict[str, Any]:
    """The fields of config.json that all families share."""
    fields = {name: count(metadata, key) for name, key in _COUNTS.items()}
    heads = fields["num_attention_heads"]
    head_dim = count(metadata, "attention.key_length", default=fields["hidden_size"] // heads)
    if metadata.get("rope.dimension_count", head_dim) != head_dim:
        raise unsupported(f"rope.dimension_count {metadata['rope.dimension_count']!r}", "RoPE over the whole head")
    return {
        **fields,
        "num_key_value_heads": count(metadata, "attention.head_count_kv", default=heads),
        "head_dim": head_dim,
        "rms_norm_eps": positive(metadata, "attention.layer_norm_rms_epsilon"),
        "rope_theta": metadata.get("rope.freq_base", 10_000.0),
    }


def _interleaved_tensors(spec: ModelSpec) -> dict[str, int]:
    return {
        f"{NAMES.in_layer(index, part)}.{kind}": layer.mixer.head_dim
        for index, layer in enumerate(spec.layers)
        for part in (NAMES.query, NAMES.key)
        for kind in ("weight", "bias")
    }
