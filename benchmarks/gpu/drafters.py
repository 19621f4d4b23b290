"""Trained drafters of their papers' shapes for a Qwen3 target. Their weights are random, so only their cost counts."""

import json
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from gguf import GGMLQuantizationType
from ml_dtypes import bfloat16
from safetensors.numpy import save_file

from benchmarks.random_gguf import Model, Shapes, draw_blocks, pool

BLOCK_SIZE = 16
_MASK_TOKEN = 5
_DFLASH_LAYERS, _FLEXDRAFT_LAYERS, _FLEXDRAFT_RANK, _EAGLE_VOCABULARY = 5, 10, 512, 32_000

_QK_NORMS = {"attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm"}
_QKV = {"attn_q": "self_attn.q_proj", "attn_k": "self_attn.k_proj", "attn_v": "self_attn.v_proj"}
_OUTPUT = {"attn_output": "self_attn.o_proj"}
_MLP_AND_NORMS = {
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
}


@dataclass(frozen=True)
class RandomDrafter:
    config: dict[str, object]
    shapes: Shapes

    @property
    def nbytes(self) -> int:
        return 2 * sum(map(math.prod, self.shapes.values()))

    def write(self, folder: Path) -> None:
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(self.config))
        save_file({name: _tensor(name, shape) for name, shape in self.shapes.items()}, folder / "model.safetensors")


def dflash(target: Model) -> RandomDrafter:
    hidden, depth = target.hidden, len(target.layers)
    read = sorted({1 + (depth - 3) * index // (_DFLASH_LAYERS - 1) for index in range(_DFLASH_LAYERS)})
    own = {"dflash_config": {"mask_token_id": _MASK_TOKEN, "target_layer_ids": read}}
    shapes = _layers(target, _DFLASH_LAYERS, _QKV | _QK_NORMS | _OUTPUT | _MLP_AND_NORMS)
    shapes |= {"fc.weight": (hidden, len(read) * hidden), "hidden_norm.weight": (hidden,), "norm.weight": (hidden,)}
    return RandomDrafter(_block_config(target, _DFLASH_LAYERS) | own, shapes)


def flexdraft(target: Model) -> RandomDrafter:
    hidden, depth = target.hidden, len(target.layers)
    tuned = min(_FLEXDRAFT_LAYERS, depth // 2)
    own = {
        "mask_token_id": _MASK_TOKEN,
        "target_layer_ids": list(range(depth - tuned, depth)),
        "enable_anchor_bias_logits": True,
        "anchor_bias_rank": _FLEXDRAFT_RANK,
    }
    shapes = _layers(target, tuned, _QKV | _QK_NORMS | _OUTPUT) | {
        "norm.weight": (hidden,),
        "mask_embedding": (hidden,),
        "anchor_bias_mlp.0.weight": (_FLEXDRAFT_RANK, 2 * hidden),
        "anchor_bias_mlp.0.bias": (_FLEXDRAFT_RANK,),
        "anchor_bias_mlp.2.weight": (target.vocabulary, _FLEXDRAFT_RANK),
        "anchor_bias_mlp.2.bias": (target.vocabulary,),
    }
    return RandomDrafter(_block_config(target, tuned) | {"flexdraft_config": own}, shapes)


def eagle3(target: Model) -> RandomDrafter:
    """Its one layer attends from a token's embedding and a hidden state side by side."""
    hidden, vocabulary = target.hidden, min(_EAGLE_VOCABULARY, target.vocabulary // 2)
    own = {"model_type": "llama", "architectures": ["Eagle3LlamaForCausalLM"], "draft_vocab_size": vocabulary}
    shapes = {name: (outputs, 2 * hidden) for name, (outputs, _) in _layer(target, "midlayer", _QKV).items()}
    shapes |= _layer(target, "midlayer", _OUTPUT | _MLP_AND_NORMS) | {
        "midlayer.hidden_norm.weight": (hidden,),
        "norm.weight": (hidden,),
        "fc.weight": (hidden, 3 * hidden),
        "lm_head.weight": (vocabulary, hidden),
        "d2t": (vocabulary,),
    }
    return RandomDrafter(_config(target, layers=1) | own, shapes)


def _config(target: Model, layers: int) -> dict[str, object]:
    return {
        "model_type": "qwen3",
        "num_hidden_layers": layers,
        "hidden_size": target.hidden,
        "vocab_size": target.vocabulary,
        "intermediate_size": target.metadata["feed_forward_length"],
        "num_attention_heads": target.metadata["attention.head_count"],
        "num_key_value_heads": target.metadata["attention.head_count_kv"],
        "head_dim": target.metadata["attention.key_length"],
        "rope_theta": target.metadata["rope.freq_base"],
        "rms_norm_eps": 1e-6,
        "max_position_embeddings": 32_768,
    }


def _block_config(target: Model, layers: int) -> dict[str, object]:
    own = {"architectures": ["DFlashDraftModel"], "block_size": BLOCK_SIZE, "num_target_layers": len(target.layers)}
    return _config(target, layers) | own


def _layer(target: Model, prefix: str, names: dict[str, str]) -> Shapes:
    """These parts of one of the target's layers. `names` maps llama.cpp's names to those of transformers."""
    return {f"{prefix}.{name}.weight": target.layers[0][part] for part, name in names.items()}


def _layers(target: Model, count: int, names: dict[str, str]) -> Shapes:
    return {name: shape for index in range(count) for name, shape in _layer(target, f"layers.{index}", names).items()}


def _tensor(name: str, shape: tuple[int, ...]) -> np.ndarray:
    if name == "d2t":  # These offsets say that the drafter's tokens are the first of the target's.
        return np.zeros(shape, np.int64)
    if len(shape) == 1:
        return np.ones(shape, bfloat16)
    blocks = pool(GGMLQuantizationType.BF16, 1 / math.sqrt(shape[1]))
    return blocks.take(draw_blocks(name, shape), axis=0).view(bfloat16).reshape(shape)
