"""Which device is chosen, on imitated machines."""

import sys
from types import SimpleNamespace

import pytest
import torch
from engines import engine_of, greedy
from tiny import VOCAB_SIZE, save_tiny_model

from foredraft import LLM, ForedraftError
from foredraft.models.source import ModelSource
from foredraft.ops.rows import PAGE_SIZE
from foredraft.runtime import devices as hardware
from foredraft.runtime import plan, torch_devices
from foredraft.runtime.devices import DeviceConfig
from foredraft.runtime.plan import Footprint, Limits, plan_memory, plan_target

LIMITS = Limits(max_batch=16, max_context=None, cache_tokens=None)


@pytest.fixture
def gpus(monkeypatch):
    """Two of them. Their back end is a stand-in that can be planned with, but not run."""
    state = SimpleNamespace(capability=(9, 0), free={0: 10**10, 1: 10**10}, broken=False)

    class Backend:
        accelerated, quantizes = True, True
        prefill_rows = 1024

        def __init__(self, device, threads, **settings):
            self.device = str(device)

        def page_bytes(self, shape):
            return 10**6

        def state_bytes(self, shape):
            return 0

        def try_out(self):
            if state.broken:
                raise ForedraftError("Triton cannot run a kernel.")

    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setitem(sys.modules, "foredraft.ops.cuda.backend", SimpleNamespace(CudaBackend=Backend))
    for name, value in {"is_available": True, "device_count": 2, "current_device": 0}.items():
        monkeypatch.setattr(torch.cuda, name, lambda value=value: value)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: state.capability)
    monkeypatch.setattr(hardware, "has_nvidia_driver", lambda: True)
    monkeypatch.setattr(torch_devices, "free_bytes", lambda device: state.free[torch.device(device).index])
    return state


def devices(model, quantize=None, **device_config):
    _, chosen = plan_target(ModelSource(model), DeviceConfig(**device_config), LIMITS, quantize=quantize)
    return str(chosen.target.device), str(chosen.drafter.device)


def test_auto_takes_the_gpu_and_the_drafter_follows_unless_told(target, gpus, caplog):
    assert devices(target) == devices(target, draft_device="auto") == ("cuda:0", "cuda:0")
    assert devices(target, draft_device="cuda:1") == ("cuda:0", "cuda:1")
    assert devices(target, device="cuda:1", draft_device="cpu") == ("cuda:1", "cpu")
    assert devices(target, "int8") == ("cuda:0", "cuda:0")
    assert devices(target, device="cpu") == ("cpu", "cpu")
    assert not caplog.text


@pytest.mark.parametrize(
    ("change", "quantize", "cause"),
    [
        ({"free": {0: 10**9}}, None, "of memory on cuda:0"),
        ({"capability": (7, 5)}, None, "this GPU has 7.5"),
        ({"broken": True}, None, "Triton cannot"),
    ],
)
def test_what_is_an_error_on_a_named_gpu_is_a_notice_under_auto(target, gpus, caplog, change, quantize, cause):
    vars(gpus).update(change)
    assert devices(target, quantize) == ("cpu", "cpu")
    [notice] = caplog.messages
    assert notice.startswith("Running on the CPU.")
    assert cause in notice
    with pytest.raises(ForedraftError, match=cause):
        devices(target, quantize, device="cuda")


def test_the_fuller_device_limits_the_cache(target, gpus):
    gpus.free[1] = plan._GPU_WORKING_BYTES + 21 * 10**6
    planned, chosen = plan_target(ModelSource(target), DeviceConfig(draft_device="cuda:1"), LIMITS, quantize=None)
    memory = plan_memory(planned, LIMITS, Footprint("drafter", chosen.drafter, planned.footprint.needs))
    assert (memory.pages, memory.max_context) == (10, 10 * PAGE_SIZE)
    with pytest.raises(ForedraftError, match="no GPU 2; the last is cuda:1"):
        devices(target, device="cuda:2")


def test_a_mac_stays_on_the_cpu_kernels(target, monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert isinstance(engine_of(LLM(target, method="plain", cuda_graphs=True)).target.backend, hardware.CpuBackend)
    assert not caplog.text


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"device": "cuda"}, "finds no NVIDIA GPU"),
        ({"device": "meta"}, "cannot use the device 'meta'"),
        ({"device": "gpu"}, "no device 'gpu'"),
        ({"device": None}, "no device None"),
        ({"device": "reference", "quantize": "int8"}, "no quantised layers"),
        ({"kv_cache_dtype": "fp8"}, "no kv_cache_dtype 'fp8'; use fp16 or int8"),
        ({"cuda_graphs": "yes"}, "True or False"),
    ],
    ids=str,
)
def test_refusals(target, monkeypatch, settings, cause):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(ForedraftError, match=cause):
        LLM(target, method="plain", **settings)


def test_another_device_gets_the_reference_back_end_and_all_of_a_pass(tmp_path, monkeypatch):
    """PyTorch's meta device computes nothing, but refuses to mix its tensors with the CPU's."""
    fetched = []

    def fetch(tensor):
        fetched.append((tensor.device.type, *tensor.shape))
        return torch.zeros(tensor.shape)

    model = save_tiny_model(tmp_path, "qwen3", attention_bias=True)
    monkeypatch.setattr(torch.Tensor, "cpu", fetch)
    llm = LLM(model, method="plain", device="meta")
    assert engine_of(llm).target.backend.name == "reference (meta)"
    llm.generate("ab", greedy(2))
    assert fetched[1:] == [("meta", 1, VOCAB_SIZE)] * 2
