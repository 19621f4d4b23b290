"""The memory that is planned for weights, against what they take once they are loaded."""

import pytest
from block_layouts import LAYOUTS, convert_layout, save_layout
from blocks_of_weights import random_blocks
from eagles import DEPTH, save_eagle_drafter, save_shallow_eagle
from fake_hub import NAME
from flex import save_flex_drafter
from gguf import GGMLQuantizationType
from gguf_files import convert
from own_drafters import add_mtp_head, save_assistant
from published_layouts import save_in_mxfp4
from quantized_files import WIDE, Compressed, Fp8, Words, change_config, save_quantized
from tiny import FAMILIES, save_tiny_model

from foredraft import LLM
from foredraft.drafters.loading.kinds import KINDS
from foredraft.models.source import ModelSource
from foredraft.models.weights import load_weights
from foredraft.ops.cpu.backend import CpuBackend
from foredraft.ops.dtype import DType
from foredraft.ops.reference.backend import ReferenceBackend

SETTINGS = [(ReferenceBackend(), None), *((CpuBackend(1), quantize) for quantize in (None, "int8", "int4"))]


def planned(source):
    return [source.weight_bytes(backend, quantize) for backend, quantize in SETTINGS]


def loaded(source):
    return [load_weights(source.config, source.weights(), each, quantize=to).nbytes for each, to in SETTINGS]


def assert_planned(model, tolerance=0):
    """The plan is exact once the header can be read, and within `tolerance` from the config alone."""
    sizes = loaded(source := ModelSource(model))
    assert planned(source) == sizes
    if model.is_dir():
        (model / "model.safetensors").write_bytes(b"")
        assert planned(ModelSource(model)) == pytest.approx(sizes, rel=tolerance)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family(tmp_path, family):
    original = save_tiny_model(tmp_path / "original", family, dtype="bfloat16")
    if family not in ("gpt_oss", "granitemoe", "gemma4_moe"):  # These have no tensor for each expert.
        assert_planned(save_quantized(tmp_path / "w8a8", original, Compressed("int-quantized", "W8A8")), 0.05)
    assert_planned(original)


@pytest.mark.parametrize(
    "packer",
    [
        Words("awq"),
        Words("awq", 64),
        Words("gptq", sym=True),
        Fp8(None),
        Compressed("nvfp4-pack-quantized", "NVFP4A16"),
    ],
)
def test_quantised_experts(tmp_path, packer):
    original = save_tiny_model(tmp_path / "original", "qwen3_moe", dtype="float16", **WIDE)
    assert_planned(save_quantized(tmp_path / "model", original, packer))


def test_gpt_oss_in_mxfp4(tmp_path):
    assert_planned(save_in_mxfp4(tmp_path / "model", save_tiny_model(tmp_path / "original", "gpt_oss")))


def test_a_gguf_file_with_every_type(tmp_path):
    original = save_tiny_model(tmp_path, hidden_size=256, intermediate_size=256, num_hidden_layers=3)
    names = [
        f"blk.{index}.{part}.weight" for part in ("attn_q", "ffn_up", "ffn_down", "attn_output") for index in range(3)
    ]
    dtypes = [dtype for dtype in DType if dtype.quantized and dtype.name in GGMLQuantizationType.__members__]
    tensors = {
        name: (random_blocks(dtype, 256, 256).view("u1"), GGMLQuantizationType[dtype.name])
        for name, dtype in zip(names, [each for each in dtypes if each is not DType.MXFP4], strict=False)
    }
    assert len(tensors) == len(dtypes) - 1
    assert_planned(convert(original, tmp_path / "mixed.gguf", "MXFP4", tensors=tensors))
    assert_planned(convert(original, tmp_path / "widened.gguf", "Q5_1"))


def test_the_header_outweighs_the_config(tmp_path):
    change_config(save_tiny_model(tmp_path), dtype="bfloat16", tie_word_embeddings=True)
    assert planned(source := ModelSource(tmp_path)) == loaded(source)


def test_a_plan_downloads_no_weights(hub):
    sizes = planned(source := ModelSource(NAME))
    assert not hub.weights_requested()
    assert sizes == loaded(source)


def test_a_quantised_file_knows_the_size_of_its_other_forms(tmp_path):
    original, backend = save_tiny_model(tmp_path / "original", **WIDE), CpuBackend(1)
    source = ModelSource(save_quantized(tmp_path / "model", original, Words("awq")))
    assert [source.requantized_bytes(backend, each) for each in ("int8", "int4")] == loaded(ModelSource(original))[2:]


@pytest.fixture
def assert_drafter_planned(monkeypatch):
    """It compares `needs` with every matrix that loading the drafter makes."""

    def check(kind, target, draft, **settings):
        sizes, load = [], KINDS[kind].load

        def measured_load(self, request):
            needs, make = self.needs(request.target, request.backend, request.settings), request.backend.matrix
            sizes.append(needs.weight_bytes + needs.shared_bytes * (request.backend is not request.decoder.backend))

            def matrix(*arguments, **options):
                sizes.append((result := make(*arguments, **options)).nbytes)
                return result

            with monkeypatch.context() as patch:
                patch.setattr(request.backend, "matrix", matrix)
                return load(self, request)

        monkeypatch.setattr(KINDS[kind], "load", measured_load)
        LLM(target, draft=draft, draft_tokens=2, **settings)
        assert sizes[0] == sum(sizes[1:])

    return check


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("form", ["cpu", "reference", "gguf"])
def test_block_drafters(target, tmp_path, assert_drafter_planned, layout, form):
    folder = save_layout(tmp_path, LAYOUTS[layout])
    draft = convert_layout(folder, LAYOUTS[layout], target) if form == "gguf" else folder
    assert_drafter_planned("dflash", target, draft, device="cpu", draft_device="cpu" if form == "gguf" else form)


@pytest.mark.parametrize("device", ["cpu", "reference"])
def test_eagle_with_the_targets_tables(target, tmp_path, assert_drafter_planned, device):
    assert_drafter_planned("eagle3", target, save_shallow_eagle(tmp_path), device="cpu", draft_device=device)


def test_eagle_with_its_own_head(tmp_path, assert_drafter_planned):
    target = save_tiny_model(tmp_path / "target", num_hidden_layers=DEPTH)
    assert_drafter_planned("eagle3", target, save_eagle_drafter(tmp_path / "draft"))


def test_flexdraft(deep, tmp_path, assert_drafter_planned):
    assert_drafter_planned("flexdraft", deep, save_flex_drafter(tmp_path, deep), method="flexdraft")


def test_an_mtp_head(tmp_path, assert_drafter_planned):
    assert_drafter_planned("mtp", add_mtp_head(save_tiny_model(tmp_path, "qwen3_5_moe_text")), None)


def test_an_assistant(tmp_path, assert_drafter_planned):
    target = save_tiny_model(tmp_path / "target", "gemma4_text")
    assert_drafter_planned("assistant", target, save_assistant(tmp_path / "draft", target))
