"""Whole models in AWQ, GPTQ, compressed-tensors and FP8."""

import json
import shutil

import logits
import numpy as np
import pytest
from blocks_of_weights import dequantise
from engines import greedy, outcome
from fake_hub import NAME
from own_drafters import add_mtp_head
from published_layouts import save_multimodal, save_with_stacked_experts
from quantized_files import NOT_QUANTIZED, WIDE, Compressed, Fp8, Words, change_config, save_quantized
from tiny import save_tiny_model

from foredraft import LLM, ForedraftError
from foredraft.checkpoints import packed
from foredraft.drafters.loading.identity import identify
from foredraft.models.source import ModelSource
from foredraft.models.views import with_views
from foredraft.models.weights import load_weights, tensor_shapes
from foredraft.ops.cpu.backend import CpuBackend
from foredraft.ops.cpu.matrix import PackedMatrix
from foredraft.ops.dtype import DType

PACKERS = {
    "awq": Words("awq"),
    "gptq": Words("gptq", sym=True),
    "w4a16": Compressed("pack-quantized", num_bits=4, group_size=32, symmetric=False),
    "w8a8": Compressed("int-quantized", "W8A8"),
    "mxfp4": Compressed("mxfp4-pack-quantized", "MXFP4A16"),
    "fp8": Fp8((32, 128)),
}
EXPERTS = WIDE | {"moe_intermediate_size": 128, "num_experts": 4}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("original"), "qwen2", **WIDE)


def loaded(model, quantize=None):
    source = ModelSource(model)
    return load_weights(source.config, source.weights(), CpuBackend(1), quantize=quantize)


def assert_runs_as_rounded(folder, original, packer, **options):
    model = save_quantized(folder / "model", original, packer, rounded=folder / "rounded", **options)
    logits.assert_agree(model, folder / "rounded", quantised=True)
    return model


@pytest.mark.parametrize(
    ("format", "dtype"),
    [*zip(PACKERS, [DType.Q4_Z, DType.Q4_0, DType.Q5_0, DType.Q8_0, DType.MXFP4, DType.FP8], strict=True)],
)
def test_a_dense_model(original, tmp_path, caplog, format, dtype):
    layer = loaded(assert_runs_as_rounded(tmp_path, original, PACKERS[format])).layers[0]
    assert [matrix.dtype for matrix in (*layer.attention.qkv, layer.ffn.gate_up, layer.ffn.down)] == 3 * [dtype]
    assert not [record for record in caplog.records if record.name == "foredraft"]


@pytest.mark.parametrize(
    ("family", "sizes", "format"),
    [
        ("qwen3_moe", EXPERTS, "awq"),
        ("qwen3_moe", EXPERTS, "gptq"),
        ("qwen3_moe", EXPERTS, "fp8"),
        ("granitemoe", WIDE, "fp8"),
    ],
)
def test_experts(tmp_path, family, sizes, format):
    assert_runs_as_rounded(tmp_path, save_tiny_model(tmp_path / "original", family, **sizes), PACKERS[format])


@pytest.mark.parametrize(
    ("family", "format"), [("phi3", "awq"), ("phi3", "fp8"), ("qwen3_5_text", "w4a16"), ("qwen3_5_moe_text", "w8a8")]
)
def test_fused_projections(tmp_path, family, format):
    """The kernels' 8-bit inputs alone move the logits of these tiny models, so the blocks themselves are compared."""
    original = save_tiny_model(tmp_path / "original", family, num_attention_heads=8, **EXPERTS)
    model = save_quantized(tmp_path / "model", original, PACKERS[format], rounded=tmp_path / "rounded")
    source = ModelSource(model)
    ours, rounded = (with_views(each.weights(), source.config) for each in (source, ModelSource(tmp_path / "rounded")))
    for name, shape in tensor_shapes(source.config).items():
        stored = np.concatenate([rows for _, rows in ours.read_chunks(name, shape, stored=True)])
        weights = dequantise(ours.storage(name), stored) if ours.storage(name).quantized else stored
        assert np.array_equal(weights, rounded.read(name, shape)), name


def test_stacked_experts(tmp_path):
    original = save_tiny_model(tmp_path / "original", "qwen3_moe", **EXPERTS)
    model = assert_runs_as_rounded(tmp_path, save_with_stacked_experts(tmp_path / "stacked", original), PACKERS["fp8"])
    assert loaded(model).layers[1].ffn.experts.gate_up.dtype is DType.FP8


def test_layers_and_experts_that_were_left_as_floats(tmp_path):
    original = save_tiny_model(tmp_path / "original", "qwen3_moe", **EXPERTS)
    skip = rf"{NOT_QUANTIZED}|.*(v_proj|0\.mlp\.up_proj|experts\.2\.down_proj)"
    dense, sparse = loaded(assert_runs_as_rounded(tmp_path, original, PACKERS["awq"], skip=skip)).layers
    assert [matrix.dtype for matrix in (*dense.attention.qkv, dense.ffn.up)] == [DType.Q4_Z, DType.F32, DType.F32]
    assert (sparse.ffn.experts.gate_up.dtype, sparse.ffn.experts.down.dtype) == (DType.Q4_Z, DType.Q8_0)


def test_a_quantised_head_and_embedding(original, tmp_path):
    packer = Compressed("pack-quantized", "W8A16", targets=["Linear", "Embedding"])
    weights = loaded(assert_runs_as_rounded(tmp_path, original, packer, skip="nothing"))
    assert weights.head.dtype is weights.embedding.dtype is DType.Q8_0


def test_the_language_model_of_a_multimodal_one(tmp_path):
    text = save_tiny_model(tmp_path / "text", "ministral3", **WIDE)
    whole = save_multimodal(tmp_path / "whole", text)
    models = [save_quantized(tmp_path / f"fp8-{each.name}", each, Fp8(None)) for each in (text, whole)]
    assert np.array_equal(*(logits.ours(model, logits.TOKENS, CpuBackend(1)) for model in models))


def test_what_no_type_holds_is_widened_with_one_notice(original, tmp_path, caplog):
    packer = Compressed("int-quantized", num_bits=8, strategy="channel", symmetric=False)
    model = assert_runs_as_rounded(tmp_path, original, packer)
    caplog.clear()
    LLM(model, method="plain")
    [notice] = caplog.messages
    assert notice.startswith(f"The asymmetric 8-bit weights of {model} are widened to int8")


@pytest.mark.parametrize("format", ["awq", "fp8"])
def test_a_second_start_maps_the_packed_weights(original, tmp_path, monkeypatch, format):
    monkeypatch.setattr(packed, "_FEWEST_PARAMETERS", 0)
    model = save_quantized(tmp_path / "model", original, PACKERS[format])
    first = logits.ours(model, logits.TOKENS, CpuBackend(1))
    monkeypatch.delattr(PackedMatrix, "load")
    assert np.array_equal(logits.ours(model, logits.TOKENS, CpuBackend(1)), first)


@pytest.mark.parametrize(
    ("format", "quantize", "dtype"),
    [("awq", "int8", DType.Q4_Z), ("fp8", "int8", DType.FP8), ("fp8", "int4", DType.Q4_0)],
)
def test_quantize_applies_to_what_is_left_as_floats_and_int4_to_fp8(original, tmp_path, format, quantize, dtype):
    model = save_quantized(tmp_path / "model", original, PACKERS[format])
    weights = loaded(model, quantize)
    assert (weights.layers[0].ffn.gate_up.dtype, weights.head.dtype) == (dtype, DType.Q8_0)
    before, after = (logits.ours(model, logits.TOKENS, CpuBackend(1), each) for each in (None, quantize))
    assert np.abs(after - before).mean() < (0.3 if quantize == "int4" else 0.05) * before.std()


def test_as_a_draft_model_and_as_a_target(original, tmp_path):
    model = save_quantized(tmp_path / "model", original, PACKERS["awq"])
    for target, draft in ((original, model), (model, original)):
        [plain] = LLM(target, method="plain").generate("Hello", greedy(24))
        [drafted] = LLM(target, draft=draft, method="chain", draft_tokens=2).generate("Hello", greedy(24))
        assert outcome(drafted) == outcome(plain)
        assert drafted.stats.accepted


def test_a_quantised_mtp_head_drafts(tmp_path, caplog):
    original = add_mtp_head(save_tiny_model(tmp_path / "original", "qwen3_5_text"))
    model = save_quantized(tmp_path / "model", original, PACKERS["w8a8"])
    [plain] = LLM(model, method="plain").generate("a", greedy(9))
    [drafted] = LLM(model, draft_tokens=2).generate("a", greedy(9))
    assert outcome(drafted) == outcome(plain)
    assert drafted.stats.drafted
    assert "MTP" not in caplog.text


def test_a_drafter_recognises_a_quantised_copy_of_its_target(original, tmp_path):
    identity = identify(ModelSource(original), "")
    other = save_tiny_model(tmp_path / "other", "qwen2", seed=1, **WIDE)
    copies = [save_quantized(tmp_path / f"gptq-{each.name}", each, PACKERS["gptq"]) for each in (original, other)]
    assert [identity.has_weights_of(ModelSource(copy)) for copy in copies] == [True, False]
    assert identify(ModelSource(copies[0]), "").has_weights_of(ModelSource(original))


def test_an_unsupported_layout_is_refused_before_the_download(original, tmp_path, hub):
    model = shutil.copytree(original, tmp_path / "model")
    change_config(model, quantization_config={"quant_method": "awq", "version": "gemv"})
    hub.publish(model)
    with pytest.raises(ForedraftError, match=f"{NAME}: .* AWQ weights with version 'gemv'"):
        LLM(NAME)
    assert not hub.weights_requested()


def test_an_adapter_for_a_quantised_base_is_refused(original, tmp_path):
    base = save_quantized(tmp_path / "base", original, PACKERS["awq"])
    config = {"peft_type": "LORA", "base_model_name_or_path": str(base), "r": 2, "lora_alpha": 2}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    (tmp_path / "adapter_model.safetensors").touch()
    with pytest.raises(ForedraftError, match="is quantised, so an adapter cannot be merged"):
        ModelSource(tmp_path)
