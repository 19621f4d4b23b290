"""Files from llama.cpp's converter, rewritten as Ollama's converter lays them out, against transformers."""

import itertools
import re

import gguf
import numpy as np
import pytest
from gguf_files import write
from logits import assert_agree
from own_drafters import add_mtp_head, assert_drafts_like, mtp_logits, unquantise_drafters
from tiny import save_tiny_model

from foredraft.checkpoints.gguf.file import read_gguf

TOWER = {"v.blk.0.attn_q.weight": np.ones((4, 4), np.float16), "mm.norm.weight": np.ones(4, np.float32)}
_GEMMA3 = {"query_pre_attn_scalar": 32, "num_hidden_layers": 6, "layer_types": None, "final_logit_softcapping": None}


def gemma3(factor):
    rope = {"full_attention": {"rope_type": "linear", "rope_theta": 1e6, "factor": factor}}
    return _GEMMA3 | {"rope_parameters": rope | {"sliding_attention": {"rope_type": "default", "rope_theta": 1e4}}}


def rewritten(path, keys, names, change=lambda tensors: tensors):
    """`keys` lack the architecture's prefix, and `names` has replacements within the tensors' names."""
    metadata = {key: value for key, value in read_gguf(path).metadata.items() if not key.startswith("GGUF.")}
    ours = metadata["general.architecture"]
    theirs = ours.replace("gpt-oss", "gptoss")
    metadata |= {f"{ours}.{key}": value for key, value in keys.items()} | {"general.architecture": theirs}
    tensors = {tensor.name: np.array(tensor.data) for tensor in gguf.GGUFReader(path).tensors}
    for old, new in names.items():
        assert any(old in name for name in tensors)
        tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}
    metadata = {key.replace(ours, theirs): value for key, value in metadata.items()}
    return write(path.with_name("blob"), metadata, change(tensors) | TOWER)


def without(*keys):
    return dict.fromkeys(keys)


NO_ROPE = without("rope.freq_base", "rope.freq_base_swa", "rope.scaling.type", "rope.scaling.factor")
CASES = {
    "Gemma 3 1B": (
        ("gemma3_text", gemma3(1.0)),
        NO_ROPE | {"rope.global.freq_base": 1e6, "rope.local.freq_base": 1e4, "final_logit_softcapping": 30.0},
        {},
    ),
    "Gemma 3 4B": (
        ("gemma3_text", gemma3(8.0) | {"max_position_embeddings": 131_072}),
        NO_ROPE | without("attention.layer_norm_rms_epsilon") | {"mm.tokens_per_image": 256},
        {},
    ),
    "Gemma 4": (
        ("gemma4_moe", {}),
        {"vision.block_count": 1, "audio.block_count": 1},
        {"ffn_down_exps.scale": "ffn_gate_inp.per_expert_scale", "layer_output_scale.weight": "layer_scalar"},
    ),
    "gpt-oss": (
        ("gpt_oss", {}),
        without("rope.scaling.type", "expert_feed_forward_length"),
        {"attn_output": "attn_out", "attn_sinks.weight": "attn_sinks", "post_attention_norm": "ffn_norm"},
    ),
    "Ministral": (
        ("ministral3", {}),
        without("rope.scaling.yarn_log_multiplier", "attention.temperature_scale")
        | {"rope.scaling.mscale": 1.0, "rope.scaling.mscale_all_dim": 1.0, "rope.scaling_beta": 0.3},
        {},
    ),
    "LFM2": (("lfm2", {}), {"feed_forward_length": 112}, {"token_embd_norm": "output_norm"}),
}


@pytest.mark.parametrize(("model", "keys", "names"), CASES.values(), ids=CASES)
def test_each_family(convert, tmp_path, model, keys, names):
    original = save_tiny_model(tmp_path / "model", model[0], **model[1])
    assert_agree(rewritten(convert(original), keys, names), original)


def fused(tensors):
    """The queries, keys and values follow one another, and the experts' gate and up projections alternate."""
    for block, kind in itertools.product(("blk.0", "blk.1"), ("weight", "bias")):
        tensors[f"{block}.attn_qkv.{kind}"] = np.concatenate([tensors.pop(f"{block}.attn_{x}.{kind}") for x in "qkv"])
        pairs = np.stack([tensors.pop(f"{block}.ffn_{part}_exps.{kind}") for part in ("gate", "up")], 2)
        tensors[f"{block}.ffn_gate_up_exps.{kind}"] = pairs.reshape(len(pairs), -1, *pairs.shape[3:])
    return tensors


def test_gpt_oss_with_fused_tensors(convert, tmp_path):
    original = save_tiny_model(tmp_path / "model", "gpt_oss")
    assert_agree(rewritten(convert(original), *CASES["gpt-oss"][1:], fused), original)


def with_the_head_as_it_was_saved(tensors):
    own = {"eh_proj": "fc", "enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden", "shared_head_norm": "norm"}
    for name in [name for name in tensors if name.startswith("blk.3.")]:
        tensor, part = tensors.pop(name) - name.endswith("norm.weight"), name.removeprefix("blk.3.")
        if part.startswith("nextn."):
            tensors[f"mtp.{own[part.split('.')[1]]}.weight"] = tensor
        elif found := re.fullmatch(r"ffn_(\w+)_exps.weight", part):
            tensors |= {f"mtp.layers.0.mlp.experts.{n}.{found[1]}_proj.weight": one for n, one in enumerate(tensor)}
        else:
            tensors[f"mtp.layers.0.{part}"] = tensor
    return tensors


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_5_moe_text"])
def test_qwen3_5_and_its_mtp_head(convert, tmp_path, monkeypatch, family):
    unquantise_drafters(monkeypatch)
    original = add_mtp_head(save_tiny_model(tmp_path / "model", family))
    keys = {"block_count": 3, "attention.head_count_kv": [0, 2, 0], "rope.mrope_interleaved": True}
    keys |= {"ssm.v_head_reordered": True} | without("nextn_predict_layers", "attention.recurrent_layers")
    path = rewritten(convert(original), keys, {"ssm_dt.bias": "ssm_dt"}, with_the_head_as_it_was_saved)
    assert_agree(path, original)
    assert_drafts_like(mtp_logits(original), path)
