"""The drafter's process, with a tiny model."""

import os
import signal
import sys

import psutil
import pytest
from tiny import save_renumbered_model

from foredraft import ForedraftError
from foredraft.vllm_plugin import drafter_client as module
from foredraft.vllm_plugin.drafter_client import DrafterClient
from foredraft.vllm_plugin.messages import Start
from foredraft.vllm_plugin.planner import Planner
from foredraft.vllm_plugin.settings import PluginSettings


def launch(target, **settings):
    settings = PluginSettings(**{"draft": str(target), "deadline": 60, **settings})
    start = Start(settings=settings, tokenizer=str(target), tokenizer_revision=None, vocabulary=256, most_tokens=4096)
    return DrafterClient(start, Planner(3, adaptive=True, may_overlap=True), may_share=lambda key: False)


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
    faulty = "from foredraft.vllm_plugin import drafter_main as m; m.DraftModel.draft = lambda *_: 1 / 0; m.main()"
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
