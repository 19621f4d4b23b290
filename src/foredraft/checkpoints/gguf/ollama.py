"""Rewrites the header of a GGUF file from Ollama's converter as llama.cpp's would have written it.

Nothing says which converter made a file, so each rule looks for what only Ollama's writes.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from foredraft.checkpoints.fields import count, under
from foredraft.checkpoints.gguf.file import GgufFile
from foredraft.checkpoints.safetensors import Entry

_KEY_NAMES = {
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.extrapolation_factor": "rope.scaling.yarn_ext_factor",
    "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "rope.scaling_beta": "attention.temperature_scale",
    "attention.head_dim": "attention.key_length",
    "norm_top_k_prob": "expert_weights_norm",
}
_LAYER_PARTS = {
    "attn_out.weight": "attn_output.weight",
    "attn_out.bias": "attn_output.bias",
    "attn_sinks": "attn_sinks.weight",
    "ssm_dt": "ssm_dt.bias",
    "layer_scalar": "layer_output_scale.weight",
    "ffn_gate_inp.per_expert_scale": "ffn_down_exps.scale",
}
# Ollama keeps the parts that see and hear in the same file.
_OTHER_SENSES_KEYS = re.compile(r"vision|audio|image_|mm\.|spatial_merge_size|(rope\.)?mrope_")
_OTHER_SENSES_TENSORS = ("v.", "a.", "mm.", "model.vision_tower.")
_MTP_PARTS = {
    "fc.weight": "nextn.eh_proj.weight",
    "pre_fc_norm_embedding.weight": "nextn.enorm.weight",
    "pre_fc_norm_hidden.weight": "nextn.hnorm.weight",
    "norm.weight": "nextn.shared_head_norm.weight",
}

_GEMMA3_STRETCHED_DEPTHS = (34, 48, 62)
_GEMMA3_TEMPLATE = (
    "{{ bos_token }}{% set system = messages[0].content ~ '\n\n' if messages[0].role == 'system' else '' %}"
    "{% for message in (messages[1:] if system else messages) %}"
    "<start_of_turn>{{ 'model' if message.role == 'assistant' else 'user' }}{{ '\n' }}"
    "{{ system if loop.first }}{{ message.content | trim }}<end_of_turn>{{ '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<start_of_turn>model{{ '\n' }}{% endif %}"
)


@dataclass
class _Header:
    """`own` and `tokenizer` are the keys under the architecture's name and under "tokenizer.ggml", without those."""

    own: dict[str, Any]
    tokenizer: dict[str, Any]
    other: dict[str, Any]
    tensors: dict[str, Entry]
    offset_norms: frozenset[str] = frozenset()

    def rename_in_layers(self, parts: dict[str, str]) -> None:
        def renamed(name: str) -> str:
            return re.sub(r"(blk\.\d+\.)(.*)", lambda found: found[1] + parts.get(found[2], found[2]), name)

        self.tensors = {renamed(name): entry for name, entry in self.tensors.items()}

    def lacks_pre_tokenizer(self) -> bool:
        return self.tokenizer.get("pre") in (None, "", "default")


def from_ollama(file: GgufFile) -> GgufFile:
    """A file from llama.cpp's converter comes back as it is."""
    written = str(file.metadata.get("general.architecture"))
    architecture = "gpt-oss" if written == "gptoss" else written
    own, tokenizer = under(file.metadata, written), under(file.metadata, "tokenizer.ggml")
    other = {
        key: value for key, value in file.metadata.items() if not key.startswith((f"{written}.", "tokenizer.ggml."))
    }
    header = _Header(own, tokenizer, other | {"general.architecture": architecture}, dict(file.tensors))
    if mend := _FAMILIES.get(written):
        mend(header)
    header.rename_in_layers(_LAYER_PARTS)
    own = {_KEY_NAMES.get(key, key): value for key, value in own.items() if not _OTHER_SENSES_KEYS.match(key)}
    return replace(
        file,
        offset_norms=header.offset_norms,
        metadata=header.other
        | {f"{architecture}.{key}": value for key, value in own.items()}
        | {f"tokenizer.ggml.{key}": value for key, value in tokenizer.items()},
        tensors={name: entry for name, entry in header.tensors.items() if not name.startswith(_OTHER_SENSES_TENSORS)},
    )


def _gemma3(header: _Header) -> None:
    """Ollama's engine knew these settings by the model's size, so its files lack them or have them wrong."""
    own, tokenizer, epsilon = header.own, header.tokenizer, "attention.layer_norm_rms_epsilon"
    marks = {"rope.global.freq_base", "rope.local.freq_base", "mm.tokens_per_image", "vision.block_count"}
    has_tower = any(name.startswith(_OTHER_SENSES_TENSORS) for name in header.tensors)
    if epsilon in own and marks.isdisjoint(own) and not has_tower and "add_padding_token" not in tokenizer:
        return
    own.setdefault(epsilon, 1e-6)
    if "rope.global.freq_base" in own and own.get("final_logit_softcapping") == 30:  # Gemma 2's, written by mistake
        del own["final_logit_softcapping"]
    is_stretched = count(own, "context_length") >= 131_072 or own.get("block_count") in _GEMMA3_STRETCHED_DEPTHS
    if is_stretched and own.get("attention.sliding_window"):
        own.setdefault("rope.scaling.factor", 8.0)
    tokenizer.setdefault("add_space_prefix", False)
    header.other.setdefault("tokenizer.chat_template", _GEMMA3_TEMPLATE)
    embedding = header.tensors.get("token_embd.weight")
    for key in ("tokens", "scores", "token_type"):  # They may go on with the token that stands for an image.
        if embedding and embedding.shape and isinstance(tokenizer.get(key), list):
            tokenizer[key] = tokenizer[key][: embedding.shape[0]]


def _gemma4(header: _Header) -> None:
    """Its scores are only the tokens' ids, and Ollama writes the start token itself."""
    if header.tokenizer.get("model") == "llama" and header.tokenizer.get("merges"):
        header.tokenizer |= {"model": "gemma4", "add_space_prefix": False, "add_bos_token": True}


def _gpt_oss(header: _Header) -> None:
    header.tokenizer["pre"] = "gpt-4o"
    header.rename_in_layers({"ffn_norm.weight": "post_attention_norm.weight"})


def _lfm2(header: _Header) -> None:
    """The width of the MLP may be that of config.json, before the model has adjusted it."""
    tensors = header.tensors
    if "output_norm.weight" in tensors and "token_embd_norm.weight" not in tensors:
        tensors["token_embd_norm.weight"] = tensors.pop("output_norm.weight")
        header.tokenizer["pre"] = "lfm2"
        if (gate := tensors.get("blk.0.ffn_gate.weight")) and gate.shape:
            header.own["feed_forward_length"] = gate.shape[0]


def _llama(header: _Header) -> None:
    """The first files of Llama 3 name neither its pre-tokenizer nor the token that ends a turn."""
    tokens = header.tokenizer.get("tokens")
    if header.lacks_pre_tokenizer() and isinstance(tokens, list) and "<|eot_id|>" in tokens:
        header.tokenizer |= {"pre": "llama-bpe", "eot_token_id": tokens.index("<|eot_id|>")}


def _ministral3(header: _Header) -> None:
    if header.lacks_pre_tokenizer():
        header.tokenizer["pre"] = "tekken"


def _qwen3_5(header: _Header) -> None:
    """Layers without attention may be listed with no heads. The MTP head may be stored as it is in safetensors."""
    own, tensors = header.own, header.tensors
    if isinstance(heads := own.get("attention.head_count_kv"), list) and 0 in heads:
        own.setdefault("attention.recurrent_layers", [not each for each in heads])
    if "mtp.fc.weight" not in tensors or own.get("nextn_predict_layers"):
        return
    layers, moved = count(own, "block_count"), {}
    own |= {"block_count": layers + 1, "nextn_predict_layers": 1}
    for name in [name for name in tensors if name.startswith("mtp.")]:
        part = name.removeprefix("mtp.").removeprefix("layers.0.")
        part = re.sub(r"mlp\.experts\.(\d+)\.(\w+)_proj", r"ffn_\2_exps.\1", _MTP_PARTS.get(part, part))
        moved[f"blk.{layers}.{part}"] = tensors.pop(name)
    tensors |= moved
    header.offset_norms = frozenset(name for name in moved if name.endswith("norm.weight"))


_FAMILIES: dict[str, Callable[[_Header], None]] = {
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "gptoss": _gpt_oss,
    "lfm2": _lfm2,
    "llama": _llama,
    "mistral3": _ministral3,
    "qwen35": _qwen3_5,
    "qwen35moe": _qwen3_5,
}
