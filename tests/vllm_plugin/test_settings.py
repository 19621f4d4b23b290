import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from foredraft import ForedraftError
from foredraft.vllm_plugin.settings import read_settings
from foredraft.vllm_plugin.support import check_version

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]


@pytest.mark.parametrize(
    ("given", "named"),
    [
        ({"darft": "a/b"}, "no setting 'darft'"),
        ({"draft": ""}, "No drafter is named"),
        ({"draft": 3}, "draft must be a string"),
        ({"draft_device": "gpu"}, "no draft_device 'gpu'"),
        ({"draft_device": 1}, "no draft_device 1"),
        ({"draft_device": "cuda:-1"}, "no draft_device 'cuda:-1'"),
        ({"device": "cpu", "draft_device": "cuda"}, "set only one"),
        ({"cores": "2-3"}, "cores must be a list"),
        ({"cores": []}, "cores must be a list"),
        ({"cores": [100_000]}, "each of cores"),
        ({"threads": 0}, "threads"),
        ({"cache_tokens": 1.5}, "cache_tokens"),
        ({"deadline": 0}, "deadline"),
        ({"deadline": float("nan")}, "deadline"),
        ({"deadline": "1"}, "deadline"),
        ({"adaptive": "false"}, "adaptive"),
    ],
)
def test_a_bad_setting_is_refused_by_name(given, named):
    with pytest.raises(ForedraftError, match=named):
        read_settings({"foredraft": {"draft": "a/b", **given}}, needs_draft=True)


def test_device_is_another_name_for_draft_device():
    assert read_settings({"foredraft": {"draft_device": "cuda:1"}}, needs_draft=False).device == "cuda:1"
    assert read_settings({"foredraft": {"device": "cpu"}}, needs_draft=False).device == "cpu"


def test_other_plugins_settings_are_left_alone():
    assert read_settings({"other": {"threads": 0}}, needs_draft=False).threads is None
    with pytest.raises(ForedraftError, match="must be a dict"):
        read_settings({"foredraft": "a/b"}, needs_draft=False)


@pytest.mark.parametrize("version", ["0.9.2", "0.31.9", "0.32.0+cpu", "0.33.1", "0.35.2", "0.36.1", "0.37.0", "1.0.0"])
def test_the_extra_and_the_check_agree_on_versions(version):
    """Any other version is old, or is judged by its interfaces, and no vLLM is installed here."""
    (extra,) = PROJECT["optional-dependencies"]["vllm"]
    if version in Requirement(extra).specifier:
        check_version(version, "MineDraftScheduler")
    else:
        with pytest.raises(ForedraftError, match=f"does not support vLLM {version}"):
            check_version(version, "MineDraftScheduler")


def test_vllm_finds_nothing_to_load_by_itself():
    assert not [group for group in PROJECT.get("entry-points", {}) if group.startswith("vllm")]


@pytest.mark.parametrize(
    ("name", "good", "bad"), [("LookupProposer", "0.33.0", "0.34.0"), ("MineDraftWorker", "0.34.0", "0.33.0")]
)
def test_proposers_end_where_the_worker_begins(name, good, bad):
    check_version(good, name)
    with pytest.raises(ForedraftError, match=f"{name} does not support vLLM {bad}"):
        check_version(bad, name)


def test_a_wrong_version_is_refused_before_its_internals_are_imported(tmp_path):
    (tmp_path / "vllm.py").write_text('__version__ = "dev"')
    code = "from foredraft.vllm_plugin import MineDraftScheduler"
    result = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert "ForedraftError: MineDraftScheduler does not support vLLM dev" in result.stderr
