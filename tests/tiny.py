"""Tiny random models, saved as transformers saves real ones."""

import contextlib
import io
import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

from foredraft.models import families

# Token i is byte i, and these follow.
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
VOCAB_SIZE = 256 + len(SPECIAL_TOKENS)
EOS_TOKEN_ID = 256 + SPECIAL_TOKENS.index("<|im_end|>")

CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

# Settings that make a family's own features matter. A family that has no entry gets transformers' defaults.
_SETTINGS = {
    "granite": {
        "embedding_multiplier": 3.0,
        "attention_multiplier": 0.11,
        "residual_multiplier": 0.6,
        "logits_scaling": 1.5,
    },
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
    "mistral": {"sliding_window": None},
    "qwen3": {"head_dim": 32},
    "smollm3": {"no_rope_layer_interval": 2, "tie_word_embeddings": False},
}
FAMILIES = [*families.FAMILIES, "llama3"]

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
    settings = AutoConfig.for_model(**(COMMON | {"model_type": family} | _SETTINGS.get(family, {}) | config))
    with torch.random.fork_rng(devices=[]):
        model = AutoModelForCausalLM.from_config(settings)
    _randomise(model, seed)
    model.generation_config = GenerationConfig(eos_token_id=settings.eos_token_id)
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
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if name.endswith("norm.weight"):
            parameter.copy_(1 + 0.2 * noise)
        elif name.endswith("bias"):
            parameter.copy_(0.3 * noise)
        else:
            gain = 3.0 if "embed_tokens" in name or "lm_head" in name else 1.3
            parameter.copy_(gain * noise / parameter.shape[1] ** 0.5)


def _byte_tokenizer():
    backend = Tokenizer(models.BPE({symbol: byte for byte, symbol in bytes_to_unicode().items()}, merges=[]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL_TOKENS)
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|im_end|>", chat_template=CHAT_TEMPLATE)
