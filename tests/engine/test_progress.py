"""Whatever arrives, every step computes something, waits are bounded, and few requests are preempted."""

import random
from collections import Counter

import pytest
from engines import assert_idle, engine_of, greedy
from tiny import save_tiny_model

from foredraft import LLM, ForedraftError, SamplingParams, SMCParams
from foredraft.engine import budget, scheduler

TURN, CACHE = 24, 320
FEW = dict.fromkeys(b"abc", 100)


def run(llm, arrivals):
    """Submit each (step, prompt, params) as a call of its own, and step until all have finished.

    Returns each call's requests, and the most steps in a row for which it got no token.
    """
    engine, calls, waits = engine_of(llm), [], Counter()
    arrivals, fed, step = sorted(arrivals, key=lambda arrival: arrival[0]), {}, 0
    while len(calls) < len(arrivals) or fed:
        while len(calls) < len(arrivals) and arrivals[len(calls)][0] <= step:
            fed[len(calls)] = step
            calls.append(llm._runtime.make_requests(*arrivals[len(calls)][1:], continues=True))
            engine.scheduler.waiting.extend(calls[-1])
        before, passes = {call: sum(each.generated for each in calls[call]) for call in fed}, engine.passes
        engine.step()
        assert engine.passes > passes or not fed
        engine.scheduler.pool.audit(request.table for request in engine.scheduler.running)
        step += 1
        for call, generated in before.items():
            waits[call] = max(waits[call], step - fed[call])
            if all(request.done for request in calls[call]):
                del fed[call]
            elif sum(each.generated for each in calls[call]) > generated:
                fed[call] = step
    assert all(request.outbox[-1].result for call in calls for request in call)
    assert_idle(llm)
    return calls, waits


@pytest.fixture(autouse=True)
def no_endless_step(monkeypatch):
    """A step that preempts for ever fails the test instead of hanging it."""
    preempt = scheduler.Scheduler._preempt

    def counted(self, *arguments, **keywords):
        assert self.preemptions < 5000
        preempt(self, *arguments, **keywords)

    monkeypatch.setattr(scheduler.Scheduler, "_preempt", counted)


def random_arrival(chance, particles):
    length = chance.choice([1, 20, 60, chance.randrange(150, 270)])
    stem = [chance.choice(b"ab")] * chance.randrange(length)
    smc = SMCParams(particles=3, guard=chance.choice([0, 0.8])) if particles and length < 99 else None
    params = SamplingParams(
        n=chance.choice([1, 1, 3, 6]),
        max_tokens=chance.choice([4, 30, 110]),
        seed=chance.randrange(99),
        ignore_eos=True,
        logit_bias=FEW,
        smc=smc,
    )
    return chance.randrange(80), stem + chance.choices(range(256), k=length - len(stem)), params


@pytest.mark.slow_unless(seed=[0])
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("family", "method"),
    [
        *(("llama", method) for method in ("plain", "tree", "minedraft", "smc")),
        ("gemma3_text", "lookup"),
        ("qwen3_5_text", "lookup"),
    ],
)
def test_random_arrivals_at_a_small_cache(tmp_path, monkeypatch, family, method, seed):
    monkeypatch.setattr(scheduler, "TURN_STEPS", TURN)
    model, chance = save_tiny_model(tmp_path, family), random.Random(f"{method} {seed}")
    settings = {"draft": model} if method in ("tree", "minedraft", "smc") else {}
    settings |= {} if method == "plain" else {"draft_tokens": 2}
    arrivals = [random_arrival(chance, method == "smc") for _ in range(5)]
    method, max_batch = "chain" if method == "smc" else method, chance.choice([2, 4, 16])
    with LLM(model, method=method, cache_tokens=CACHE, max_batch=max_batch, threads=1, **settings) as llm:
        calls, waits = run(llm, arrivals)
        longest_turn = max(TURN, CACHE // 4) + CACHE // 64 + 1  # with the steps of its prefill
        assert max(waits.values()) <= len(calls) * longest_turn
        requests = [request for call in calls for request in call]
        tokens = sum(request.generated for request in requests)
        assert engine_of(llm).scheduler.preemptions <= len(requests) + tokens // (TURN // 2)


def test_a_long_prompt_beside_samples_that_have_had_their_turn(tmp_path):
    model = save_tiny_model(tmp_path, max_position_embeddings=2048)
    with LLM(model, method="plain", cache_tokens=2048, threads=1) as llm:
        _, waits = run(llm, [(0, [97], greedy(600, n=3)), (550, [98] * 1500, greedy(5))])
        assert max(waits.values()) < 50
        assert engine_of(llm).scheduler.preemptions == 3


def test_newcomers_beside_many_samples_do_not_wait_for_them(target, monkeypatch):
    monkeypatch.setattr(scheduler, "TURN_STEPS", TURN)
    with LLM(target, method="plain", cache_tokens=CACHE, threads=1) as llm:
        newcomers = [(step, [98] * 290, greedy(5)) for step in (5, 40, 41)]
        _, waits = run(llm, [(0, [97], greedy(60, n=32)), *newcomers])
    assert max(waits.values()) < 2 * TURN


def test_a_request_that_could_never_run_fails(target):
    with LLM(target, method="plain", cache_tokens=64) as llm:
        [request] = llm._runtime.make_requests([97] * 100, greedy(1), continues=True)
        llm._runtime.driver.submit([request])
        with pytest.raises(ForedraftError, match="does not fit the KV cache"):
            llm._runtime.driver.next_piece(request.outbox)


@pytest.mark.parametrize("method", ["chain", "minedraft"])
def test_fixed_drafts_share_a_bounded_number_of_rows(target, monkeypatch, method):
    monkeypatch.setattr(budget, "FIXED_DRAFT_ROWS", 48)
    prompts = [[token] for token in range(24)]
    expected = [result.token_ids for result in LLM(target, method="plain").generate(prompts, greedy(20))]
    with LLM(target, method=method, draft=target, draft_tokens=12, max_batch=24) as llm:
        decoder, outputs = engine_of(llm).target, []
        forward = decoder.forward
        monkeypatch.setattr(decoder, "forward", lambda rows: (outputs.append(len(rows.outputs)), forward(rows))[1])
        assert [result.token_ids for result in llm.generate(prompts, greedy(20))] == expected
    assert 48 < max(outputs) <= 24 + 48
