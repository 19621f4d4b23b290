"""What a decoding step asks of the host, counted over a GPU that does nothing."""

import numpy as np
import pytest
from eagles import save_shallow_eagle
from own_drafters import add_mtp_head, save_assistant
from tiny import save_tiny_model

from benchmarks.null_device import NullDevice
from foredraft import LLM, D2SDSettings, FlexDraftSettings, SamplingParams
from foredraft.ops.cuda.kernels import pointwise
from foredraft.runtime.torch_devices import cuda_backend

PENALTIES = {"presence_penalty": 0.5, "frequency_penalty": 0.5, "repetition_penalty": 1.1}
METHODS = {
    "chain": ("target", "target", "chain"),
    "tree": ("target", "target", "tree"),
    "minedraft": ("target", "target", "minedraft"),
    "dflash": ("target", "calibrated", "dflash"),
    "d2sd": ("target", "trained", D2SDSettings(branches=2)),
    "flexdraft, parallel": ("deep", "flexed", FlexDraftSettings(mode="parallel")),
    "flexdraft, sequential": ("deep", "chained", FlexDraftSettings(mode="sequential")),
    "eagle3": ("target", "eagle", "tree"),
    "mtp": ("hybrid", "hybrid", "tree"),
    "assistant": ("gemma", "assistant", "tree"),
    "smc": ("target", "target", "smc"),
}


@pytest.fixture
def eagle(tmp_path):
    return save_shallow_eagle(tmp_path)


@pytest.fixture
def hybrid(tmp_path):
    add_mtp_head(model := save_tiny_model(tmp_path, "qwen3_5_moe_text"))
    return model


@pytest.fixture
def gemma(tmp_path):
    return save_tiny_model(tmp_path / "target", "gemma4_text")


@pytest.fixture
def assistant(gemma, tmp_path):
    return save_assistant(tmp_path / "assistant", gemma)


@pytest.mark.parametrize(("model", "draft", "method"), METHODS.values(), ids=METHODS)
def test_a_step_waits_once_and_launches_as_much_for_many_requests_as_for_one(request, model, draft, method):
    model, draft = map(request.getfixturevalue, (model, draft))
    params = SamplingParams(temperature=0.7, max_tokens=24, ignore_eos=True, logprobs=2, **PENALTIES)
    settings = {"method": method, "draft": draft, "draft_tokens": 2, "max_batch": 256, "cache_tokens": 1 << 16}
    with NullDevice() as device, LLM(model, device="cuda", **settings) as llm:
        runs = [device.decode(llm, requests, params, counts_operations=True) for requests in (1, 8, 256)]
    warm = [[step.counts for step in steps if not step.counts["captures"]] for steps in runs]
    assert max(step.tokens for step in runs[0]) > 1
    assert all(len(steps) >= 3 for steps in warm)
    assert all(counts["waits"] <= 1 for steps in warm for counts in steps)
    usual = [sorted(steps, key=lambda counts: counts.total())[len(steps) // 2] for steps in warm]
    assert usual[0] == usual[1] == usual[2]
    assert usual[0]["waits"] == 1
    assert usual[0]["passes"] > 1 or method == FlexDraftSettings(mode="parallel")
    assert all(counts["launches"] <= 4 * counts["replays"] <= 16 for steps in warm for counts in steps)


def test_the_device_counts_kernels_only_outside_graphs():
    def work(values):
        return (pointwise.apply("silu", pointwise.apply("silu", values)),)

    with NullDevice() as device:
        backend = cuda_backend("cuda", 1, graphs=True, row_invariant=True, kv_cache_dtype="fp16")
        device.counts.clear()
        for capture in (False, True, True, True):
            [result] = backend.launch(work, np.ones((1, 4), np.float32), capture=capture)
        assert not result.read().any()
    assert +device.counts == {"uploads": 4, "launches": 4, "captures": 1, "replays": 2, "waits": 1}
