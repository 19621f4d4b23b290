"""`models`, `pull` and `rm`."""

import json
import shutil

import pytest
from fake_hub import NAME
from gguf_files import convert
from tiny import save_tiny_model

from foredraft import LLM
from foredraft.checkpoints import packed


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


def test_a_users_file_runs_under_any_name_and_loses_only_its_packed_copy(command, listed, whole_blocks, tmp_path):
    blob = shutil.move(convert(whole_blocks, tmp_path / "m.gguf", "Q8_0"), tmp_path / "sha256-0123")
    LLM(blob, method="plain").close()
    assert list(listed()) == [str(blob)]
    assert command("rm", blob).status == 0
    assert (listed(), blob.exists()) == ({}, True)
