"""The drafters that come with a family: Qwen3.5's MTP head, and Gemma 4's assistant."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tiny import VOCAB_SIZE, save_random_model, save_tiny_model, tiny_config
from transformers import AutoConfig


def add_mtp_head(target) -> Path:
    """transformers has no such head, so its layer is taken from another random model with one layer of attention."""
    target = Path(target)
    config = json.loads((target / "config.json").read_text())
    sizes = {name: config[name] for name in ("vocab_size", "hidden_size")}
    one_layer = {"num_hidden_layers": 1, "layer_types": ["full_attention"], **sizes}
    donor = load_file(
        save_tiny_model(target / "donor", config["model_type"], seed=1, **one_layer) / "model.safetensors"
    )
    head = {name.replace("model.", "mtp."): donor[name] for name in donor if name.startswith(("model.l", "model.n"))}
    generator, hidden = torch.Generator().manual_seed(2), config["hidden_size"]
    head["mtp.fc.weight"] = torch.randn(hidden, 2 * hidden, generator=generator) / hidden**0.5
    for part in ("embedding", "hidden"):
        head[f"mtp.pre_fc_norm_{part}.weight"] = 0.2 * torch.randn(hidden, generator=generator)
    save_file(load_file(target / "model.safetensors") | head, target / "model.safetensors", {"format": "pt"})
    (target / "config.json").write_text(json.dumps(config | {"mtp_num_hidden_layers": 1}))
    return target


def save_assistant(folder, target, *, clusters=7, chosen=7, vocab_size=VOCAB_SIZE) -> Path:
    """With `clusters=None` it has an ordinary head."""
    theirs = json.loads((Path(target) / "config.json").read_text())
    full_kv_heads = theirs["per_layer_config"]["1"].get("num_key_value_heads")
    text = tiny_config(
        "gemma4_text",
        vocab_size=vocab_size,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        layer_types=["sliding_attention", "full_attention"],
        num_kv_shared_layers=2,
        use_double_wide_mlp=False,
        hidden_size_per_layer_input=0,
        vocab_size_per_layer_input=0,
        attention_k_eq_v=bool(full_kv_heads),
        num_global_key_value_heads=full_kv_heads,
    )
    head = {"use_ordered_embeddings": True, "num_centroids": clusters, "centroid_intermediate_top_k": chosen}
    config = AutoConfig.for_model(
        "gemma4_assistant", text_config=text, backbone_hidden_size=theirs["hidden_size"], **head if clusters else {}
    )
    path = save_random_model(folder, config, seed=3) / "model.safetensors"
    if clusters:
        ordering = torch.randperm(vocab_size, generator=torch.Generator().manual_seed(4))
        save_file(load_file(path) | {"masked_embedding.token_ordering": ordering}, path, {"format": "pt"})
    return Path(folder)
