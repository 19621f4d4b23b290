import json
from pathlib import Path

import pytest
import torch
from tiny import EOS_TOKEN_ID, save_tiny_model
from transformers import AutoModelForCausalLM

from foredraft import ForedraftError
from foredraft.models.source import ModelSource
from foredraft.ops.reference.ops import to_torch


@pytest.mark.parametrize("shards", [False, True])
def test_every_tensor_is_what_transformers_loads(tmp_path, shards):
    weights = ModelSource(save_tiny_model(tmp_path, "qwen2", dtype="bfloat16", shards=shards)).weights()
    assert (len(list(tmp_path.glob("*.safetensors"))) > 1) == shards
    for name, tensor in AutoModelForCausalLM.from_pretrained(tmp_path).state_dict().items():
        assert torch.equal(to_torch(weights.read(name, tensor.shape)), tensor)


def test_generation_config_is_optional(tmp_path):
    (save_tiny_model(tmp_path) / "generation_config.json").unlink()
    assert ModelSource(tmp_path).config.eos_token_ids == {EOS_TOKEN_ID}


@pytest.mark.parametrize("name", ["owner/model", "~/owner/model"])
def test_a_folder_wins_over_a_hub_name(tmp_path, monkeypatch, name):
    folder = save_tiny_model(tmp_path / "owner" / "model")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert ModelSource(name).folder.samefile(folder)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        *[(path, "There is no folder") for path in ("./absent", "/absent/x", "~/absent", "a/b/c", "absent", "a\nb")],
        (Path("owner/absent"), "There is no folder"),
        *[(path, "There is no file") for path in ("./folder/sub/model.gguf", "folder/model.gguf", "model.gguf")],
        (__file__, "is a file; give the folder"),
        ("", "hub name or a folder"),
        (None, "hub name or a folder"),
    ],
)
def test_what_is_not_a_model_folder(model, message):
    with pytest.raises(ForedraftError, match=message) as refusal:
        ModelSource(model)
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ([], "no model.safetensors"),
        (["model.safetensors"], "no config.json"),
        (["config.json", "consolidated.safetensors"], "no model.safetensors"),
        (["config.json", "pytorch_model.bin"], "pickled"),
        (["config.json", "q4.gguf", "q8.gguf"], "GGUF files; give one as .* from q4.gguf, q8.gguf"),
        (["adapter_config.json", "adapter_model.bin"], "adapter without adapter_model.safetensors.*pickled"),
    ],
)
def test_other_layouts_are_named(tmp_path, files, message):
    for file in files:
        (tmp_path / file).touch()
    with pytest.raises(ForedraftError, match=message):
        ModelSource(tmp_path)


@pytest.mark.parametrize("file", ["config.json", "generation_config.json", "model.safetensors.index.json"])
@pytest.mark.parametrize("content", [b'{"cut', b"[]", b"\xff\xfe\xfd"])
def test_malformed_json_is_named(tmp_path, file, content):
    (save_tiny_model(tmp_path, shards=True) / file).write_bytes(content)
    with pytest.raises(ForedraftError, match=f"/{file} .*JSON"):
        ModelSource(tmp_path)


@pytest.mark.parametrize(
    ("weight_map", "message"),
    [
        ({"a": "../model.safetensors"}, "beside the index"),
        ({"a": "/model.safetensors"}, "beside the index"),
        ({"a": "tokenizer.json"}, "beside the index"),
        ({"a": 1}, "beside the index"),
        ({"a": "absent.safetensors"}, "'absent.safetensors', which is missing"),
        (None, "no weight_map"),
    ],
)
def test_bad_index(tmp_path, weight_map, message):
    index = save_tiny_model(tmp_path, shards=True) / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": weight_map}))
    with pytest.raises(ForedraftError, match=message):
        ModelSource(tmp_path)
