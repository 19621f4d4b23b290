"""`models`, `pull` and `rm`."""

import json
import os
import shutil
from pathlib import Path

import pytest
from fake_hub import NAME
from gguf_files import convert
from tiny import save_tiny_model

from foredraft import LLM
from foredraft.checkpoints import packed
from foredraft.runtime.inventory import find_stored


@pytest.fixture
def listed(command, hub, tmp_path, monkeypatch):
    monkeypatch.setenv("FOREDRAFT_CACHE", str(tmp_path / "own"))
    monkeypatch.setattr(packed, "_FEWEST_PARAMETERS", 0)
    return lambda: {each.pop("model"): each for each in map(json.loads, command("models", "--json").out.splitlines())}


@pytest.fixture(scope="module")
def whole_blocks(tmp_path_factory):
    """A tiny model whose sizes suit Q8_0."""
    return save_tiny_model(tmp_path_factory.mktemp("blocks"), intermediate_size=128)


def test_a_pulled_model_is_listed_starts_offline_and_is_removed_only_with_consent(command, hub, listed, tmp_path):
    assert "no models on disk" in command("models").err
    assert command("pull", NAME).status == 0
    hub.requests.clear()
    LLM(NAME, quantize="int8", method="plain").close()
    model = listed()[NAME]
    assert model["bytes"] == sum(map(len, hub.revisions[hub.latest].values()))
    assert (list(model["packed"]), model["drafter"], hub.requests) == (["int8"], "lookup", [])
    assert command("models").out.splitlines()[1].split()[::3] == [NAME, "int8", "lookup"]

    assert "add --yes" in command("rm", NAME).err
    assert listed() == {NAME: model}
    assert command("rm", NAME, "--packed").status == 0
    assert listed() == {NAME: model | {"packed": {}}}
    assert command("rm", NAME, "--yes").status == 0
    assert (listed(), list((tmp_path / "cache").glob("models--*"))) == ({}, [])
    assert "nothing is stored" in command("rm", NAME).err


def test_one_gguf_file_of_a_repository_is_removed_alone(command, hub, listed, whole_blocks, tmp_path):
    (folder := tmp_path / "converted").mkdir()
    for kind in ("Q8_0", "F16"):
        convert(whole_blocks, folder / f"m-{kind}.gguf", kind)
    hub.publish(folder)
    for kind in ("Q8_0", "F16"):
        command("pull", f"{NAME}:{kind}")
    assert set(listed()) == {f"{NAME}:Q8_0", f"{NAME}:F16"}
    command("rm", f"{NAME}:q8_0", "-y")
    assert set(listed()) == {f"{NAME}:F16"}
    assert len(list((tmp_path / "cache").glob("models--*/blobs/*"))) == 1


def store(cache, repository, files):
    """Lays files out as the hub's client does. Each value is the name of a blob, or a path for the blob to link to."""
    folder = cache / f"models--{repository.replace('/', '--')}"
    (folder / "blobs").mkdir(parents=True)
    for name, content in files.items():
        blob = folder / "blobs" / Path(content).name
        blob.write_bytes(bytes(1000)) if isinstance(content, str) else blob.symlink_to(content)
        (folder / "snapshots/abc" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "snapshots/abc" / name).symlink_to(blob)
    return folder


def remaining(folder):
    return {
        path.relative_to(folder / "snapshots/abc").as_posix()
        for path in folder.glob("snapshots/**/*.*")
        if path.exists()
    }


@pytest.mark.parametrize("other", ["model.safetensors", "pytorch_model.bin", "onnx/model.onnx", "m-Q8_0.gguf"])
def test_only_the_named_file_is_removed(command, hub, listed, tmp_path, other):
    folder = store(tmp_path / "cache", "o/n", {"config.json": "a", other: "b", "m-Q4_0.gguf": "c"})
    assert "GB  m-Q4_0.gguf\nerror: " in command("rm", "o/n:Q4_0").err
    assert (find_stored("o/n:Q4_0")[1].nbytes, find_stored("o/n")[1].nbytes) == (1000, 3000)
    assert command("rm", "o/n:Q4_0", "-y").status == 0
    assert (remaining(folder), sorted(os.listdir(folder / "blobs"))) == ({"config.json", other}, ["a", "b"])


def test_a_blob_stays_while_another_name_or_the_user_has_it(command, hub, listed, tmp_path):
    cache, own = tmp_path / "cache", tmp_path / "mine/blobs/own"
    for path in (shared := cache / "blobs/ab/abcd", own):
        path.parent.mkdir(parents=True)
        path.write_bytes(bytes(500))
    first = store(cache, "o/n", {"a/m.gguf": "same", "b/m.gguf": "same", "x-Q4_0.gguf": shared, "x-F16.gguf": own})
    second = store(cache, "o/copy", {"x-Q4_0.gguf": shared})
    command("rm", "o/n/a/m.gguf", "-y")
    assert remaining(first) == {"b/m.gguf", "x-Q4_0.gguf", "x-F16.gguf"}
    assert find_stored("o/n")[1].nbytes == 1000
    command("rm", "o/n", "-y")
    assert (first.exists(), own.exists(), remaining(second)) == (False, True, {"x-Q4_0.gguf"})
    assert find_stored("o/copy:Q4_0")[1].listing() == {"x-Q4_0.gguf": 500}
    command("rm", "o/copy:Q4_0", "-y")
    assert not shared.exists()


def test_a_users_file_runs_under_any_name_and_loses_only_its_packed_copy(command, listed, whole_blocks, tmp_path):
    blob = shutil.move(convert(whole_blocks, tmp_path / "m.gguf", "Q8_0"), tmp_path / "sha256-0123")
    LLM(blob, method="plain").close()
    assert list(listed()) == [str(blob)]
    assert command("rm", blob).status == 0
    assert (listed(), blob.exists()) == ({}, True)
