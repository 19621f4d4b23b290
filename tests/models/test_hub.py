"""Downloads, from an imitation of the hub on the loopback interface."""

import errno
import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import pytest
import torch
from block_layouts import LAYOUTS, convert_layout, save_layout
from blocks import save_block_drafter
from eagles import save_shallow_eagle
from engines import greedy
from fake_hub import NAME
from gguf_files import convert
from huggingface_hub import constants
from safetensors.torch import save_file
from tiny import save_tiny_model

from foredraft import LLM, ForedraftError
from foredraft.drafters.small import kind as small_model
from foredraft.models.families import FAMILIES
from foredraft.models.family import PublishedDrafter
from foredraft.models.source import ModelFiles, ModelSource

NORM = ("model.norm.weight", (64,))


def refusal(call, *arguments):
    with pytest.raises(ForedraftError) as caught:
        call(*arguments)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def test_only_the_indexed_weights_are_fetched_and_only_when_asked_for(hub, tmp_path):
    folder = save_tiny_model(tmp_path / "sharded", shards=True)
    hub.publish(folder, "consolidated.safetensors", "pytorch_model.bin", "onnx/model.onnx")
    source = ModelSource(NAME)
    assert (source.folder / "chat_template.jinja").exists()
    assert not hub.weights_requested()
    assert "lm_head.weight" in source.weights()
    assert hub.weights_requested() == {path.name for path in folder.glob("*.safetensors")}


def test_a_cached_model_makes_no_request_and_no_noise(hub, capsys, caplog):
    source = ModelSource(NAME)
    assert (capsys.readouterr().err, caplog.messages) == ("", [])
    expected = source.weights().read(*NORM)
    assert caplog.messages == [f"Downloading {NAME} (0.00 GB)."]
    hub.requests.clear()
    assert np.array_equal(ModelSource(NAME).weights().read(*NORM), expected)
    assert not hub.requests
    assert len(caplog.messages) == 1


@pytest.mark.parametrize("file", ["generation_config.json", "tokenizer.json", "model.safetensors"])
def test_a_partly_cached_model_is_completed(hub, file):
    source = ModelSource(NAME)
    source.weights()
    (source.folder / file).unlink()
    ModelSource(NAME).weights()
    assert (source.folder / file).exists()


def test_weights_come_from_the_revision_of_the_config(hub, tmp_path):
    source = ModelSource(NAME)
    hub.publish(save_tiny_model(tmp_path / "second", seed=1))
    assert np.array_equal(source.weights().read(*NORM), ModelSource(tmp_path / "first").weights().read(*NORM))


def test_a_mirror_that_lists_a_newer_commit_than_it_holds(hub, tmp_path):
    hub.announced = "f" * 40
    assert np.array_equal(
        ModelSource(NAME).weights().read(*NORM), ModelSource(tmp_path / "first").weights().read(*NORM)
    )
    hub.requests.clear()
    ModelSource(NAME).weights()
    assert not hub.requests


def test_telemetry_is_off_for_our_calls_only(hub):
    ModelSource(NAME).weights()
    assert all(NAME in path and "torch" not in agent for path, agent in hub.requests)
    assert not constants.HF_HUB_DISABLE_TELEMETRY


def test_an_unsupported_config_is_refused_before_the_weights(hub, tmp_path):
    hub.publish(save_tiny_model(tmp_path / "gelu", hidden_act="gelu"))
    assert "gelu" in refusal(ModelSource, NAME)
    assert not hub.weights_requested()


def test_pickled_weights_are_refused_from_the_listing(hub):
    hub.revisions[hub.latest] = {"pytorch_model.bin": b""}
    assert "pickled" in refusal(ModelSource, NAME)
    assert len(hub.requests) == 1


def test_one_gguf_model_of_a_repository_is_fetched_in_all_its_parts_and_only_once(hub, tmp_path):
    (folder := tmp_path / "converted" / "f32").mkdir(parents=True)
    convert(tmp_path / "first", folder / "a.gguf", split_max_tensors=12)
    hub.publish(folder.parent, "other.gguf")
    assert "has no file typo.gguf; choose among" in refusal(ModelSource, f"{NAME}/typo.gguf")
    name, expected = f"{NAME}/f32/a-00001-of-00002.gguf", ModelSource(tmp_path / "first").weights().read(*NORM)
    assert np.array_equal(ModelSource(name).weights().read("output_norm.weight", (64,)), expected)
    assert hub.weights_requested() == {"a-00001-of-00002.gguf", "a-00002-of-00002.gguf"}
    hub.requests.clear()
    assert np.array_equal(ModelSource(name).weights().read("output_norm.weight", (64,)), expected)
    assert not hub.requests


@pytest.mark.parametrize(
    ("name", "file"),
    [
        (NAME, "m-Q4_K_M.gguf"),
        (f"{NAME}:q8_0", "m-Q8_0.gguf"),
        (f"hf.co/{NAME}:F16", "m.f16.gguf"),
        (f"{NAME}:Q4_K_XL", "m-UD-Q4_K_XL.gguf"),
    ],
)
def test_a_gguf_model_is_chosen_by_its_tag_and_then_found_in_the_cache(hub, name, file):
    others = ["m-Q4_K_M.gguf", "m-Q8_0.gguf", "m.f16.gguf", "m-BF16.gguf", "m-UD-Q4_K_XL.gguf", "mmproj-F16.gguf"]
    hub.revisions[hub.latest] = dict.fromkeys(others, b"GGUF")
    assert (ModelFiles(name).gguf.name, hub.weights_requested()) == (file, {file})
    hub.requests.clear()
    assert (ModelFiles(name).gguf.name, hub.requests) == (file, [])
    assert f"has no Q2_K file; give one of {NAME}:" in refusal(ModelFiles, f"{NAME}:Q2_K")


def test_a_cached_gguf_model_stays_when_the_main_branch_moves_on(hub, monkeypatch):
    hub.revisions[hub.latest] = dict.fromkeys(["m-Q4_K_M.gguf", "m-Q8_0.gguf"], b"GGUF")
    first = ModelFiles(NAME).gguf
    hub.latest = "1" * 40
    hub.revisions[hub.latest] = {"m-Q4_K_M.gguf": b"GGUF", "m-Q8_0.gguf": b"GGUF new"}
    assert ModelFiles(f"{NAME}:Q8_0").gguf.parent.name == hub.latest
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert {ModelFiles(name).gguf for name in (NAME, f"{NAME}:Q4_K_M", f"{NAME}/m-Q4_K_M.gguf")} == {first}


def test_a_repository_s_own_drafter_drafts_for_its_model(hub, target, tmp_path):
    (folder := tmp_path / "published").mkdir()
    convert(target, folder / "m-MXFP4.gguf")
    layout = LAYOUTS["deepspec-dspark"]
    convert_layout(save_layout(tmp_path, layout), layout, target).rename(folder / "dspark-m-Q8_0.gguf")
    hub.publish(folder)
    assert drafter_of(NAME, method="lookup") is None
    assert hub.weights_requested() == {"m-MXFP4.gguf"}
    assert drafter_of(NAME) == f"{NAME}/dspark-m-Q8_0.gguf"
    hub.requests.clear()
    assert (drafter_of(NAME), hub.requests) == (f"{NAME}/dspark-m-Q8_0.gguf", [])
    assert drafter_of(folder) == drafter_of(folder / "m-MXFP4.gguf") == str(folder / "dspark-m-Q8_0.gguf")
    ModelFiles(NAME).gguf.unlink()
    assert ModelFiles(NAME).gguf.name == "m-MXFP4.gguf"


def test_an_adapter_is_fetched_once(hub, target, tmp_path):
    (folder := tmp_path / "adapter").mkdir()
    config = {"peft_type": "LORA", "base_model_name_or_path": str(target)}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    save_file({"base_model.model.model.norm.weight": torch.ones(64)}, folder / "adapter_model.safetensors")
    hub.publish(folder, "training_args.bin")
    assert np.array_equal(ModelSource(NAME).weights().read(*NORM), np.ones(64))
    assert hub.weights_requested() == {"adapter_model.safetensors"}
    hub.requests.clear()
    assert np.array_equal(ModelSource(NAME).weights().read(*NORM), np.ones(64))
    assert not hub.requests


def test_unknown_model(hub):
    assert "No folder or hub model is named owner/other" in refusal(ModelSource, "owner/other")


def test_gated_model(hub):
    hub.gated = True
    assert "is gated; accept its terms" in refusal(ModelSource, NAME)


def test_a_failing_hub_is_asked_once(hub):
    source = ModelSource(NAME)
    hub.failing = True
    hub.requests.clear()
    assert "HTTP 503" in refusal(ModelSource, NAME)
    assert "HTTP 503" in refusal(source.weights)
    assert len(hub.requests) == 2


def test_offline_mode(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "unset HF_HUB_OFFLINE" in refusal(ModelSource, NAME)


def test_no_network_prints_one_line(hub, tmp_path):
    hub.stop()
    script = f"""
import sys, foredraft.checkpoints.hub
try:
    foredraft.checkpoints.hub.fetch_small_files({NAME!r})
except foredraft.ForedraftError as error:
    sys.exit(error)
"""
    settings = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "home"), "HF_HUB_OFFLINE": "0"}
    run = subprocess.run([sys.executable, "-c", script], env=os.environ | settings, capture_output=True, text=True)
    [line] = run.stderr.splitlines()
    assert f"{hub.url} cannot be reached" in line


def test_too_little_disk_is_noticed_before_the_download(hub, monkeypatch):
    source = ModelSource(NAME)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    assert "No room for" in refusal(source.weights)
    assert not hub.weights_requested()


@pytest.mark.parametrize(("code", "message"), [(errno.ENOSPC, "the disk is full"), (errno.EROFS, "writable folder")])
def test_a_write_that_fails(hub, monkeypatch, code, message):
    def fail(*_, **__):
        raise OSError(code, os.strerror(code))

    source = ModelSource(NAME)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fail)
    assert message in refusal(source.weights)


def test_the_remedy_for_a_damaged_cache_works(hub):
    expected = ModelSource(NAME).weights().read(*NORM)
    blob = (ModelSource(NAME).folder / "model.safetensors").resolve()
    os.truncate(blob, 1000)
    assert f"delete {blob} and" in refusal(ModelSource(NAME).weights)
    blob.unlink()
    assert np.array_equal(ModelSource(NAME).weights().read(*NORM), expected)


def test_both_block_drafters_come_from_one_repository_and_then_need_no_request(hub, target, tmp_path):
    hub.publish(save_block_drafter(tmp_path / "drafters", second=True))
    LLM(target, method="d2sd", draft=NAME)
    assert any(path.endswith("second/model.safetensors") for path, _ in hub.requests)
    hub.requests.clear()
    assert LLM(target, method="d2sd", draft=NAME, draft_tokens=2).generate("a", greedy(9))[0].stats.drafted
    assert not hub.requests


@pytest.fixture
def famous(hub, target, stranger, tmp_path, monkeypatch):
    """A target that has both a published drafter and a small model."""
    published = (PublishedDrafter("Famous-1B", "dflash", NAME),)
    monkeypatch.setitem(FAMILIES, "llama", replace(FAMILIES["llama"], published_drafters=published))
    monkeypatch.setattr(small_model, "find_partner", lambda *_: str(stranger))
    hub.publish(save_block_drafter(tmp_path / "published"))
    return shutil.copytree(target, tmp_path / "Famous-1B")


def drafter_of(model, **settings):
    return LLM(model, **settings)._runtime.describe()["draft"]


def test_a_published_drafter_is_preferred_by_the_methods_that_can_use_it(hub, famous, target, stranger):
    assert drafter_of(target) == drafter_of(famous, method="chain") == str(stranger)
    assert not hub.requests
    assert drafter_of(famous) == NAME
    hub.requests.clear()
    assert drafter_of(famous, method="dflash") == NAME
    assert not hub.requests


def test_a_published_eagle_drafter_is_checked_before_it_is_downloaded(hub, famous, deep, tmp_path, monkeypatch):
    published = (PublishedDrafter("Famous-1B", "eagle3", NAME),)
    monkeypatch.setitem(FAMILIES, "llama", replace(FAMILIES["llama"], published_drafters=published))
    hub.publish(save_shallow_eagle(tmp_path / "eagle"))
    with pytest.raises(ForedraftError, match="num_hidden_layers is 2"):
        LLM(deep, draft=NAME)
    assert not hub.weights_requested()
    assert drafter_of(famous) == drafter_of(famous, method="eagle3") == NAME
    hub.requests.clear()
    assert (drafter_of(famous), hub.requests) == (NAME, [])


@pytest.mark.parametrize("cause", ["offline mode", "HTTP 503", "gated", "num_hidden_layers is 3"])
def test_auto_falls_back_from_a_published_drafter_with_one_notice(
    hub, famous, stranger, tmp_path, monkeypatch, caplog, cause
):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", cause == "offline mode")
    hub.failing, hub.gated = cause == "HTTP 503", cause == "gated"
    hub.publish(save_block_drafter(tmp_path / "deeper", num_target_layers=3))
    assert drafter_of(famous) == str(stranger)
    [notice] = caplog.messages
    assert all(part in notice for part in (f"Drafting with {stranger}", NAME, cause))
    assert len(hub.requests) <= 1 or not hub.failing  # A hub that is down is not asked again.
    assert not hub.weights_requested()
    with pytest.raises(ForedraftError, match=cause):
        LLM(famous, method="dflash")


@pytest.mark.parametrize("is_down", [False, True])
def test_each_published_drafter_is_tried_but_a_hub_that_is_down_only_once(hub, famous, monkeypatch, caplog, is_down):
    LLM(famous)
    published = [PublishedDrafter("Famous-1B", "dflash", name) for name in ("gone/first", "gone/second", NAME)]
    monkeypatch.setitem(FAMILIES, "llama", replace(FAMILIES["llama"], published_drafters=published))
    hub.failing = is_down
    hub.requests.clear()
    caplog.clear()
    assert drafter_of(famous) == NAME
    [notice] = caplog.messages
    assert ("gone/first" in notice, "gone/second" in notice) == (True, not is_down)
    assert len(hub.requests) == 2 - is_down
