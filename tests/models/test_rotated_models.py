"""Whole models that are wide enough for the CPU's own weight types, and the KV cache that they get by default."""

import numpy as np
import pytest
from engines import engine_of, greedy
from gguf_files import save_tiny_gguf
from tiny import save_tiny_model

from foredraft import LLM
from foredraft.checkpoints import packed
from foredraft.models import loaders
from foredraft.models.source import ModelSource
from foredraft.ops.cpu.backend import CpuBackend
from foredraft.ops.cpu.matrix import PackedMatrix
from foredraft.ops.dtype import DType
from foredraft.ops.rows import Rows
from foredraft.runtime.config import RuntimeConfig
from foredraft.runtime.footprint import Planned
from foredraft.runtime.identity import identify

WIDE = {"hidden_size": 256, "intermediate_size": 256}
FAMILIES = {"llama": {"tie_word_embeddings": True}, "qwen2": {}, "qwen3_moe": {"moe_intermediate_size": 256}}


@pytest.fixture(scope="module", params=FAMILIES)
def model(request, tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("wide"), request.param, **WIDE, **FAMILIES[request.param])


def decoder(model, quantize):
    return Planned(ModelSource(model), CpuBackend(1), quantize).decoder(3)


def logits(decoder):
    rows = Rows(outputs=list(range(40)))
    rows.add_sequence([0, 1, 2], list(range(60, 100)))
    return decoder.run(rows)


@pytest.mark.parametrize(("quantize", "margin"), [("int8", 1.5), ("int4", 1.2)])
def test_logits_stray_about_as_far_as_with_a_scale_for_each_32(model, quantize, margin, monkeypatch):
    """Random weights have no outliers, so the transform gains nothing here, and int8's one scale costs a little."""
    exact, rotated = logits(decoder(model, None)), logits(decoder(model, quantize))
    monkeypatch.setattr(loaders, "CpuBackend", type(None))
    errors = [np.median(np.abs(each - exact)) for each in (rotated, logits(decoder(model, quantize)))]
    assert 0 < errors[0] < margin * errors[1]
    assert errors[0] != errors[1]


def test_only_matrices_of_whole_blocks_are_rotated(tmp_path):
    weights = decoder(save_tiny_model(tmp_path, hidden_size=256, intermediate_size=320), "int4").weights
    ffn = weights.layers[0].ffn
    assert [each.dtype for each in (ffn.gate_up, ffn.down, weights.head)] == [DType.Q4_H, DType.Q4_0, DType.Q8_H]


def test_a_second_start_maps_the_same_weights_and_factors(model, tmp_path, monkeypatch):
    monkeypatch.setenv("FOREDRAFT_CACHE", str(tmp_path))
    monkeypatch.setattr(packed, "_FEWEST_PARAMETERS", 0)
    first = logits(decoder(model, "int4"))
    monkeypatch.delattr(PackedMatrix, "load")
    monkeypatch.delattr(PackedMatrix, "balance")
    assert np.array_equal(logits(decoder(model, "int4")), first)


@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_drafts_keep_the_text(model, quantize):
    plain, drafted = (
        LLM(model, quantize=quantize, **settings).generate("Once upon a time", greedy(40, logprobs=1))[0]
        for settings in ({"method": "plain"}, {"method": "tree", "draft": model, "draft_tokens": 4})
    )
    assert drafted.stats.accepted > 5
    assert drafted.logprobs == plain.logprobs


@pytest.mark.parametrize(
    ("family", "settings", "expected"),
    [
        ("llama", {}, "fp16"),
        ("llama", {"quantize": "int4"}, "int8"),
        ("llama", {"quantize": "int4", "kv_cache_dtype": "fp16"}, "fp16"),
        ("qwen2", {"quantize": "int8"}, "fp16"),
        ("Q8_0", {}, "int8"),
        ("F16", {}, "fp16"),
    ],
)
def test_a_quantised_model_without_biased_keys_gets_a_cache_of_8_bits(tmp_path, family, settings, expected):
    model = save_tiny_model(tmp_path, family) if family.islower() else save_tiny_gguf(tmp_path, kind=family)
    with LLM(model, method="plain", **settings) as llm:
        assert engine_of(llm).target.backend.kv_cache_dtype == expected
    assert identify(RuntimeConfig(model=model, **settings), None, "cpu")["kv_cache_dtype"] == expected
