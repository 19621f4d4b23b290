import atexit
import gc
import os
import queue
import signal
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from fake_hub import FakeHub
from huggingface_hub import constants
from hypothesis import settings
from tiny import save_tiny_model
from trained_cache import train_once

from foredraft.engine import modes
from foredraft.ops import _native
from foredraft.ops.cpu.backend import CpuBackend
from foredraft.runtime import devices
from foredraft.server import log

# OpenMP's threads spin while they wait. Beside another busy process, two are far slower than one.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)

settings.register_profile("foredraft", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("foredraft")


def pytest_itemcollected(item):
    for marker in item.iter_markers("slow_unless"):
        if any(item.callspec.params[name] not in quick for name, quick in marker.kwargs.items()):
            item.add_marker("slow")


def pytest_collection_finish():
    """Every full garbage collection would otherwise visit the million objects that the imports have made."""
    gc.freeze()
    atexit.register(gc.unfreeze)  # nanobind reports objects that outlive the interpreter as leaks.


@pytest.fixture(scope="session", autouse=True)
def own_share_of_cores():
    """The kernels' threads spin too. By default an engine would take every core, in each of xdist's workers."""
    share = max(1, devices.usable_cores() // int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1)))
    with mock.patch.object(devices, "usable_cores", return_value=share):
        yield


@pytest.fixture(scope="session", autouse=True)
def no_request_log():
    """A server in this process writes its log from a thread, also between tests, when pytest captures nothing."""
    with mock.patch.object(log, "_lines", queue.Queue):
        yield


@pytest.fixture(scope="session", autouse=True)
def interruptible():
    """A background job ignores SIGINT, and would pass that on to the processes that tests interrupt."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """The user's cost curves, registered drafters, defaults and Ollama's models would all change what a test does."""
    folders = {name: str(tmp_path_factory.mktemp("own")) for name in ("FOREDRAFT_CACHE", "OLLAMA_MODELS")}
    with mock.patch.dict(os.environ, FOREDRAFT_CONFIG="off", **folders):
        yield


@pytest.fixture(scope="session", autouse=True)
def untimed_steps():
    """No drafter pays on a tiny model, so by the real clock the engine would soon stop drafting."""
    with mock.patch.object(modes, "time", SimpleNamespace(perf_counter=lambda: 0.0)):
        yield


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = FakeHub()
    hub.publish(save_tiny_model(tmp_path / "first"))
    # The client has read HF_ENDPOINT and the like at import.
    settings = {
        "ENDPOINT": hub.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_TELEMETRY": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    yield hub
    hub.stop()


@pytest.fixture(scope="session", params=_native.instruction_sets())
def instruction_set(request):
    return request.param


@pytest.fixture(scope="session")
def cpu(instruction_set):
    """The native back end, once for each instruction set that this CPU has."""
    return CpuBackend(2, instruction_set)


@pytest.fixture(scope="session")
def target(tmp_path_factory):
    """A tiny model. As its own drafter it runs in 8 bits, so it is often right and sometimes wrong."""
    return save_tiny_model(tmp_path_factory.mktemp("target"))


@pytest.fixture(scope="session")
def trained(target, tmp_path_factory):
    """Both block drafters for the target in the papers' form, trained for a few seconds: often right."""
    options = "--method d2sd --calibration none --epochs 8 --learning-rate 0.004"
    return train_once("trained", target, tmp_path_factory.mktemp("trained"), *options.split())


@pytest.fixture(scope="session")
def calibrated(target, trained, tmp_path_factory):
    """The first of those, trained on with a previous-token head."""
    options = ["--init", trained, "--calibration", "previous", "--data", trained / "work/data", "--epochs", 4]
    return train_once("calibrated", target, tmp_path_factory.mktemp("calibrated"), *options, "--learning-rate", 0.004)


@pytest.fixture(scope="session")
def deep(tmp_path_factory):
    """A tiny model with a layer before the two that FlexDraft tunes."""
    return save_tiny_model(tmp_path_factory.mktemp("deep"), num_hidden_layers=3)


@pytest.fixture(scope="session")
def flexed(deep, tmp_path_factory):
    """A FlexDraft drafter for it in the paper's form, trained as `trained` is."""
    options = "--method flexdraft --calibration bonus --block-size 5 --mlp-size 128 --epochs 10 --learning-rate 0.01"
    return train_once("flexed", deep, tmp_path_factory.mktemp("flexed"), *options.split())


@pytest.fixture(scope="session")
def chained(deep, flexed, tmp_path_factory):
    """That drafter, trained on to calibrate each slot by the token before it."""
    options = ["--method", "flexdraft", "--calibration", "previous", "--init", flexed, "--data", flexed / "work/data"]
    options += ["--epochs", 4, "--learning-rate", 0.005]
    return train_once("chained", deep, tmp_path_factory.mktemp("chained"), *options)


@pytest.fixture(scope="session")
def stranger(tmp_path_factory):
    """A model with the target's tokenizer and nothing else in common: a useless drafter."""
    return save_tiny_model(tmp_path_factory.mktemp("stranger"), "qwen3", seed=1)
