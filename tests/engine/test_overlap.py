"""MineDraft's schedule: its invariants, its speed on a simulated clock, and drafters that fail."""

import itertools
import random
import threading
from collections import defaultdict

import pytest
from engines import ScriptedDrafter, assert_idle, engine_of, fix_costs, greedy, outcome, with_drafter

from foredraft import LLM
from foredraft.engine import drafting
from foredraft.engine.costs import CostCurve, Load

PROMPT = list(b"once")


@pytest.fixture(scope="module")
def text(target):
    return PROMPT + LLM(target, method="plain").generate([PROMPT], greedy(300))[0].token_ids


def steps_of(spans):
    """For each step that read no prompt: the requests verified, and the sets drafted, in order."""
    steps = defaultdict(lambda: {"verify": [], "draft": [], "prompt": []})
    for span in spans:
        steps[span.step][span.name].append(set(span.requests))
    return [(step["verify"][0], step["draft"]) for step in steps.values() if not step["prompt"]]


def simulated_seconds(spans, draft, verify):
    """A job for the batch under verification comes before the pass, and a job for another runs beside it."""
    total = 0
    for verified, jobs in steps_of(spans):
        before = sum(draft(len(job)) for job in jobs if job <= verified)
        total += before + max([verify(len(verified)), *(draft(len(job)) for job in jobs if not job & verified)])
    return total


def test_drafting_and_verifying_happen_at_the_same_time(target, text, monkeypatch):
    """Each side waits for the other to arrive, which could never happen if they took turns."""
    meeting, drafter = threading.Barrier(2, timeout=30), ScriptedDrafter(text)
    llm = with_drafter(target, drafter, 3, overlap=True)
    streams = [llm.stream(PROMPT, greedy(100)) for _ in range(4)]
    for stream in streams * 4:
        next(stream)
    engine, met = engine_of(llm), []
    for owner, name in ((drafter, "propose"), (engine.target, "forward")):
        call = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, call=call: (met.append(meeting.wait()), call(*args))[1])
    for _ in range(5):
        engine.step()
    assert len(met) == 10


def test_each_model_has_its_own_threads(target, monkeypatch):
    """While the target's threads are taken, the drafter's passes still run."""
    llm = LLM(target, method="minedraft", draft=target, draft_tokens=2, threads=2)
    engine, devices = engine_of(llm), defaultdict(set)
    current = engine.target.backend._current
    for name, decoder in (("target", engine.target), ("drafter", engine.speculation.drafter._model.decoder)):
        monkeypatch.setattr(
            decoder, "_run", lambda rows, n=name, run=decoder._run: (devices[n].add(current.device), run(rows))[1]
        )
    llm.generate([PROMPT], greedy(20))
    assert devices["target"] == devices["drafter"] == {current.device}  # a lone request has all the threads
    llm.generate([PROMPT] * 4, greedy(20))
    assert len(devices["target"]) == len(devices["drafter"]) == 2
    assert devices["target"] & devices["drafter"] == {current.device}


@pytest.mark.parametrize("seed", range(6))
def test_the_batches_stay_even_and_nobody_starves(target, text, seed):
    chance = random.Random(seed)
    llm = with_drafter(target, ScriptedDrafter(text, wrong=(2,)), 4, overlap=True, max_batch=8)
    engine, spans, streams, waits = engine_of(llm), llm._runtime.start_timeline(), [], defaultdict(int)
    calm, earlier = 0, set()
    for _ in range(300):
        event = chance.random()
        for _ in range(chance.randint(1, 4) if event < 0.1 else 0):
            outbox = []
            streams += llm._runtime.make_requests(PROMPT, greedy(chance.randint(5, 150)), outbox, continues=True)
            engine.scheduler.waiting.append(streams[-1])
        if event > 0.93 and engine.scheduler.running:
            chance.choice(engine.scheduler.running).done = True
        before = {request.serial for request in engine.scheduler.running if request.is_decoding and not request.done}
        spans.clear()
        engine.step()
        calm, earlier = calm + 1 if before == earlier else 0, before
        verified = before & {serial for span in spans if span.lane == "target" for serial in span.requests}
        jobs = [before & set(span.requests) for span in spans if span.lane == "drafter"]
        assert all(job <= verified or not job & verified for job in jobs)
        assert all(len(batch) <= 4 for batch in (verified, *jobs))
        for serial in before:
            waits[serial] = 0 if serial in verified else waits[serial] + 1
            assert waits[serial] <= (2 if calm < 3 else 1)
        if calm >= 3:
            assert abs(2 * len(verified) - len(before)) <= 1
        engine.scheduler.pool.audit(request.table for request in engine.scheduler.running)
    assert all(request.tokens == text[: len(request.tokens)] for request in streams)
    assert sum(request.generated for request in streams) > 1000


def test_drafts_hold_no_pages_while_they_wait(target, text):
    llm = with_drafter(target, ScriptedDrafter(text), 40, overlap=True)
    streams = [llm.stream(PROMPT, greedy(290)) for _ in range(2)]
    for stream in streams * 3:
        next(stream)
    running = engine_of(llm).scheduler.running
    assert [len(draft.draft_nodes) for draft in engine_of(llm)._held.on_host.values()] == [40]
    assert all(request.table.capacity - len(request.tokens) < 16 for request in running)


def test_a_preempted_request_loses_its_draft(target, text):
    """The drafter is always right, so a draft that met the wrong text or owner would show as a rejection."""
    llm = with_drafter(target, ScriptedDrafter(text), 4, overlap=True, cache_tokens=256)
    results = llm.generate([text[:length] for length in (4, 9, 30, 17, 50)], greedy(120))
    assert engine_of(llm).scheduler.preemptions > 0
    assert all(0 < result.stats.drafted == result.stats.accepted for result in results)
    assert_idle(llm)


@pytest.mark.parametrize("count", [1, 2, 3, 7])
def test_overlap_changes_no_token_of_rejection_sampling(target, count):
    each = [greedy(20 + 9 * seed, temperature=2, seed=seed) for seed in range(count)]
    settings = {"method": "chain", "draft": target, "draft_tokens": 3, "acceptance": "rejection", "max_batch": 4}
    off, on = (LLM(target, overlap=overlap, **settings).generate([PROMPT] * count, each) for overlap in (False, True))
    assert list(map(outcome, on)) == list(map(outcome, off))
    assert [result.stats.accepted for result in on] == [result.stats.accepted for result in off]


def test_speed_on_a_simulated_clock(target, text):
    """t = 30 ms and V = 50 ms for a batch of 4, over 100 verifications of 3 tokens a request."""

    def milliseconds(requests, scale, **settings):
        llm = with_drafter(target, ScriptedDrafter(text), 2, **settings)
        spans = llm._runtime.start_timeline()
        llm.generate([PROMPT] * requests, greedy(1 + 3 * 50))
        return simulated_seconds(spans, lambda size: 30 * scale(size), lambda size: 50 * scale(size))

    def flat(size):
        return 1

    assert milliseconds(8, flat, max_batch=4) == 8000
    assert milliseconds(8, flat, max_batch=8, overlap=True) == 5030
    assert milliseconds(8, flat, max_batch=8) == 4000  # twice the batch wins where rows are free
    assert milliseconds(8, lambda size: size / 4, max_batch=8) == 8000
    assert milliseconds(1, flat, overlap=True) == milliseconds(1, flat) == 4000


def overlapped_share(llm, requests=8):
    spans = llm._runtime.start_timeline()
    llm.generate([[i] for i in range(requests)], greedy(150, temperature=1, seed=0))
    steps = steps_of(spans)
    return sum(any(not job & verified for job in jobs) for verified, jobs in steps) / len(steps)


def auto_with_costs(monkeypatch, target, verifying, drafting, **settings):
    fix_costs(monkeypatch, CostCurve(verifying), CostCurve(drafting))
    return LLM(target, draft=target, threads=2, **settings)


def test_auto_overlaps_only_where_the_costs_say_that_it_wins(target, monkeypatch):
    knee, slow_drafter = {1: 1, 20: 1, 40: 2}, {1: 0.2, 20: 0.2, 40: 0.4}
    own_cores = auto_with_costs(monkeypatch, target, knee, slow_drafter, draft_threads=1)
    assert overlapped_share(own_cores) > 0.7
    assert overlapped_share(own_cores, requests=2) == 0  # both fit in the free rows
    assert overlapped_share(auto_with_costs(monkeypatch, target, knee, slow_drafter)) == 0  # half the cores each
    assert overlapped_share(auto_with_costs(monkeypatch, target, knee, {1: 0.01, 40: 0.01}, draft_threads=1)) == 0

    monkeypatch.undo()
    for half in [1, 2, 4] * 10:  # the target turns out to be slower beside the drafter than was hoped, at every load
        engine_of(own_cores).speculation.overlapped.planner.target.observe(20, 2.0, Load(half))
    monkeypatch.setattr(CostCurve, "observe", lambda *_: None)
    assert overlapped_share(own_cores) == 0


@pytest.mark.parametrize("fixed", [{}, {"draft_threads": 1}, {"draft_tokens": 3}, {"overlap": True}], ids=str)
def test_minedraft_merges_its_batches_unless_splitting_pays_or_was_asked_for(target, monkeypatch, fixed):
    llm = auto_with_costs(monkeypatch, target, {1: 1, 40: 2}, {1: 0.01, 40: 0.01}, method="minedraft", **fixed)
    assert (overlapped_share(llm) > 0.7) if fixed else (overlapped_share(llm) == 0)


def test_minedraft_splits_again_when_the_load_makes_that_pay(target, monkeypatch):
    knee, slow_drafter = {1: 1, 20: 1, 40: 2}, {1: 0.2, 20: 0.2, 40: 0.4}
    monkeypatch.setattr(CostCurve, "on_share", lambda curve, share: curve)  # Each model has cores to spare.
    llm = auto_with_costs(monkeypatch, target, knee, slow_drafter, method="minedraft")
    assert [overlapped_share(llm, requests) > 0.7 for requests in (16, 2, 16)] == [True, False, True]


@pytest.mark.parametrize("settings", [{"draft_device": "reference"}, {"threads": 3, "draft_threads": 2}], ids=str)
def test_the_drafter_can_have_its_own_device_or_threads(target, text, settings):
    llm = LLM(target, method="minedraft", draft=target, draft_tokens=3, **settings)
    for result in llm.generate([PROMPT] * 3, greedy(40)):
        assert result.token_ids == text[4:44]
        assert result.stats.tokens_per_step > 2
    backend = engine_of(llm).speculation.drafter._model.decoder.backend
    assert (backend.name == "reference") == ("draft_device" in settings)


class Unreliable(ScriptedDrafter):
    def __init__(self, text, trouble):
        super().__init__(text)
        self.calls, self.trouble = itertools.count(), trouble

    def propose(self, drafts, budget):
        super().propose(drafts, budget)
        self.trouble(next(self.calls))


@pytest.mark.parametrize("overlap", [False, True])
def test_a_drafter_that_raises_costs_only_its_drafts(target, text, caplog, overlap):
    llm = with_drafter(target, Unreliable(text, lambda call: 1 / (call % 3)), 4, overlap=overlap)
    for result in llm.generate([PROMPT] * 5, greedy(100)):
        assert result.token_ids == text[4:104]
        assert result.stats.tokens_per_step > 2
        assert overlap or result.stats.tokens_per_step < 4.5  # Under overlap, a batch that failed is drafted again.
    assert [record.levelname for record in caplog.records if "ZeroDivisionError" in record.message] == ["WARNING"]
    assert_idle(llm, drafter_failed=True)


def drafter_threads_end():
    threads = [thread for thread in threading.enumerate() if thread.name == "foredraft-drafter"]
    for thread in threads:
        thread.join(30)
    return not any(thread.is_alive() for thread in threads)


@pytest.mark.parametrize("requests", [1, 4])
def test_a_stuck_drafter_is_left_behind_until_it_returns(target, text, caplog, monkeypatch, requests):
    release = threading.Event()

    def stick(call):
        if call == 3:
            release.wait(60)

    llm = with_drafter(target, Unreliable(text, stick), 4, overlap=True)
    with monkeypatch.context() as patch:
        patch.setattr(drafting, "DEADLINE_SECONDS", 0.5)
        stuck = llm.generate([PROMPT] * requests, greedy(100))
    assert "late" in caplog.text
    assert all(result.token_ids == text[4:104] and result.stats.accepted <= 12 for result in stuck)

    release.set()
    assert drafter_threads_end()
    assert all(result.stats.tokens_per_step > 4.5 for result in llm.generate([PROMPT] * requests, greedy(100)))
    assert_idle(llm, drafter_failed=True)
    assert drafter_threads_end()
