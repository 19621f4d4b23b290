"""A family that the package does not know runs once its one file is registered. This is that file, and its tests.

Mixtral is the example: Mistral's layers with experts, under names that no bundled family has.
"""

from dataclasses import replace

import numpy as np
import pytest
from engines import greedy, outcome, refusal
from logits import FP16_CACHE, FP32_CACHE, TOKENS, ours, theirs
from tiny import save_tiny_model
from torch import float32

from foredraft import LLM
from foredraft.models.config import read_mlp, read_model, read_moe
from foredraft.models.families import FAMILIES, mistral
from foredraft.models.family import Family
from foredraft.models.names import TensorNames
from foredraft.ops.cpu.backend import CpuBackend
from foredraft.ops.reference.backend import ReferenceBackend

NAMES = TensorNames(
    router="block_sparse_moe.gate",
    expert_gate="block_sparse_moe.experts.w1",
    expert_up="block_sparse_moe.experts.w3",
    expert_down="block_sparse_moe.experts.w2",
)


def read_layer(config, index):
    return replace(mistral.read_layer(config, index), ffn=read_moe(config, read_mlp(config)))


MIXTRAL = Family(
    title="Mixtral",
    class_name="MixtralForCausalLM",
    defaults={},
    read=lambda config: replace(read_model(config, read_layer), names=NAMES),
)


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"), "mixtral")


@pytest.fixture
def registered(monkeypatch):
    monkeypatch.setitem(FAMILIES, "mixtral", MIXTRAL)


def test_it_is_refused_until_it_is_registered(mixtral):
    assert "mixtral" in refusal(mixtral)


def test_its_logits_agree_with_transformers(mixtral, registered, instruction_set):
    expected = theirs(mixtral, TOKENS)
    assert expected.std() > 10 * FP16_CACHE
    assert np.abs(ours(mixtral, TOKENS, ReferenceBackend(float32)) - expected).max() < FP32_CACHE
    assert np.abs(ours(mixtral, TOKENS, CpuBackend(2, instruction_set)) - expected).max() < FP16_CACHE


def test_it_is_quantised_and_drafts_for_itself(mixtral, registered):
    [plain] = LLM(mixtral, method="plain", quantize="int8").generate("Hello", greedy(30))
    [drafted] = LLM(mixtral, method="tree", draft=mixtral, draft_tokens=3, quantize="int8").generate(
        "Hello", greedy(30)
    )
    assert outcome(drafted) == outcome(plain)
    assert drafted.stats.accepted > 15
