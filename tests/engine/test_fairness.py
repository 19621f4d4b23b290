"""Each call gets a share of the batch, of the cache and of the prefill, and keeps its text."""

from dataclasses import replace

import pytest
from engines import assert_idle, engine_of, greedy

from foredraft import LLM, SamplingParams
from foredraft.engine import scheduler
from foredraft.ops.cpu.backend import CpuBackend

MANY = SamplingParams(n=4, max_tokens=150, seed=1, ignore_eos=True)


def results(stream):
    return {piece.index: piece.result.token_ids for piece in stream if piece.result}


@pytest.mark.parametrize("limit", [{"max_batch": 4}, {"cache_tokens": 320}], ids=["batch", "cache"])
def test_many_samples_make_way_for_another_call(target, limit):
    with LLM(target, method="lookup", **limit) as llm:
        expected, [alone] = results(llm.stream("a", MANY)), llm.generate("b" * 60, greedy(5))
        many = llm.stream("a", MANY)
        while max((request.generated for request in engine_of(llm).scheduler.running), default=0) < 70:
            next(many)
        held = list(engine_of(llm).scheduler.running)
        assert llm.generate("b" * 60, greedy(5))[0].token_ids == alone.token_ids
        assert not any(request.done for request in held)
        assert results(many) == expected
        assert_idle(llm)


def test_two_calls_split_the_batch_evenly(target):
    with LLM(target, method="plain", max_batch=4) as llm:
        first, second = llm.stream("a", MANY), llm.stream("b", MANY)
        next(first)
        next(second)
        for _ in range(8):
            next(second)
        assert sorted(request.tokens[0] for request in engine_of(llm).scheduler.running) == [*b"aabb"]


def test_a_request_that_has_had_its_turn_makes_way_for_a_new_one(target, monkeypatch):
    monkeypatch.setattr(scheduler, "TURN_STEPS", 20)
    params = replace(MANY, n=1)
    with LLM(target, method="plain", max_batch=1) as llm:
        expected, long = results(llm.stream("a", params)), llm.stream("a", params)
        next(long)
        [request] = engine_of(llm).scheduler.running
        llm.generate("b", greedy(3))
        assert request.generated == 21
        assert results(long) == expected


def test_a_short_prompt_overtakes_a_long_one_that_is_being_read(target, monkeypatch):
    monkeypatch.setattr(CpuBackend, "prefill_rows", 16)
    with LLM(target, method="plain") as llm:
        [long] = llm._runtime.make_requests([97] * 400, greedy(1), continues=True)
        llm._runtime.driver.submit([long])
        llm.generate("b" * 20, greedy(1))
        assert 0 < long.table.num_computed_tokens < 64
