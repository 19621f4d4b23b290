"""Writes a block drafter in the published layout, with what foredraft adds kept where other engines ignore it."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from foredraft.model.block_config import ARCHITECTURE, FORMAT, OWN_SECTION
from foredraft.model.checkpoint import pack
from foredraft.model.config import Json, ModelConfig
from foredraft.model.files import CONFIG, SHORTLIST, WEIGHTS
from foredraft.model.identity import Identity
from foredraft.train.files import write_bytes, write_json, write_tensors

_ROPE_THETA = 1e5
_FEWEST_HEADS = 12


def new_config(target: ModelConfig, layers: int, mlp_size: int | None) -> Json:
    """All but the block's size and the mask token.

    Heads are a mask's only view of the text, so there are many, each with keys and values of its own. An early tap
    says which token is where, and the late ones what the target expects.
    """
    last, heads = target.layers - 1, max(_FEWEST_HEADS, target.heads)
    taps = sorted({min(1, last), last // 2, last * 4 // 5, last})
    return {
        "architectures": [ARCHITECTURE],
        "model_type": "qwen3",
        "num_target_layers": target.layers,
        "dflash_config": {"mask_token_id": 0, "target_layer_ids": taps},
        "vocab_size": target.vocab_size,
        "hidden_size": target.hidden_size,
        "intermediate_size": mlp_size or -(-target.hidden_size // 48) * 64,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": heads,
        "head_dim": target.head_dim,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "rope_theta": _ROPE_THETA,
        "rope_scaling": None,
        "attention_bias": False,
        "layer_types": ["full_attention"] * layers,
        "sliding_window": None,
        "use_sliding_window": False,
        "max_position_embeddings": target.max_positions,
        "tie_word_embeddings": False,
    }


def write_checkpoint(
    folder: Path,
    config: Json,
    tensors: Mapping[str, torch.Tensor],
    *,
    target: Identity,
    training: Json,
    shortlist: Sequence[int],
    prefix_base: float,
    bits: int,
) -> None:
    """config.json goes last, so that a folder which has one is whole."""
    stored: dict[str, torch.Tensor] = {}
    for name, tensor in tensors.items():
        stored |= pack(name, tensor.detach()) if bits == 8 and tensor.ndim == 2 else {name: tensor.bfloat16()}
    write_tensors(folder / WEIGHTS, stored, {"format": "pt"})
    write_bytes(folder / SHORTLIST, json.dumps({"tokens": sorted(shortlist)}, separators=(",", ":")).encode() + b"\n")

    marks = {"training_mode": "vp_drafter", "prefix_weight_base": prefix_base}
    dflash: dict[str, Any] = {key: value for key, value in config.get("dflash_config", {}).items() if key not in marks}
    written = {key: value for key, value in config.items() if key not in ("auto_map", "torch_dtype")} | {
        "dtype": "bfloat16",
        "dflash_config": dflash | marks if prefix_base else dflash,
        OWN_SECTION: {"format": FORMAT, "bits": bits, "target": asdict(target), "training": training},
    }
    write_json(folder / CONFIG, written)
