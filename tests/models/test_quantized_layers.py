"""One layer in each format, against its library's dequantiser."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from blocks_of_weights import dequantise
from quantized_files import Compressed, Fp8, Words, compressed_config, save_tensors
from safetensors import safe_open

from foredraft import ForedraftError
from foredraft.checkpoints import safetensors
from foredraft.checkpoints.quantized import rows
from foredraft.checkpoints.quantized.config import read_quantization
from foredraft.checkpoints.quantized.tensors import QuantizedCheckpoint
from foredraft.ops.dtype import DType

LAYER = "model.layers.0.mlp.up_proj"
NAME = f"{LAYER}.weight"
WIDENED = None


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    """They cut through AWQ's words of 8 outputs, and through blocks of scales."""
    monkeypatch.setattr(safetensors, "CHUNK_BYTES", 13 * 256 * 4)
    monkeypatch.setattr(rows, "_WEIGHTS_AT_ONCE", 5 * 256)


@pytest.fixture
def opened(tmp_path):
    def open_layer(config, tensors):
        save_tensors(tmp_path, tensors)
        quantization = read_quantization({"quantization_config": config})
        return QuantizedCheckpoint("model", [tmp_path / "model.safetensors"], [], quantization)

    return open_layer


def recorded(case):
    """The config, the tensors and the weights that AutoAWQ or GPTQModel gave."""
    with safe_open(Path(__file__).with_name("quantized") / "layers.safetensors", "pt") as file:
        names = [name for name in file.keys() if name.startswith(f"{case}.")]  # noqa: SIM118
        tensors = {name.replace(case, LAYER, 1): file.get_tensor(name) for name in names}
        return json.loads(file.metadata()[case]), tensors, tensors.pop(f"{LAYER}.expected")


def packed(packer, *shape, size=0.05):
    weight = size * torch.randn(shape or (40, 256), generator=torch.Generator().manual_seed(0))
    return packer.config, *packer.pack(NAME, weight * torch.linspace(0.2, 2, weight.shape[-1]))


def read(checkpoint, **options):
    return np.concatenate([chunk for _, chunk in checkpoint.read_chunks(NAME, checkpoint.shape(NAME), **options)])


def assert_reads(checkpoint, expected, storage):
    """The floats are the library's in its own precision, and the blocks hold exactly those floats."""
    floats, stored = read(checkpoint).astype(np.float32), read(checkpoint, stored=True)
    assert torch.equal(torch.from_numpy(floats).to(expected.dtype), expected)
    assert (checkpoint.storage(NAME), bool(checkpoint.widened)) == (storage or DType.Q8_0, storage is WIDENED)
    assert np.array_equal(dequantise(storage, stored) if storage else stored, floats)


@pytest.mark.parametrize(
    ("case", "storage"),
    [
        ("awq", DType.Q4_Z),
        ("awq_64", DType.Q5_0),
        ("gptq", DType.Q4_0),
        ("gptq_zeros", DType.Q4_Z),
        ("gptq_v2", DType.Q4_Z),
        ("gptq_short_group", DType.Q5_0),
        ("gptq_act_order", WIDENED),
        ("gptq_2", DType.Q4_0),
        ("gptq_3", DType.Q4_0),
        ("gptq_8", DType.Q8_0),
        ("gptq_8_zeros", WIDENED),
    ],
)
def test_awq_and_gptq(opened, case, storage):
    config, tensors, expected = recorded(case)
    assert_reads(opened(config, tensors), expected, storage)


@pytest.mark.parametrize(
    ("format", "scheme", "inputs", "storage"),
    [
        ("pack-quantized", "W4A16", 256, DType.Q4_0),
        ("pack-quantized", "W4A16_ASYM", 256, DType.Q4_Z),
        ("pack-quantized", {"num_bits": 4, "group_size": 32, "symmetric": False}, 96, DType.Q5_0),
        ("pack-quantized", {"num_bits": 4, "strategy": "channel", "symmetric": False}, 256, DType.Q4_Z),
        ("pack-quantized", {"num_bits": 4, "strategy": "tensor", "symmetric": False}, 256, DType.Q4_Z),
        ("pack-quantized", {"num_bits": 4, "group_size": 16}, 256, WIDENED),
        ("pack-quantized", {"num_bits": 3, "strategy": "channel"}, 100, WIDENED),
        ("pack-quantized", {"num_bits": 3, "group_size": 64, "symmetric": False}, 256, DType.Q4_0),
        ("pack-quantized", "W5A16", 256, DType.Q5_0),
        ("pack-quantized", {"num_bits": 7, "group_size": 64, "symmetric": False}, 256, DType.Q8_0),
        ("pack-quantized", "W8A16", 256, DType.Q8_0),
        ("int-quantized", "W8A8", 256, DType.Q8_0),
        ("int-quantized", "W4A8", 256, DType.Q4_0),
        ("int-quantized", {"num_bits": 8, "strategy": "tensor"}, 256, DType.Q8_0),
        ("int-quantized", {"num_bits": 8, "strategy": "block", "block_structure": [16, 64]}, 256, DType.Q8_0),
        ("int-quantized", {"num_bits": 8, "strategy": "channel", "symmetric": False}, 256, WIDENED),
        ("float-quantized", "FP8", 256, DType.FP8),
        ("float-quantized", "FP8_DYNAMIC", 256, DType.FP8),
        ("float-quantized", "FP8_BLOCK", 256, DType.FP8),
        ("float-quantized", "FP8_BLOCK", 192, WIDENED),
        ("mxfp4-pack-quantized", "MXFP4A16", 256, DType.MXFP4),
        ("mxfp8-quantized", "MXFP8A16", 256, WIDENED),
    ],
    ids=str,
)
def test_compressed_tensors(opened, format, scheme, inputs, storage):
    packer = Compressed(format, scheme) if isinstance(scheme, str) else Compressed(format, **scheme)
    config, tensors, expected = packed(packer, 140, inputs)
    assert_reads(opened(config, tensors), expected, storage)


def test_nvfp4(opened):
    """The library divides the scales, and multiplies by them, in bf16."""
    config, tensors, expected = packed(Compressed("nvfp4-pack-quantized", "NVFP4A16"))
    assert (checkpoint := opened(config, tensors)).widened == ["NVFP4"]
    assert np.allclose(read(checkpoint, stored=True), expected, rtol=2**-7, atol=0)


def test_act_order_of_older_compressed_tensors(opened):
    config, tensors, expected = packed(Compressed("int-quantized", num_bits=8, group_size=32))
    config["config_groups"]["group_0"]["weights"]["actorder"] = "group"
    order = torch.randperm(256, generator=torch.Generator().manual_seed(0))
    tensors |= {NAME: tensors[NAME][:, order], f"{NAME}_g_idx": (order // 32).int()}
    assert_reads(opened(config, tensors), expected[:, order], WIDENED)


@pytest.mark.parametrize(
    ("packer", "shape"),
    [
        pytest.param(Fp8(), (256, 384), id="blocks"),
        pytest.param(Fp8(), (3, 256, 128), id="experts"),
        pytest.param(Fp8(scale_fmt="ue8m0"), (256, 384), id="exponents"),
        pytest.param(Fp8((1, 128)), (40, 256), id="groups"),
        pytest.param(Fp8(None), (40, 256), id="tensor"),
    ],
)
def test_fp8(opened, packer, shape):
    config, tensors, expected = packed(packer, *shape)
    assert_reads(opened(config, tensors), expected, DType.FP8)


@pytest.mark.parametrize(("block", "shape"), [(None, ()), (None, (1,)), ((1, 256), (40,)), ((1, 256), (40, 1))])
@pytest.mark.parametrize("suffix", ["_scale", "_scale_inv"])
def test_fp8_with_a_scale_for_the_tensor_or_for_each_output(opened, block, shape, suffix):
    _, tensors, expected = packed(Fp8(block))
    scales = tensors.pop(f"{NAME}_scale_inv").reshape(shape)
    tensors |= {NAME + suffix: scales, f"{LAYER}.input_scale": torch.tensor(7.0)}
    assert_reads(opened({"quant_method": "fp8", "activation_scheme": "static"}, tensors), expected, DType.FP8)


@pytest.mark.parametrize("prefix", ["model.", "model.language_model.", "language_model.model."])
def test_a_name_beats_a_pattern_and_that_beats_a_class(prefix):
    targets = {8: "Linear", 5: "re:.*mlp", 4: f"{prefix}layers.0.mlp.up_proj"}
    schemes = [Compressed("pack-quantized", f"W{bits}A16", targets=[each]).scheme for bits, each in targets.items()]
    config = compressed_config(schemes, "mixed-precision") | {"ignore": [f"{prefix}layers.2.mlp.up_proj"]}
    quantization = read_quantization({"quantization_config": config})
    layers = ["layers.0.mlp.up_proj", "layers.1.mlp.up_proj", "layers.2.mlp.up_proj", "layers.0.o_proj", "embed_tokens"]
    types = [quantization.expected_type(f"model.{layer}", 256) for layer in layers]
    assert types == [DType.Q4_0, DType.Q5_0, None, DType.Q8_0, None]


def test_gptq_with_other_settings_for_some_layers(opened):
    config, tensors, expected = recorded("gptq_8")
    config |= {
        "bits": 4,
        "group_size": 128,
        "dynamic": {r"+:.*\.0\.mlp": {"bits": 8, "group_size": 32}, "-:.*attn": {}},
    }
    assert_reads(opened(config, tensors), expected, DType.Q8_0)
    quantization = read_quantization({"quantization_config": config})
    types = [quantization.expected_type(f"model.layers.1.{layer}", 256) for layer in ("mlp.up_proj", "attn.o_proj")]
    assert types == [DType.Q4_0, None]


@pytest.mark.parametrize("static", [{"static_groups": True}, {"meta": {"static_groups": True}}])
def test_act_order_with_static_groups_is_not_widened(opened, static):
    config, tensors, expected = recorded("gptq")
    assert_reads(opened(config | {"desc_act": True} | static, tensors), expected, DType.Q4_0)


def test_scales_that_fp16_loses_get_one_notice(opened, caplog):
    config, tensors, _ = packed(Compressed("int-quantized", "W8A8"))
    tensors[f"{NAME}_scale"][3] = 1e-9  # A row that is nearly zero does no harm.
    read(opened(config, tensors), stored=True)
    assert not caplog.messages
    checkpoint = opened(config, tensors | {f"{NAME}_scale": tensors[f"{NAME}_scale"] / 4096})
    for _ in range(2):
        read(checkpoint, stored=True)
    [notice] = caplog.messages
    assert f"scales of {NAME} in model are too small for fp16" in notice


def changed(tensor, value):
    tensor = tensor.clone()
    tensor.view(-1)[-1] = value
    return tensor


W8A8, ASYMMETRIC = Compressed("int-quantized", "W8A8"), Compressed("pack-quantized", "W4A16_ASYM")


@pytest.mark.parametrize(
    ("source", "fields", "part", "change", "message"),
    [
        ("awq", {}, "scales", lambda _: None, "lacks the tensor .*up_proj.scales"),
        ("awq", {}, "qzeros", lambda zeros: zeros[:1], r"qzeros .* shape \[1, 4\] where its config implies \[2, 4\]"),
        ("awq", {}, "qweight", lambda words: words.float(), "qweight .* is in F32 where its config implies I32"),
        ("awq", {}, "qweight", lambda words: words.flatten(), "not that of a matrix"),
        ("awq", {}, "qweight", lambda words: words[:0], "not that of a matrix"),
        ("awq", {}, "scales", lambda scales: changed(scales, torch.nan), "scales that are not finite"),
        ("awq", {"group_size": 64}, None, None, r"scales .* shape \[2, 32\] where its config implies \[4, 32\]"),
        ("awq", {"quant_method": "gptq"}, None, None, "scales .* shape"),
        ("gptq", {"quant_method": "fp8"}, None, None, "lacks the tensor"),
        ("gptq", {"bits": 8}, None, None, "scales .* shape"),
        ("gptq", {"checkpoint_format": "gptq_v2"}, None, None, "its config says that it is symmetric"),
        ("gptq_zeros", {"sym": True}, None, None, "zero points other than 8"),
        ("gptq_act_order", {"desc_act": False}, None, None, "g_idx that reorders its inputs"),
        ("gptq_act_order", {}, "g_idx", lambda _: None, "lacks the tensor .*g_idx"),
        ("gptq_act_order", {}, "g_idx", lambda groups: changed(groups, 2), "g_idx that leads beyond its 2 groups"),
        (W8A8, {}, "weight_scale", lambda scales: changed(scales, 1e5), r"scale of 1e\+05, which is too large"),
        (W8A8, {}, "weight_scale", lambda _: None, "lacks the tensor .*weight_scale"),
        (W8A8, Compressed("int-quantized", num_bits=4, strategy="channel").config, None, None, "more than the 4 bits"),
        (W8A8, Compressed("int-quantized", "W8A8", targets=["re:.*attn"]).config, None, None, "does not say how"),
        (ASYMMETRIC, {}, "weight_zero_point", lambda _: None, "lacks the tensor .*weight_zero_point"),
        (ASYMMETRIC, Compressed("pack-quantized", "W4A16").config, None, None, "zero points other than 8"),
        (ASYMMETRIC, {}, "weight_shape", lambda sizes: 2 * sizes, "has the shape"),
        (Fp8(None), {}, "weight", lambda values: changed(values, torch.nan), "values that are not numbers"),
        (Fp8(None), {}, "weight", lambda values: values.to(torch.float8_e5m2), "F8_E5M2"),
        (Fp8(None), {"weight_block_size": [8, 128]}, None, None, r"where its config implies \[5, 2\]"),
        (Words("awq"), {}, "qzeros", lambda _: None, "lacks the tensor .*qzeros"),
    ],
)
def test_a_damaged_or_inconsistent_layer_is_named(opened, source, fields, part, change, message):
    config, tensors, _ = recorded(source) if isinstance(source, str) else packed(source)
    if part:
        tensors[f"{LAYER}.{part}"] = change(tensors[f"{LAYER}.{part}"])
    with pytest.raises(ForedraftError, match=f"{message}.*; "):
        read(opened(config | fields, tensors), stored=True)


def weights_with(format="pack-quantized", **weights):
    group = {"targets": ["Linear"], "weights": {"num_bits": 4, "strategy": "group", "group_size": 128} | weights}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": {"group_0": group}}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method 'bitsandbytes'"),
        ({"quant_method": "exl2"}, "quant_method 'exl2'"),
        ({"quant_method": "awq", "version": "GEMV"}, "version 'gemv'"),
        ({"quant_method": "awq", "version": "gemm", "format": "marlin"}, "format 'marlin'"),
        ({"quant_method": "awq", "backend": "llm-awq"}, "llm-awq"),
        ({"quant_method": "awq", "bits": 3}, "bits 3; use one with bits 4"),
        ({"quant_method": "awq", "group_size": "128"}, "group_size .* '128'"),
        ({"quant_method": "awq", "modules_to_not_convert": "gate"}, "modules_to_not_convert .* a list"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "checkpoint_format 'marlin'"),
        ({"quant_method": "gptq", "is_marlin_format": True}, "is_marlin_format"),
        ({"quant_method": "gptq", "rotation": "hadamard"}, "rotation"),
        ({"quant_method": "gptq", "pack_dtype": "int16"}, "pack_dtype 'int16'"),
        ({"quant_method": "gptq", "bits": 5}, "bits 5"),
        ({"quant_method": "gptq", "sym": "false"}, "sym .* true or false"),
        ({"quant_method": "gptq", "dynamic": {"+:(": {}}}, "dynamic .* a regular expression"),
        ({"quant_method": "gptq", "dynamic": {"+:.*": {"adapter": {"rank": 8}}}}, "adapter"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt 'e5m2'"),
        ({"quant_method": "fp8", "weight_scale_semantics": "inverse"}, "weight_scale_semantics"),
        ({"quant_method": "fp8", "weight_block_size": [128, 0]}, "weight_block_size"),
        (weights_with() | {"transform_config": {"config_groups": {"u": {"type": "hadamard"}}}}, "transform_config"),
        (weights_with() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (weights_with() | {"ignore": ["re:["]}, "ignore .* a regular expression"),
        (weights_with("marlin-24"), "format 'marlin-24'"),
        (weights_with("dense"), "format 'dense'"),
        (weights_with(None), "format .* missing"),
        (weights_with(type="codebook"), "type 'codebook'"),
        (weights_with(strategy="attn_head"), "strategy 'attn_head'"),
        (weights_with(group_size=None), "group_size .* missing"),
        (weights_with(num_bits=16), "num_bits 16"),
        (weights_with("float-quantized", type="float", num_bits=8, symmetric=False), "symmetric False"),
        ("awq", "quantization_config .* a JSON object"),
    ],
)
def test_a_config_that_cannot_be_run_is_refused_by_name(config, message):
    with pytest.raises(ForedraftError, match=message):
        read_quantization({"quantization_config": config})


def test_a_config_that_quantises_only_the_cache_has_float_weights():
    config = {"quant_method": "compressed-tensors", "format": "dense", "kv_cache_scheme": {"num_bits": 8}}
    assert read_quantization({"quantization_config": config}) is None
