"""The drafter's process, with a tiny model."""

import os
import signal
import sys

import psutil
import pytest
from drafter_processes import launch, start_for
from tiny import save_renumbered_model, save_tiny_model

from foredraft import ForedraftError
from foredraft.drafters.loading.trainable import BUNDLED
from foredraft.vllm_plugin import drafter_client as module
from foredraft.vllm_plugin.loading import load
from foredraft.vllm_plugin.placement import Placement

REPORT_GPUS = """
import os
from foredraft.vllm_plugin import drafter_main as m

def load(start):
    raise m.ForedraftError(os.environ["CUDA_VISIBLE_DEVICES"])

m.load = load
m.main()
"""


@pytest.fixture(scope="module")
def drafter(target):
    drafter = launch(target)
    yield drafter
    drafter.close()


def test_a_draft_reaches_only_the_text_that_it_was_made_for(drafter):
    texts = {name: [1, 2, 3] for name in ("same", "grown", "gone", "replaced")}
    drafter.sync(texts)
    assert drafter.submit(dict.fromkeys(texts, 3))
    drafter.sync({"same": [1, 2, 3], "grown": [1, 2, 3, 4]})
    drafter.sync({"same": [1, 2, 3], "grown": [1, 2, 3, 4], "replaced": [4, 5, 6]})
    assert {name: len(draft) for name, draft in drafter.collect().items()} == {"same": 3}
    assert drafter.collect() == {}


def test_no_job_is_sent_for_nothing(drafter):
    drafter.sync({"last token": [1]})
    assert not drafter.submit({"last token": 0})


def test_a_late_drafter_is_left_behind_and_a_stuck_one_is_ended(target, caplog, monkeypatch):
    drafter = launch(target, deadline=0.2)
    os.kill(drafter.pid, signal.SIGSTOP)
    drafter.sync({"a": [1, 2, 3], "more than a pipe holds": [1] * 1_000_000})
    drafter.submit({"a": 2})
    assert drafter.collect() == {}
    assert "missed its deadline of 0.2 s" in caplog.text
    assert not drafter.submit({"a": 2})

    os.kill(drafter.pid, signal.SIGCONT)
    while not (drafts := drafter.collect()):
        assert drafter.close.alive
    assert len(drafts["a"]) == 2

    monkeypatch.setattr(module, "_STUCK_SECONDS", 0)
    os.kill(drafter.pid, signal.SIGSTOP)
    assert drafter.submit({"a": 2})
    assert drafter.collect() == drafter.collect() == {}
    assert "has not answered" in caplog.text
    assert not psutil.pid_exists(drafter.pid)


def test_a_drafter_that_raises_costs_only_drafts(target, caplog, monkeypatch):
    faulty = "from foredraft.vllm_plugin import draft_model as d, drafter_main as m; "
    faulty += "d.DraftModel.draft = lambda *_: 1 / 0; m.main()"
    monkeypatch.setattr(module, "_COMMAND", (sys.executable, "-c", faulty))
    drafter = launch(target)
    for _ in range(3):
        drafter.sync({"a": [1, 2, 3]})
        drafter.submit({"a": 2})
        assert drafter.collect() == {}
    assert [record.getMessage().count("ZeroDivisionError") for record in caplog.records] == [1]
    assert not drafter.ready
    assert not psutil.pid_exists(drafter.pid)


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="needs Linux")
def test_it_keeps_to_its_cores_and_ends_when_dropped(target):
    core = max(os.sched_getaffinity(0))
    drafter = launch(target, cores=[core], threads=2)
    process = psutil.Process(drafter.pid)
    assert all(os.sched_getaffinity(thread.id) == {core} for thread in process.threads())
    del drafter
    assert not process.is_running()


def test_a_drafter_with_another_tokenizer_drafts_in_the_targets_tokens(drafter, target, tmp_path):
    other, drafts = launch(target, draft=str(save_renumbered_model(tmp_path / "other", target))), []
    for client in (drafter, other):
        client.sync({"text": list(b"Once upon a time")})
        client.submit({"text": 3})
        drafts.append(client.collect()["text"])
    other.close()
    assert drafts[0] == drafts[1]


def test_a_drafter_that_cannot_load_is_refused_and_leaves_no_process(target, tmp_path):
    before = psutil.Process().children()
    with pytest.raises(ForedraftError, match=r"did not start: .* has no model.safetensors"):
        launch(target, draft=str(tmp_path))
    assert psutil.Process().children() == before


def test_it_sees_no_gpu_but_its_own(drafter, target, monkeypatch):
    assert psutil.Process(drafter.pid).environ()["CUDA_VISIBLE_DEVICES"] == ""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-aa,GPU-bb")
    monkeypatch.setattr(module, "_COMMAND", (sys.executable, "-c", REPORT_GPUS))
    with pytest.raises(ForedraftError, match=r"did not start on cuda:1: GPU-bb$"):
        launch(target, Placement("cuda:1", "GPU-bb"))


@pytest.mark.parametrize(
    ("shared_bytes", "settings", "named"),
    [
        (None, {"cache_tokens": 10**15}, "lower cache_tokens to that, or free some memory"),
        (1 << 30, {"cache_tokens": 10**8}, "lower cache_tokens to that, or lower gpu_memory_utilization"),
        (1 << 20, {}, "needs 0.3 GiB, and 0.0 GiB is free; lower gpu_memory_utilization"),
    ],
)
def test_what_does_not_fit_is_refused_with_a_remedy(target, shared_bytes, settings, named):
    with pytest.raises(ForedraftError, match=named):
        load(start_for(target, Placement(shared_bytes=shared_bytes), **settings))


def test_a_drafter_that_reads_hidden_states_is_refused(target):
    with pytest.raises(ForedraftError, match="is a block drafter, which needs the target's hidden states"):
        load(start_for(target, draft=str(BUNDLED / "SmolLM2-135M-Instruct")))


def test_a_drafter_with_recurrent_layers_is_refused(target, tmp_path):
    with pytest.raises(ForedraftError, match="has recurrent states"):
        load(start_for(target, draft=str(save_tiny_model(tmp_path, "qwen3_5_moe_text"))))
