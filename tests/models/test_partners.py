import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from gguf_files import save_tiny_gguf, write

from foredraft.checkpoints.gguf.choice import drafters_beside, find_gguf
from foredraft.drafters.loading.protocol import Target
from foredraft.drafters.small.kind import SmallModelKind
from foredraft.drafters.small.translating.kind import FALLBACK, TranslatingKind
from foredraft.methods import METHODS
from foredraft.models.partners import find_partner
from foredraft.models.published import find_published
from foredraft.models.source import ModelSource
from foredraft.ops.cpu.backend import CpuBackend
from foredraft.runtime.devices import Hardware
from foredraft.runtime.footprint import Planned
from foredraft.runtime.pairing import name_default_drafter, repays_on_gpu

FIELDS = "model_type vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
SHAPES = {
    "smollm2-360m": ("llama", 49152, 960, 2560, 32, 15, 5),
    "smollm2-1.7b": ("llama", 49152, 2048, 8192, 24, 32, 32),
    "same-vocabulary-size": ("llama", 49152, 4096, 14336, 36, 32, 8),
    "llama2-7b": ("llama", 32000, 4096, 11008, 32, 32, 32),
    "llama3-3b": ("llama", 128256, 3072, 8192, 28, 24, 8),
    "llama3-8b": ("llama", 128256, 4096, 14336, 32, 32, 8),
    "mistral-7b": ("mistral", 32768, 4096, 14336, 32, 32, 8),
    "qwen2-1.5b": ("qwen2", 151936, 1536, 8960, 28, 12, 2),
    "qwen2-7b": ("qwen2", 152064, 3584, 18944, 28, 28, 4),
    "qwen3-1.7b": ("qwen3", 151936, 2048, 6144, 28, 16, 8),
    "qwen3-4b": ("qwen3", 151936, 2560, 9728, 36, 32, 8),
}


def model_in(folder, shape, eos=2, added_token="<|im_end|>"):
    config = dict(zip(FIELDS.split(), SHAPES[shape], strict=True), eos_token_id=eos, tie_word_embeddings=True)
    config["dtype"] = "bfloat16"
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text(json.dumps({"added_tokens": [{"content": added_token}]}))
    (folder / "model.safetensors").touch()
    return ModelSource(folder)


def partner_of(*model):
    return find_partner(model_in(*model))


@pytest.mark.parametrize(
    ("shape", "eos", "partner"),
    [
        ("smollm2-1.7b", 2, "HuggingFaceTB/SmolLM2-135M-Instruct"),
        ("smollm2-1.7b", 0, "HuggingFaceTB/SmolLM2-135M"),
        ("llama3-8b", [128001, 128009], "meta-llama/Llama-3.2-1B-Instruct"),
        ("llama3-8b", 128001, "meta-llama/Llama-3.2-1B"),
        ("qwen2-7b", 151645, "Qwen/Qwen2-0.5B-Instruct"),
        ("qwen3-4b", 151645, "Qwen/Qwen3-0.6B"),
        ("qwen3-4b", 151643, "Qwen/Qwen3-0.6B-Base"),
    ],
)
def test_a_family_is_recognised_without_its_name(tmp_path, shape, eos, partner):
    assert partner_of(tmp_path, shape, eos) == partner


@pytest.mark.parametrize(
    ("path", "partner"),
    [("coder/tuned", "Qwen/Qwen2.5-0.5B"), ("Qwen2.5-Coder-7B", "Qwen/Qwen2.5-Coder-0.5B")],
)
def test_later_qwen2_models_are_told_by_tokenizer_and_name(tmp_path, path, partner):
    assert partner_of(tmp_path / path, "qwen2-7b", 151643, "<tool_call>") == partner


@pytest.mark.parametrize("shape", ["smollm2-360m", "llama3-3b", "qwen2-1.5b", "qwen3-1.7b"])
def test_a_small_target_gets_no_partner(tmp_path, shape):
    assert partner_of(tmp_path, shape, 2) is None


@pytest.mark.parametrize("shape", ["llama2-7b", "mistral-7b", "same-vocabulary-size"])
def test_other_families_get_no_partner(tmp_path, shape):
    assert partner_of(tmp_path, shape, 2) is None


@pytest.mark.parametrize(
    ("file", "token", "eos", "partner"),
    [
        ("model.gguf", "<tool_call>", 151645, "Qwen/Qwen2.5-0.5B-Instruct"),
        ("Qwen2.5-Coder-7B-Q4_0.gguf", "<tool_call>", 151643, "Qwen/Qwen2.5-Coder-0.5B"),
        ("model.gguf", "other", 151645, "Qwen/Qwen2-0.5B-Instruct"),
    ],
)
def test_a_gguf_file_finds_the_partner_of_its_original(tmp_path, file, token, eos, partner):
    _, size, *shape = SHAPES["qwen2-7b"]
    keys = ["embedding_length", "feed_forward_length", "block_count", "attention.head_count", "attention.head_count_kv"]
    metadata = {f"qwen2.{key}": value for key, value in zip(keys, shape, strict=True)} | {
        "general.architecture": "qwen2",
        "qwen2.context_length": 512,
        "qwen2.rope.freq_base": 1e6,
        "qwen2.attention.layer_norm_rms_epsilon": 1e-6,
        "tokenizer.ggml.tokens": [*map(str, range(151_646)), token],
        "tokenizer.ggml.token_type": [1] * 151_647,
        "tokenizer.ggml.eos_token_id": eos,
    }
    path = write(tmp_path / file, metadata, {"token_embd.weight": np.zeros((size, 1), np.float16)})
    assert find_partner(ModelSource(path)) == partner


@pytest.mark.parametrize(
    ("shape", "name", "drafter"),
    [
        ("qwen3-4b", "Qwen/Qwen3-4B", "deepseek-ai/dspark_qwen3_4b_block7"),
        ("qwen3-4b", "/hub/models--Qwen--Qwen3-4B/snapshots/1cfa9a", "deepseek-ai/dspark_qwen3_4b_block7"),
        ("qwen3-4b", "unsloth/Qwen3-4B-GGUF/Qwen3-4B-UD-Q4_K_XL.gguf", "deepseek-ai/dspark_qwen3_4b_block7"),
        ("qwen3-4b", "Qwen_Qwen3-14B-bf16-00001-of-00002.gguf", "deepseek-ai/dspark_qwen3_14b_block7"),
        ("llama3-8b", "meta-llama-3.1-8b-instruct.Q8_0.gguf", "z-lab/LLaMA3.1-8B-Instruct-DFlash-UltraChat"),
        ("qwen3-4b", "Qwen3-32B-Q8_0.gguf", "RedHatAI/Qwen3-32B-speculator.eagle3"),
        ("qwen3-4b", "Qwen/Qwen3-4B-AWQ", "deepseek-ai/dspark_qwen3_4b_block7"),
        ("qwen3-4b", "RedHatAI/Qwen3-32B-quantized.w4a16", "RedHatAI/Qwen3-32B-speculator.eagle3"),
        ("qwen3-4b", "Qwen3-8B.i1-Q4_K_M.gguf", "deepseek-ai/dspark_qwen3_8b_block7"),
        ("qwen3-4b", "someone/Qwen3-8B-i1-GGUF:IQ3_XXS", "deepseek-ai/dspark_qwen3_8b_block7"),
        ("qwen3-4b", "Qwen3-4B-Q4_0-sft.gguf", None),
        ("qwen3-4b", "Qwen/Qwen3-4B-Instruct-2507-FP8", None),
        ("qwen3-4b", "Qwen/Qwen3-4B-Base", None),
        ("qwen3-4b", "Qwen3-4B-Instruct-2507-Q4_0.gguf", None),
        ("qwen3-4b", "someone/Medical-Qwen3-4B", None),
        ("qwen3-4b", "Qwen3-4B/checkpoint-500", None),
        ("llama3-8b", "meta-llama/Llama-3.1-8B", None),
        ("llama3-8b", "Qwen/Qwen3-8B", None),
    ],
)
def test_a_published_drafter_is_only_for_its_own_checkpoint(tmp_path, shape, name, drafter):
    model = model_in(tmp_path, shape)
    model.name = name
    assert next((published.name for published in find_published(model)), None) == drafter


@pytest.mark.parametrize(
    ("family", "file", "metadata", "drafter"),
    [
        ("gpt_oss", "gpt-oss-20b-MXFP4.gguf", {}, "z-lab/gpt-oss-20b-DFlash"),
        ("gpt_oss", "openai_gpt-oss-20b-Q4_K_M.gguf", {}, "z-lab/gpt-oss-20b-DFlash"),
        ("gpt_oss", "sha256-b112e727", {"general.name": "Gpt Oss 20b"}, "z-lab/gpt-oss-20b-DFlash"),
        ("gemma4_text", "google_gemma-4-E4B-it-GGUF", {"general.name": "47b6801b"}, "google/gemma-4-E4B-it-assistant"),
        (
            "qwen3",
            "m.gguf",
            {"general.source.url": "https://a.test/Qwen3-8B"},
            "deepseek-ai/dspark_qwen3_8b_block7",
        ),
        ("qwen3", "m.gguf", {"general.name": "Qwen3 8B Base", "general.base_model.0.name": "Qwen3 8B"}, None),
    ],
)
def test_a_gguf_file_is_known_by_its_metadata_or_its_name(tmp_path, family, file, metadata, drafter):
    source = model_in(tmp_path, "qwen3-4b")
    recorded = ModelSource(save_tiny_gguf(tmp_path / "tiny", metadata=metadata)).recorded_names
    source.name, source.recorded_names, source.config = file, recorded, replace(source.config, architecture=family)
    assert next((published.name for published in find_published(source)), None) == drafter


@pytest.mark.parametrize(
    ("files", "model", "drafters"),
    [
        ("m-MXFP4 eagle3-m-Q8_0 eagle3-m-BF16", "m-MXFP4", {"eagle3": "eagle3-m-Q8_0"}),
        ("m-Q4_K_M m-Q8_0 dflash-kquant mmproj-F16", "m-Q4_K_M", {"dflash": "dflash-kquant"}),
        ("m-Q8_0 m-DSpark-Q4_K_M MTP/mtp-m-Q4_0", "m-Q8_0", {"dspark": "m-DSpark-Q4_K_M", "mtp": "MTP/mtp-m-Q4_0"}),
        ("a-Q4_0 b-Q8_0 a-DFlash2-F16 dspark-b-F16", "a-Q4_0", {"dflash2": "a-DFlash2-F16"}),
        ("m-MTP-Q4_K_M m-MTP-Q8_0", "m-MTP-Q4_K_M", {}),
        ("m-DFlash2-Q4_K_M", "m-DFlash2-Q4_K_M", {}),
    ],
)
def test_a_drafter_is_told_from_the_model_beside_it(files, model, drafters):
    files = [f"{file}.gguf" for file in files.split()]
    assert find_gguf(files, None) == f"{model}.gguf"
    assert drafters_beside(f"{model}.gguf", files) == {word: f"{file}.gguf" for word, file in drafters.items()}


def test_only_the_experts_that_a_token_uses_count_towards_a_models_size(tmp_path):
    """These are the sizes of granite-3.1-1b-a400m, for which SmolLM2-135M costs as much as it saves."""
    sizes = dict(zip(FIELDS.split(), ("granitemoe", 49155, 1024, 512, 24, 16, 8), strict=True))
    config = sizes | {"num_local_experts": 32, "num_experts_per_tok": 8, "tie_word_embeddings": True}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "model.safetensors").touch()
    source = ModelSource(tmp_path)
    assert (round(source.parameter_count, -8), round(source.active_parameter_count, -8)) == (1.3e9, 4e8)
    assert TranslatingKind.default_for(Target(source)) is None


@pytest.mark.parametrize(
    ("shape", "quantize", "on_cpu", "on_gpu"),
    [
        ("llama3-3b", None, FALLBACK, "meta-llama/Llama-3.2-1B"),  # 16 large layers are faster than 30 small ones.
        ("smollm2-1.7b", None, FALLBACK, None),
        ("qwen3-4b", None, "Qwen/Qwen3-0.6B-Base", "Qwen/Qwen3-0.6B-Base"),
        ("qwen3-4b", "int4", "Qwen/Qwen3-0.6B-Base", None),
        ("mistral-7b", None, FALLBACK, FALLBACK),
        ("mistral-7b", "int4", FALLBACK, None),
    ],
)
def test_a_gpu_counts_a_small_models_layers_too(tmp_path, monkeypatch, shape, quantize, on_cpu, on_gpu):
    monkeypatch.setattr(SmallModelKind, "open_default", lambda name: SimpleNamespace(name=name))
    source, backend = model_in(tmp_path, shape), CpuBackend(1)

    def default(method):
        repays = repays_on_gpu(Planned(source, backend, quantize), Hardware(backend, backend, None), METHODS[method])
        return name_default_drafter(Target(source, repays))

    assert default("auto") == on_cpu
    backend.accelerated = True
    assert (default("auto"), default("chain")) == (on_gpu, on_cpu)
