"""The vLLM plugin's drafter on the CUDA back end."""

from multiprocessing.connection import Pipe
from threading import Thread

import pytest
from drafter_processes import GPU, start_for
from tiny import save_renumbered_model

from benchmarks.null_device import NullDevice
from foredraft.vllm_plugin import drafter_main
from foredraft.vllm_plugin.draft_model import DraftModel
from foredraft.vllm_plugin.loading import load
from foredraft.vllm_plugin.messages import Changes, Job


def begin(model, texts):
    for number, tokens in texts.items():
        model.open(number, shared=False)
        model.extend(number, tokens)
    while model.prefill_chunk():
        pass


@pytest.mark.parametrize("translates", [False, True])
def test_the_drafts_are_those_of_the_cpu(target, tmp_path, monkeypatch, translates):
    """Three sequences are padded to four, and the first owns the page that the padding names."""
    monkeypatch.setattr(DraftModel, "warm_up", lambda *_: None)
    draft = str(save_renumbered_model(tmp_path / "other", target) if translates else target)
    gpu, cpu = (load(start_for(target, placement, draft=draft)) for placement in (GPU, None))
    assert gpu.backend.accelerated
    lengths = {0: 2} if translates else {0: 2, 1: 1, 2: 2}
    texts = [b"Once upon a time, there was a small cat", b"a", b"The end"]
    for model in (gpu, cpu):
        begin(model, {number: list(texts[number]) for number in lengths})
    for _ in range(2):
        drafts = cpu.draft(lengths)
        assert {number: len(draft) for number, draft in drafts.items()} == lengths
        assert gpu.draft(lengths) == drafts
        for model in (gpu, cpu):
            for number, draft in drafts.items():
                model.extend(number, [*draft[:1], ord(" ")])


def test_after_warming_up_a_job_is_one_replay_and_one_wait_for_any_batch(target):
    with NullDevice() as device:
        model = load(start_for(target, GPU, max_requests=24, cache_tokens=1 << 12))
        begin(model, {number: [7] * 40 for number in range(24)})
        model.draft(dict.fromkeys(range(24), 3))
        for count in (1, 3, 9, 24):
            for number in range(count):
                model.extend(number, [0, 0, 0, 5])
            device.counts.clear()
            assert model.draft(dict.fromkeys(range(count), 3)) == {number: [0, 0, 0] for number in range(count)}
            assert +device.counts == {"uploads": 1, "replays": 1, "passes": 3, "waits": 1}


def test_prompts_share_large_chunks_and_only_one_is_queued_at_a_time(target):
    with NullDevice() as device:
        model = load(start_for(target, GPU, max_requests=1, cache_tokens=1 << 12))
        for number in range(5):
            model.open(number, shared=False)
            model.extend(number, [7] * 400)
        device.counts.clear()
        assert [model.prefill_chunk() for _ in range(3)] == [True, True, False]
    assert device.counts["passes"] == device.counts["waits"] == 2


def test_a_job_that_captures_a_graph_is_not_timed(target):
    def serve():
        with pytest.raises(EOFError):
            drafter_main.serve(theirs)

    ours, theirs = Pipe()
    with NullDevice():
        (thread := Thread(target=serve)).start()
        with ours:
            ours.send(start_for(target, GPU, max_requests=1))
            assert ours.poll(60)
            assert ours.recv().backend.startswith("cuda")
            ours.send(Changes([], {0: False}, {0: [7]}))
            for _ in range(2):
                ours.send(Job({0: 1}))
            first, second = (ours.poll(60) and ours.recv() for _ in range(2))
        thread.join()
    assert first.seconds is None
    assert second.seconds > 0
