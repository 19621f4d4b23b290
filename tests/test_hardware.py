"""Which device is chosen and what fits on it, on imitated machines."""

import json
import re
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from engines import engine_of, greedy
from tiny import VOCAB_SIZE, save_tiny_model

from foredraft import LLM, ForedraftError, cli
from foredraft.drafters.loading.protocol import Needs
from foredraft.models.source import ModelSource
from foredraft.ops.dtype import DType
from foredraft.ops.reference.backend import ReferenceBackend
from foredraft.runtime import devices as hardware
from foredraft.runtime import footprint, torch_devices
from foredraft.runtime.devices import DeviceConfig
from foredraft.runtime.footprint import Footprint, Limits
from foredraft.runtime.plan import plan_memory, plan_target

LIMITS = Limits(max_batch=None, max_context=None, cache_tokens=None)
CARD = (24 << 30) - (512 << 20)  # What is free of 24 GB beside CUDA's own context.
QWEN_27B = {
    "model_type": "qwen3_5_text",
    "vocab_size": 248320,
    "hidden_size": 5120,
    "intermediate_size": 17408,
    "num_hidden_layers": 64,
    "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 16,
    "num_attention_heads": 24,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 48,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "max_position_embeddings": 262144,
    "tie_word_embeddings": False,
    "dtype": "bfloat16",
}


@pytest.fixture
def gpus(monkeypatch):
    """Two of them. Their back end is a stand-in that can be planned with, but not run."""
    state = SimpleNamespace(capability=(9, 0), free={0: 10**10, 1: 10**10}, host=10**11, broken=False)

    class Backend(ReferenceBackend):
        quantizes, prefill_rows = True, 1024

        def __init__(self, device, threads, *, graphs, row_invariant, kv_cache_dtype):
            super().__init__(device=device, kv_cache_dtype=kv_cache_dtype)
            self.accelerated = True

        def matrix_bytes(self, outputs, inputs, dtype, *, gated=False):
            bits = {DType.Q4_0: 4.8, DType.Q8_0: 8.5, DType.F32: 32}.get(dtype, 16)
            return int((1 + gated) * outputs * inputs * bits / 8)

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
    monkeypatch.setattr(footprint, "available_bytes", lambda: state.host)
    return state


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Qwen3.5-27B's config, without its weights."""
    folder = save_tiny_model(tmp_path_factory.mktemp("large"), "qwen3_5_text")
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | QWEN_27B))
    return folder


def planned(
    model, *, quantize=None, drafter_bytes=0, kv_cache_dtype="fp16", device="cuda", draft_device=None, **limits
):
    """The memory plan, and the bytes that it gives to the target."""
    source, limits = ModelSource(model), replace(LIMITS, **limits)
    source.header = None
    config = DeviceConfig(device=device, draft_device=draft_device, kv_cache_dtype=kv_cache_dtype)
    target, chosen = plan_target(source, config, limits, quantize=quantize)
    drafter = Footprint("drafter", chosen.drafter, lambda _: Needs(weight_bytes=drafter_bytes), runs_apart=True)
    memory = plan_memory(target, limits, drafter if drafter_bytes else None)
    transient = target.footprint.transient_bytes(memory.transient) if memory.transient else 0
    return memory, target.footprint.needs.weight_bytes + memory.pages * memory.page_bytes + transient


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
    gpus.free[1] = footprint.GPU_WORKING_BYTES + 100 * 10**6
    model, chosen = plan_target(ModelSource(target), DeviceConfig(draft_device="cuda:1"), LIMITS, quantize=None)
    drafter = Footprint("drafter", chosen.drafter, lambda _: Needs(weight_bytes=0, page_bytes=10**6))
    assert plan_memory(model, LIMITS, drafter).pages == 50
    with pytest.raises(ForedraftError, match="no GPU 2; the last is cuda:1"):
        devices(target, device="cuda:2")


def test_a_27b_model_has_a_long_context_on_24_gb_with_the_8_bit_cache(large, gpus):
    gpus.free[0] = CARD
    (short, _), (long, taken) = (planned(large, quantize="int4", kv_cache_dtype=each) for each in ("fp16", "int8"))
    assert long.max_context > max(80_000, 1.85 * short.max_context)
    assert long.max_batch > 1
    assert 0.95 * CARD < taken + footprint.GPU_WORKING_BYTES < CARD


def test_a_gpu_has_a_large_batch_and_large_chunks_where_they_leave_it_room(target, large, gpus):
    gpus.free[0] = 80 * 10**9
    assert [planned(target, device=device)[0].max_batch for device in ("cuda", "cpu")] == [256, 16]
    assert planned(target, max_batch=3)[0].max_batch == 3
    memory, taken = planned(large, quantize="int4")
    assert (memory.max_context, memory.transient.prefill_rows) == (262144, 1024)
    assert (memory.max_batch, memory.transient.states) == (26, 2 * 26 + 2)  # Two states are left for checkpoints.
    assert taken < 0.75 * gpus.free[0]


REMEDIES = {
    r"kv_cache_dtype='(\w+)'": "kv_cache_dtype",
    r"quantize='(\w+)'": "quantize",
    r"max_context[a-z_ ]* to (\d+)": "max_context",
    r"cache_tokens to (\d+)": "cache_tokens",
    r"no drafter()": "drafter_bytes",
    r"draft_device='(\w+)'": "draft_device",
    r" device='(\w+)'": "device",
}


@pytest.mark.parametrize(
    ("free", "host", "settings", "expected"),
    [
        (CARD, 10**11, {}, ["quantize", "device"]),
        (CARD, 10**10, {"quantize": "int8"}, ["quantize"]),
        (CARD, 10**10, {"quantize": "int4", "max_context": 80_000}, ["max_context", "kv_cache_dtype"]),
        (CARD, 10**10, {"quantize": "int4", "cache_tokens": 200_000}, ["cache_tokens"]),
        (
            CARD,
            10**10,
            {"quantize": "int4", "cache_tokens": 200_000, "max_context": 150_000},
            ["max_context cache_tokens"],
        ),
        (CARD, 10**10, {"max_context": 200_000}, ["quantize max_context"]),
        (CARD, 10**10, {"quantize": "int4", "drafter_bytes": 7e9}, ["drafter_bytes", "draft_device"]),
        (12 * 10**9, 10**10, {}, [""]),
    ],
    ids=str,
)
def test_a_model_that_does_not_fit_is_told_what_would(large, gpus, free, host, settings, expected):
    gpus.free[0], gpus.host = free, host
    with pytest.raises(ForedraftError) as caught:
        planned(large, **settings)
    facts, remedies = str(caught.value).split("; ")
    needed, available, missing = map(float, re.findall(r"([\d.]+) GB", facts))
    assert (available, missing) == (round(free / 1e9, 1), pytest.approx(needed - available, abs=0.11))
    named = []
    for remedy in re.split(r", (?:or )?(?=use|lower)", remedies):
        found = {name: match[1] for pattern, name in REMEDIES.items() if (match := re.search(pattern, remedy))}
        named.append(" ".join(found))
        if found:
            planned(large, **settings | {name: int(text) if text.isdigit() else text for name, text in found.items()})
        else:
            assert re.fullmatch(r"use a model of at most 1\d\.\d billion parameters, in 4 bits\.", remedy)
    assert named == expected


@pytest.mark.parametrize(
    ("free", "remedy"), [(CARD, "its Q4_0 file"), (16e9, r"a smaller file, .* \(3\.\d bits each\)")]
)
def test_a_quantised_file_that_does_not_fit_is_told_of_a_smaller_one(large, gpus, free, remedy):
    gpus.free[0], source = free, ModelSource(large)
    source.header, source.quantized = None, DType.Q8_0
    with pytest.raises(ForedraftError, match=f"is missing; use {remedy}, or use device='cpu'"):
        plan_target(source, DeviceConfig(device="cuda"), LIMITS, quantize=None)


def test_a_model_that_fits_nowhere_is_not_said_to_run_on_the_cpu(large, gpus, caplog):
    gpus.host = 10**10
    with pytest.raises(ForedraftError, match=r"on cuda:0 .* The CPU cannot run it: .* is missing"):
        planned(large, device="auto")
    with pytest.raises(ForedraftError, match=r"^There is no GPU 2; the last is cuda:1\.$"):
        planned(large, device="auto", draft_device="cuda:2")
    assert not caplog.text


def test_a_driver_without_pytorchs_cuda_build_is_a_notice(target, gpus, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert cli.run(["generate", "-m", str(target), "--method", "plain", "--max-tokens", "1", "--no-stdin", "a"]) == 0
    assert "note: Running on the CPU. PyTorch finds no NVIDIA GPU; install its CUDA" in capsys.readouterr().err


def test_a_program_that_sets_up_no_logging_hears_of_a_missing_pytorch(target):
    program = (
        "import sys; sys.modules['torch'] = None; from foredraft import LLM; from foredraft.runtime import devices; "
        "devices.has_nvidia_driver = lambda: True; LLM(sys.argv[1], method='plain')"
    )
    said = subprocess.run([sys.executable, "-c", program, target], capture_output=True, text=True, check=True).stderr
    assert "Running on the CPU. A GPU needs torch" in said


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
