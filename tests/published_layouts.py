"""Tiny models in the layouts of published checkpoints, where those differ from what transformers saves."""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tiny import save_random_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

_SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
# For each text model, the multimodal model around it and the smallest part that sees images.
WRAPPERS = {
    "gemma3_text": ("gemma3", _SIZES | {"image_size": 16, "patch_size": 4}),
    "gemma4_text": ("gemma4", _SIZES | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 8}),
    "gemma4_unified_text": ("gemma4_unified", None),
    "ministral3": ("mistral3", _SIZES | {"model_type": "pixtral", "image_size": 16, "patch_size": 4}),
    "muse_glimmer_text": ("muse_glimmer", _SIZES | {"pos_emb_height": 2, "pos_emb_width": 2}),
    "lfm2": ("lfm2_vl", _SIZES | {"model_type": "siglip2_vision_model"}),
    "qwen2": ("qwen2_5_vl", _QWEN_VISION),
    "qwen3": ("qwen3_vl", _QWEN_VISION | {"deepstack_visual_indexes": [0]}),
    "qwen3_5_text": ("qwen3_5", _QWEN_VISION),
    "qwen3_5_moe_text": ("qwen3_5_moe", _QWEN_VISION),
}
_MROPE_SECTIONS = {"qwen2_5_vl": [2, 3, 3], "qwen3_vl": [6, 5, 5]}


def save_multimodal(folder, original) -> Path:
    """transformers saves a multimodal model whose language model is `original`."""
    text = AutoModelForCausalLM.from_pretrained(original)
    model_type, vision = WRAPPERS[text.config.model_type]
    fields = text.config.to_dict() | {"architectures": None}
    if model_type in _MROPE_SECTIONS:
        fields["rope_parameters"]["mrope_section"] = _MROPE_SECTIONS[model_type]
        del fields["model_type"]
    config = AutoConfig.for_model(
        model_type,
        text_config=fields,
        **{"out_hidden_size": 64, "projector_hidden_size": 16} if model_type in ("muse_glimmer", "lfm2_vl") else {},
        vision_config=vision,
        tie_word_embeddings=False,
    )
    save_random_model(folder, config, AutoModelForImageTextToText)
    whole = AutoModelForImageTextToText.from_pretrained(folder)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.lm_head.load_state_dict(text.lm_head.state_dict())
    whole.save_pretrained(folder)
    return Path(folder)


def save_with_stacked_experts(folder, original) -> Path:
    """With one tensor for all the experts of a layer, as transformers holds them in memory."""
    folder = Path(shutil.copytree(original, folder))
    tensors = AutoModelForCausalLM.from_pretrained(original).state_dict()
    assert any(name.endswith("experts.gate_up_proj") for name in tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def save_in_mxfp4(folder, original) -> Path:
    """A gpt-oss with random experts in MXFP4. Those of `original` become what transformers unpacks from them."""
    folder, generator = Path(shutil.copytree(original, folder)), torch.Generator().manual_seed(0)
    floats = load_file(original / "model.safetensors")
    packed = dict(floats)
    for name in [name for name in floats if name.endswith(("gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = packed.pop(name).shape
        shape = (experts, outputs, inputs // 32)
        blocks = packed[f"{name}_blocks"] = torch.randint(256, (*shape, 16), generator=generator, dtype=torch.uint8)
        scales = packed[f"{name}_scales"] = torch.randint(121, 124, shape, generator=generator, dtype=torch.uint8)
        floats[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).contiguous()
    for place, tensors in ((original, floats), (folder, packed)):
        save_file(tensors, place / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": {"quant_method": "mxfp4"}}
    (folder / "config.json").write_text(json.dumps(config))
    return folder
