"""Tiny random models, saved as transformers saves real ones."""

import contextlib
import io
import json
import shutil
from copy import deepcopy
from pathlib import Path

import glimmer
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

from foredraft.models import families

glimmer.register()

# Token i is byte i, and these follow.
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
VOCAB_SIZE = 256 + len(SPECIAL_TOKENS)
EOS_TOKEN_ID = 256 + SPECIAL_TOKENS.index("<|im_end|>")

CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

# Settings that make a family's own features matter. A family that has no entry gets transformers' defaults.
# Windows and original contexts are far shorter than the tests' texts.
_GRANITE = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.11,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.5,
}
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_GEMMA = {"head_dim": 32, "sliding_window": 21, "final_logit_softcapping": 9.0, "tie_word_embeddings": False}
_GEMMA4 = _GEMMA | {"global_head_dim": 64, "layer_types": ["sliding_attention", "full_attention"]}
_QWEN3_5 = {
    "head_dim": 32,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
}
_YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 16.0, "original_max_position_embeddings": 32}
_SETTINGS = {
    "gemma3_text": _GEMMA
    | {
        "query_pre_attn_scalar": 24,
        "layer_types": ["sliding_attention", "full_attention"],
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
            "full_attention": {"rope_type": "linear", "rope_theta": 1000.0, "factor": 8.0},
        },
    },
    "gemma4_text": _GEMMA4
    | {
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 32,
        "vocab_size_per_layer_input": VOCAB_SIZE,
    },
    "gemma4_moe": _GEMMA4
    | {
        "model_type": "gemma4_text",
        "hidden_size_per_layer_input": 0,
        "enable_moe_block": True,
        "num_experts": 6,
        "top_k_experts": 2,
        "moe_intermediate_size": 32,
    },
    "gemma4_unified_text": _GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "gpt_oss": {
        "head_dim": 16,
        "intermediate_size": 96,
        "num_local_experts": 6,
        "num_experts_per_tok": 2,
        "sliding_window": 21,
        "rope_parameters": _YARN | {"truncate": False},
    },
    "granite": _GRANITE,
    "granitemoe": _GRANITE | {"intermediate_size": 32, "num_local_experts": 6, "num_experts_per_tok": 3},
    "lfm2": {"num_hidden_layers": 3, "full_attn_idxs": [2], "block_multiple_of": 32, "tie_word_embeddings": False},
    "llama3": {
        "model_type": "llama",
        "tie_word_embeddings": True,
        # So short an original context leaves some frequencies alone, blends one and divides the rest.
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 500.0,
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 48,
        },
    },
    "ministral3": {
        "head_dim": 16,
        "rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3},
    },
    "mistral": {"sliding_window": 40},
    "muse_glimmer_text": {
        "head_dim": 32,
        "sliding_window": 21,
        "qk_scale_factor": 1.7,
        "output_multiplier": 0.8,
        "final_logit_softcapping": 9.0,
        "post_norm_eps": 0.05,
    },
    "phi3": {
        "original_max_position_embeddings": 32,
        "rope_parameters": {
            "rope_type": "longrope",
            "rope_theta": 500.0,
            "partial_rotary_factor": 0.5,
            "short_factor": [1.0, 1.1, 1.3, 1.6],
            "long_factor": [1.2, 2.0, 5.0, 11.0],
        },
    },
    "qwen3": {"head_dim": 32},
    "qwen3_moe": _EXPERTS | {"head_dim": 32, "mlp_only_layers": [0]},
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": _QWEN3_5 | _EXPERTS | {"shared_expert_intermediate_size": 32},
    "smollm3": {"no_rope_layer_interval": 2, "tie_word_embeddings": False},
}
FAMILIES = [*families.FAMILIES, "llama3", "gemma4_moe"]
# In these families every layer has attention and an MLP, and every projection has a tensor of its own.
LLAMA_LIKE = ["granite", "llama", "mistral", "qwen2", "qwen3", "smollm3"]
# With these, two tuned layers or more have every kind of layer that the family has, and none reads the first's cache.
_DEEPER = {
    "gemma4_text": {"num_hidden_layers": 5, "layer_types": ["sliding_attention", *_GEMMA4["layer_types"] * 2]},
    "lfm2": {"num_hidden_layers": 4, "full_attn_idxs": [2]},
    "phi3": {"original_max_position_embeddings": 256},  # This is its default context.
    "qwen3_5_text": {"num_hidden_layers": 4, "layer_types": ["linear_attention", *_QWEN3_5["layer_types"]]},
    "qwen3_5_moe_text": {"layer_types": ["linear_attention", "linear_attention", "full_attention"]},
}

COMMON = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 112,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": None,
    "pad_token_id": None,
    "eos_token_id": EOS_TOKEN_ID,
}


def save_tiny_model(folder, family="llama", *, seed=0, dtype="float32", shards=False, **config) -> Path:
    """Write a model with its tokenizer and generation config. `config` overrides any field of config.json."""
    return save_random_model(folder, tiny_config(family, **config), seed=seed, dtype=dtype, shards=shards)


def save_deep_model(folder, family, **config) -> Path:
    """A tiny model with enough layers for FlexDraft."""
    kinds = _SETTINGS.get(family, {}).get("layer_types")
    deeper = {"num_hidden_layers": 3} | ({"layer_types": [kinds[0], *kinds]} if kinds else {})
    return save_tiny_model(folder, family, **deeper | _DEEPER.get(family, {}) | config)


def tiny_config(family, **config):
    return AutoConfig.for_model(**deepcopy(COMMON | {"model_type": family} | _SETTINGS.get(family, {}) | config))


def save_random_model(folder, settings, loader=AutoModelForCausalLM, *, seed=0, dtype="float32", shards=False) -> Path:
    with torch.random.fork_rng(devices=[]):
        model = loader.from_config(settings)
    _randomise(model, seed)
    model.generation_config = GenerationConfig(eos_token_id=settings.get_text_config().eos_token_id)
    with contextlib.redirect_stderr(io.StringIO()):  # a progress bar
        model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size="60KB" if shards else "50GB")
    _byte_tokenizer().save_pretrained(folder)
    return Path(folder)


def save_context_free_model(folder, probabilities, **config) -> Path:
    """Whatever the text, it goes on with token i with `probabilities[i]`."""
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    path = save_tiny_model(folder, rms_norm_eps=1e-12, **sizes | config) / "model.safetensors"
    weights = {name: torch.zeros_like(tensor) for name, tensor in load_file(path).items()}
    weights["model.embed_tokens.weight"][:, 0], weights["model.norm.weight"][0] = 1, 1 / 4
    logits = torch.tensor(probabilities).log().clamp(min=-200)
    weights["lm_head.weight"][:, 0] = -200
    weights["lm_head.weight"][: len(logits), 0] = logits - logits.max()
    save_file(weights, path, {"format": "pt"})
    return Path(folder)


def save_renumbered_model(folder, model) -> Path:
    """A copy of a tiny model whose bytes have other token ids. It writes the same text with another tokenizer."""
    folder = Path(shutil.copytree(model, folder))
    weights = load_file(folder / "model.safetensors")
    for name in weights.keys() & {"model.embed_tokens.weight", "lm_head.weight"}:
        weights[name] = torch.cat([weights[name][:256].flip(0), weights[name][256:]])
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"] = {symbol: 255 - byte for byte, symbol in bytes_to_unicode().items()}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder


@torch.no_grad()
def _randomise(model, seed):
    """Make every parameter matter, and the logits peaked and dependent on the context."""
    generator = torch.Generator().manual_seed(seed)
    scalars = [(name, buffer) for name, buffer in model.named_buffers() if name.endswith("layer_scalar")]
    for name, parameter in (*model.named_parameters(), *scalars):
        noise = torch.randn(parameter.shape, generator=generator)
        if name.endswith(("bias", "A_log")):
            parameter.copy_(0.3 * noise - 2 * name.endswith("A_log"))  # A slow decay makes a state remember.
        elif parameter.ndim == 1:
            is_offset = parameter.numel() > 1 and not parameter.any()  # The norm adds 1 to these weights.
            parameter.copy_(0.2 * noise + (not is_offset))
        else:
            gain = 3.0 if "embed_tokens" in name or "lm_head" in name else 1.3
            parameter.copy_(gain * noise / parameter.shape[-1] ** 0.5)
    for name, parameter in model.named_parameters():
        if model.config.model_type.startswith("gemma4") and name.endswith("q_norm.weight"):
            parameter /= len(parameter) ** 0.5  # Its scores have no other scale.


def _byte_tokenizer():
    backend = Tokenizer(models.BPE({symbol: byte for byte, symbol in bytes_to_unicode().items()}, merges=[]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL_TOKENS)
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|im_end|>", chat_template=CHAT_TEMPLATE)
