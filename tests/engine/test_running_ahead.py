"""The step as a GPU takes it: in fixed shapes, and queued before the host has read the one before."""

import random
from dataclasses import replace

import pytest
from engines import assert_idle, engine_of, fix_costs, greedy, outcome
from padding import pad_like_a_gpu

from foredraft import LLM, SamplingParams, StructuredOutputsParams
from foredraft.engine.budget import Mode
from foredraft.engine.costs import CostCurve
from foredraft.engine.modes import MeasuredModes
from foredraft.engine.overlap import Overlap
from foredraft.engine.trees import Trees

PROMPTS = ["a", "the cat and the dog and the cat and the", "0123456789" * 9]
SETTINGS = [
    greedy(1),
    greedy(2),
    greedy(70, logprobs=2, frequency_penalty=-1.0),
    greedy(40, temperature=1.5, seed=2, top_p=0.9, speculate=False),
    SamplingParams(temperature=1, seed=3, max_tokens=70, min_tokens=9, stop=["e", "x"], repetition_penalty=0.8),
    SamplingParams(temperature=1, seed=4, max_tokens=70, stop_token_ids=list(range(20))),
    SamplingParams(temperature=1, seed=5, structured_outputs=StructuredOutputsParams(regex="[ab]{3}hello[0-9]{4}")),
]
CASES = [(prompt, params) for prompt in PROMPTS for params in SETTINGS]
METHODS = {
    "plain": {"method": "plain"},
    "chain": {"method": "chain", "draft_tokens": 4},
    "tree": {"method": "tree", "draft_tokens": 3},
    "minedraft": {"method": "minedraft", "draft_tokens": 3},
    "auto": {},
}


@pytest.fixture(scope="module")
def expected(target):
    with LLM(target, method="plain", threads=1, max_batch=1) as llm:
        return [outcome(llm.generate(*case)[0]) for case in CASES]


@pytest.fixture
def load(target, monkeypatch, expected):
    pad_like_a_gpu(monkeypatch)
    return lambda name, **settings: LLM(
        target, draft=None if name == "plain" else target, threads=1, **METHODS[name], **settings
    )


@pytest.fixture
def events(monkeypatch):
    """For each pass, "launch" and then "commit"."""
    log = []

    def note(name, event):
        call = getattr(Trees, name)
        monkeypatch.setattr(Trees, name, lambda *arguments: (log.append(event), call(*arguments))[1])

    note("take_off", "launch")
    note("commit", "commit")
    return log


@pytest.mark.slow_unless(limits=[{"cache_tokens": 256}])
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("limits", [{}, {"max_batch": 3}, {"cache_tokens": 256}], ids=str)
def test_the_text_is_plain_decodings(load, expected, method, limits):
    with load(method, max_context=200, **limits) as llm:
        for cache in ("cold", "warm"):
            assert list(map(outcome, llm.generate(*map(list, zip(*CASES, strict=True))))) == expected, cache
        assert_idle(llm)


@pytest.mark.parametrize("method", ["plain", "chain", "minedraft"])
def test_each_step_is_launched_before_the_one_before_is_committed(load, events, method):
    results = load(method).generate(PROMPTS[:2], greedy(100))
    assert all(result.stats.tokens_per_step > (0.99 if method == "plain" else 3) for result in results)
    assert events[:20] == ["launch", *["launch", "commit"] * 9, "launch"]


def test_the_drafter_is_as_good_as_when_the_host_waits(target, monkeypatch):
    def stats():
        llm = LLM(target, method="chain", draft=target, draft_tokens=4, threads=1)
        results = llm.generate(PROMPTS, greedy(150, temperature=1, seed=1, presence_penalty=1))
        return [(result.stats.steps, result.stats.accepted_by_position[0]) for result in results]

    waiting = stats()
    pad_like_a_gpu(monkeypatch)
    for ahead, before in zip(stats(), waiting, strict=True):
        assert ahead[0] == before[0] < 60
        assert ahead[1] - before[1] in (0, 1)  # It does not know that the reply's last token needs no draft.


def test_a_grammar_makes_the_host_wait(load, events):
    load("plain").generate(PROMPTS[:2], [greedy(8), SETTINGS[-1]])
    assert events == ["launch", "commit"] * (len(events) // 2) != []


def test_a_request_that_stops_wastes_one_step(load, events, expected):
    tokens = expected[2][1]
    [result] = load("plain").generate(PROMPTS[0], replace(SETTINGS[2], ignore_eos=False, stop_token_ids=[tokens[3]]))
    assert result.finish_reason == "stop"
    assert events.count("launch") == result.stats.steps + 1 > 1


@pytest.mark.slow_unless(seed=[0])
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("method", ["chain", "minedraft"])
def test_random_arrivals_and_aborts(load, expected, method, seed):
    chance, llm = random.Random(seed), load(method, cache_tokens=384, max_context=200, max_batch=4)
    engine, requests = engine_of(llm), []
    for _ in range(500):
        if (event := chance.random()) < 0.07:
            prompt, params = CASES[case := chance.randrange(len(CASES))]
            [request] = llm._runtime.make_requests(llm._runtime.encode(prompt), params, continues=True)
            requests.append((request, case))
            engine.scheduler.waiting.append(request)
        elif event > 0.985 and engine.scheduler.running:
            chance.choice(engine.scheduler.running).done = True
            engine.scheduler.sweep()
        engine.step()
        engine.scheduler.pool.audit(request.table for request in engine.scheduler.running)
    results = [(piece.result, case) for request, case in requests for piece in request.outbox if piece.result]
    assert len(results) > 15
    assert all(outcome(result) == expected[case] for result, case in results)


@pytest.mark.slow_unless(overlaps=[True])
@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize("method", ["auto", "lookup"])
def test_the_mode_may_change_at_any_step(target, expected, monkeypatch, method, overlaps):
    def choose(self, load, *, has_tokens=True, has_prompts=False):
        ahead = Mode.MODEL if method == "auto" else Mode.PLAIN
        return dice.choice([Mode.PLAIN, ahead, Mode.LOOKUP if has_tokens else ahead])

    dice = random.Random(0)
    pad_like_a_gpu(monkeypatch)
    fix_costs(monkeypatch, *(CostCurve({1: cost, 500: cost}) for cost in (1, 0.01)))
    monkeypatch.setattr(MeasuredModes, "choose", choose)
    monkeypatch.setattr(Overlap, "_should_overlap", lambda *_: overlaps)
    with LLM(target, method=method, draft=target if method == "auto" else None, threads=2, max_batch=4) as llm:
        results = llm.generate(*map(list, zip(*CASES, strict=True)))
        assert list(map(outcome, results)) == expected
        assert sum(result.stats.accepted for result in results) > (200 if method == "auto" else 10)
        assert_idle(llm)
