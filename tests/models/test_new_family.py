"""A family that the package does not know runs once its one file is registered. This is that file, and its tests.

Gemma 3 uses the parts of a spec that no bundled family does: post-norms, GELU, a norm offset and two kinds of RoPE.
"""

from dataclasses import replace

import numpy as np
import pytest
from engines import greedy, outcome, refusal
from logits import FP16_CACHE, FP32_CACHE, TOKENS, ours, theirs
from tiny import save_tiny_model
from torch import float32

from foredraft import LLM
from foredraft.checkpoints.fields import positive
from foredraft.models.config import per_layer, read_attention, read_mlp, read_model, read_window
from foredraft.models.families import FAMILIES
from foredraft.models.family import Family
from foredraft.models.names import TensorNames
from foredraft.models.spec import LayerSpec
from foredraft.ops.cpu.backend import CpuBackend
from foredraft.ops.reference.backend import ReferenceBackend

NAMES = TensorNames(
    post_attention_norm="post_attention_layernorm",
    mlp_norm="pre_feedforward_layernorm",
    post_mlp_norm="post_feedforward_layernorm",
)


def read_layer(config, index):
    rope = config["rope_parameters"][per_layer(config, "layer_types", index)]
    attention = replace(
        read_attention(config | {"rope_parameters": rope}),
        scale=positive(config, "query_pre_attn_scalar") ** -0.5,
        window=read_window(config, index, slides=False),
        qk_norm=True,
    )
    ffn = read_mlp(config | {"hidden_act": config["hidden_activation"]})
    return LayerSpec(mixer=attention, ffn=ffn, post_norms=True)


def read(config):
    spec = read_model(config, read_layer)
    return replace(spec, names=NAMES, norm_offset=1.0, embedding_scale=spec.hidden_size**0.5)


GEMMA3 = Family(class_name="Gemma3ForCausalLM", defaults={"tie_word_embeddings": True}, read=read)


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    settings = {"head_dim": 24, "query_pre_attn_scalar": 90, "layer_types": ["sliding_attention", "full_attention"]}
    return save_tiny_model(tmp_path_factory.mktemp("gemma"), "gemma3_text", sliding_window=128, **settings)


@pytest.fixture
def registered(monkeypatch):
    monkeypatch.setitem(FAMILIES, "gemma3_text", GEMMA3)


def test_it_is_refused_until_it_is_registered(gemma):
    assert "gemma3_text" in refusal(gemma)


def test_its_logits_agree_with_transformers(gemma, registered, instruction_set):
    expected = theirs(gemma, TOKENS)
    assert expected.std() > 10 * FP16_CACHE
    assert np.abs(ours(gemma, TOKENS, ReferenceBackend(float32)) - expected).max() < FP32_CACHE
    assert np.abs(ours(gemma, TOKENS, CpuBackend(2, instruction_set)) - expected).max() < FP16_CACHE


def test_it_is_quantised_and_drafts_for_itself(gemma, registered):
    [plain] = LLM(gemma, method="plain", quantize="int8").generate("Hello", greedy(30))
    [drafted] = LLM(gemma, method="tree", draft=gemma, draft_tokens=3, quantize="int8").generate("Hello", greedy(30))
    assert outcome(drafted) == outcome(plain)
    assert drafted.stats.accepted > 15
