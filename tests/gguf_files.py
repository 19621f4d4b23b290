"""Tiny models as GGUF files, laid out as llama.cpp's converter lays out real ones."""

import json
from pathlib import Path

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType, GGUFValueType, TokenType
from tiny import save_tiny_model
from transformers import AutoModelForCausalLM, AutoTokenizer

_ARCHITECTURES = {name: architecture for architecture, name in gguf.MODEL_ARCH_NAMES.items()}
_PERMUTED = (gguf.MODEL_ARCH.LLAMA, gguf.MODEL_ARCH.SMOLLM3, gguf.MODEL_ARCH.GRANITE)  # converted as Llama is
_SETTINGS = {"smollm3": {"num_hidden_layers": 4, "no_rope_layer_interval": 4}}  # GGUF has no key for another interval


def save_tiny_gguf(folder, family="llama", kind="F32", *, metadata=None, tensors=None, **config) -> Path:
    """The original is in the same folder. Its widths are whole blocks of the quantised types."""
    original = save_tiny_model(folder, family, **{"intermediate_size": 96} | _SETTINGS.get(family, {}) | config)
    return convert(original, original / "tiny.gguf", kind, metadata=metadata, tensors=tensors)


def convert(folder, path, kind="F32", *, metadata=None, tensors=None, **options) -> Path:
    """`metadata` and `tensors` (arrays, or bytes with their type) override the model's own. None leaves one out."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    architecture = _ARCHITECTURES.get(model.config.model_type, gguf.MODEL_ARCH.LLAMA)
    name = gguf.MODEL_ARCH_NAMES[architecture]
    fields = {f"{name}.{key}": value for key, value in _shape(model.config).items()}
    fields |= {"general.architecture": name} | tokenizer_metadata(folder, model.config.vocab_size) | (metadata or {})
    return write(path, fields, _tensors(model, architecture, GGMLQuantizationType[kind]) | (tensors or {}), **options)


def write(path, metadata, tensors, **options) -> Path:
    writer = gguf.GGUFWriter(path, metadata["general.architecture"], **options)
    for key, value in metadata.items():
        if value is not None and key != "general.architecture":
            writer.add_key_value(key, value, GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        if tensor is not None:
            data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
            writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return Path(path)


def tokenizer_metadata(folder, size=0):
    """Of a byte-level tokenizer, padded to `size`."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokens, added = tokenizer.convert_ids_to_tokens(range(len(tokenizer))), tokenizer.added_tokens_decoder
    types = [TokenType.NORMAL] * len(tokens) + [TokenType.UNUSED] * (size - len(tokens))
    for index, token in added.items():
        types[index] = TokenType.CONTROL if token.special else TokenType.USER_DEFINED
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": tokens + [f"[PAD{index}]" for index in range(len(tokens), size)],
        "tokenizer.ggml.token_type": list(map(int, types)),
        "tokenizer.ggml.merges": [" ".join(pair) for pair in merges] or None,
        "tokenizer.ggml.bos_token_id": tokenizer.bos_token_id,
        "tokenizer.ggml.eos_token_id": tokenizer.eos_token_id,
        "tokenizer.chat_template": tokenizer.chat_template,
    }


def _shape(config):
    return {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": getattr(config, "head_dim", None),
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "attention.sliding_window": getattr(config, "sliding_window", None),
        "rope.freq_base": float(config.rope_parameters["rope_theta"]),
        "embedding_scale": getattr(config, "embedding_multiplier", None),
        "attention.scale": getattr(config, "attention_multiplier", None),
        "residual_scale": getattr(config, "residual_multiplier", None),
        "logit_scale": getattr(config, "logits_scaling", None),
    }


def _tensors(model, architecture, kind):
    config, tensors = model.config, {}
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    heads = {"q_proj": config.num_attention_heads, "k_proj": config.num_key_value_heads}
    for name, parameter in model.named_parameters():  # without a tied head
        array = parameter.detach().numpy()
        if architecture in _PERMUTED and (count := heads.get(name.split(".")[-2])):
            halves = array.reshape(count, 2, -1, *array.shape[1:])
            array = np.stack([halves[:, 0], halves[:, 1]], axis=2).reshape(array.shape)
        stored = (gguf.quantize(array, kind), kind) if array.ndim == 2 else array
        tensors[names.get_name(name, try_suffixes=(".weight", ".bias"))] = stored
    if config.rope_parameters["rope_type"] == "llama3":
        scaled = model.model.rotary_emb.inv_freq.numpy()
        plain = config.rope_parameters["rope_theta"] ** -(np.arange(len(scaled)) / len(scaled))
        tensors["rope_freqs.weight"] = (plain / scaled).astype(np.float32)
    return tensors
