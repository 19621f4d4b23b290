"""What training asks of the engine on a GPU: the target's hidden states, and measuring a drafter."""

import pytest
import torch
from flex import assert_a_replay_has_the_papers_states
from tiny import save_tiny_model
from training import random_entries, train

from benchmarks.null_device import NullDevice
from foredraft.drafters.block.dflash.kind import make_drafter
from foredraft.drafters.block.dflash.weights import load_block_model
from foredraft.drafters.loading.kinds import open_drafter
from foredraft.methods import D2SDSettings
from foredraft.models.source import ModelSource
from foredraft.ops.cpu.backend import CpuBackend
from foredraft.runtime import devices
from foredraft.runtime.footprint import Planned
from foredraft.runtime.torch_devices import cuda_backend
from foredraft.train.data.corpus import Corpus, Sample
from foredraft.train.data.recompute import RecomputedStates
from foredraft.train.recipes.flexdraft_replay import replaying_drafter
from foredraft.train.replay import pages_needed, papers_form, replay
from foredraft.train.trainer.distributed import Processes


def recomputed(model, backend, quantize=None):
    source = ModelSource(model)
    layers = [0, len(source.config.layers) - 1]
    return RecomputedStates(Planned(source, backend, quantize), layers, 99, torch.device(backend.device))


@pytest.mark.parametrize(
    ("family", "quantize"), [("llama", "int4"), ("gemma4_text", None), ("qwen3_5_moe_text", None), ("lfm2", None)]
)
def test_recomputed_states_agree_with_the_cpus(cuda, tmp_path, family, quantize):
    model = save_tiny_model(tmp_path / "model", family)
    texts = [(entry, entry.length - 1) for entry in random_entries(tmp_path, [26, 2, 7])]
    backends = cuda(cuda_graphs=False, row_invariant=False), CpuBackend(1)
    actual, expected = (recomputed(model, backend, quantize).prepare(texts)().cpu().float() for backend in backends)
    assert ((actual - expected).norm(dim=1) / expected.norm(dim=1)).max() < (0.05 if quantize else 0.01)


def test_recomputing_never_waits_and_launches_as_much_for_many_texts_as_for_few(target, tmp_path):
    texts, counts = [(entry, 20) for entry in random_entries(tmp_path, [21] * 256)], []
    with NullDevice() as device:
        states = recomputed(target, cuda_backend("cuda", 1, graphs=False, row_invariant=False, kv_cache_dtype="fp16"))
        for some in (texts[:4], texts):
            device.counts.clear()
            run = states.prepare(some)
            assert not device.counts
            run()
            counts.append(+device.counts)
    assert counts[0] == counts[1]
    assert (counts[0]["waits"], counts[0]["uploads"], counts[0]["passes"]) == (0, 1, 1)


@pytest.mark.parametrize(("model", "drafter"), [("target", "trained"), ("deep", "flexed")])
def test_a_replay_takes_the_steps_that_it_takes_on_the_cpu(cuda, request, model, drafter):
    target, folder = ModelSource(request.getfixturevalue(model)), request.getfixturevalue(drafter)
    source, pages = open_drafter(folder), pages_needed(99)
    layers = source.config.input_layers(target.config) if drafter == "flexed" else source.config.aux_hidden_layers
    width = len(layers) * target.config.hidden_size
    entries = [entry for entry in Corpus(folder / "work/data").entries if entry.reply_length > 9][:2]
    samples = [
        Sample(each.number, each.tokens()[:end], each.reply_start, each.states(end - 1)[:, :width])
        for each, end in zip(entries, (entries[0].reply_start + 4, entries[1].reply_start + 7), strict=True)
    ]

    def counts(backend):
        if drafter == "flexed":
            method = papers_form("flexdraft", 3)
            return replay(replaying_drafter(source, target, method, backend, pages), method, samples, backend, pages)
        method = papers_form(D2SDSettings(branches=1), 3)
        models = [load_block_model(source, target, None, backend, pages, quantize="int8")]
        return replay(make_drafter(method, 259, models), method, samples, backend, pages)

    expected = counts(CpuBackend(1))
    assert counts(cuda(cuda_graphs=False, row_invariant=False)) == expected
    assert any(count.tokens > count.steps for count in expected.values())


def test_a_flexdraft_replay_carries_recurrent_states_from_step_to_step(cuda, tmp_path):
    assert_a_replay_has_the_papers_states(tmp_path, "qwen3_5_text", cuda(cuda_graphs=False, row_invariant=False))


@pytest.mark.skipif(torch.cuda.is_available(), reason="test_real_gpu.py trains on the real one")
def test_a_run_on_a_small_gpu_stores_no_states_and_quantises_the_target(target, tmp_path, monkeypatch, capsys):
    """The GPU does nothing, so this follows only the run's course."""
    monkeypatch.setattr(devices, "has_nvidia_driver", lambda: True)
    monkeypatch.setattr(Processes, "gpu_bytes", lambda self: 1e9)
    with NullDevice():
        train(target, out := tmp_path / "out", "--device", "auto", "--epochs", 0.5, "--max-tokens", 8, prompts=12)
    entries = Corpus(out / "work/data").entries
    assert (len(entries), {entry.shard.has_states for entry in entries}) == (12, {False})
    assert "on cuda (interpreted), with the model in int4" in capsys.readouterr().out
