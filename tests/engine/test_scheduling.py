"""Context limits, prefix reuse, preemption and cancellation."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from engines import assert_idle, engine_of, greedy, outcome
from tiny import save_tiny_model

from foredraft import LLM, ForedraftError

LONG = list(range(200))


@pytest.fixture
def llm(target):
    with LLM(target, method="tree", draft=target, draft_tokens=4) as llm:
        yield llm
        assert_idle(llm)


def spy(monkeypatch, decoder):
    """The sizes of a model's passes from now on."""
    sizes, run = [], decoder.forward
    monkeypatch.setattr(decoder, "forward", lambda rows: (sizes.append(len(rows.tokens)), run(rows))[1])
    return sizes


@pytest.mark.parametrize("length", range(55, 64))
@pytest.mark.parametrize("limit", ["max_context", "cache_tokens"])
def test_drafts_shrink_at_the_end_of_the_context(target, length, limit):
    [plain] = LLM(target, method="plain", max_context=64).generate([LONG[:length]], greedy(None))
    [result] = LLM(target, draft=target, draft_tokens=5, **{limit: 64}).generate([LONG[:length]], greedy(None))
    assert outcome(result) == outcome(plain)
    assert (length + len(result.token_ids), result.finish_reason) == (64, "length")


@pytest.mark.parametrize(("length", "drafts"), [(20, True), (30, True), (40, False)])
def test_a_drafter_with_a_short_context_drops_out(target, tmp_path, length, drafts):
    short = save_tiny_model(tmp_path, max_position_embeddings=32)
    [plain] = LLM(target, method="plain").generate([LONG[:length]], greedy(40))
    [result] = LLM(target, method="chain", draft=short, draft_tokens=5).generate([LONG[:length]], greedy(40))
    assert outcome(result) == outcome(plain)
    assert (result.stats.drafted > 0) == drafts


def test_both_models_reuse_a_prefix(llm, monkeypatch):
    [cold] = llm.generate([LONG], greedy(40))
    drafter_passes = spy(monkeypatch, engine_of(llm).speculation.drafter._model.decoder)
    [warm] = llm.generate([LONG], greedy(40))
    [follow_up] = llm.generate([LONG + cold.token_ids + [1, 2, 3]], greedy(5))
    assert [result.stats.cached_tokens for result in (cold, warm, follow_up)] == [0, 192, 224]
    assert max(drafter_passes) <= 32
    assert outcome(warm) == outcome(cold)
    llm.reset_prefix_cache()
    assert llm.generate([LONG], greedy(1))[0].stats.cached_tokens == 0


def test_a_drafter_with_a_warm_cache_drafts_as_with_a_cold_one(target):
    """A drafter that trusted a page it had not filled would still give the right text, only slowly."""
    llm = LLM(target, method="chain", draft=target, draft_tokens=4, cache_tokens=512)
    [cold] = llm.generate([LONG], greedy(60))
    for filler in (7, 8, 9):
        llm.generate([[filler] * 300], greedy(2))
    llm.generate([LONG], greedy(60, speculate=False))
    for _ in range(2):
        [warm] = llm.generate([LONG], greedy(60))
        assert warm.stats.cached_tokens == 192
        assert warm.stats.accepted_by_position == cold.stats.accepted_by_position


def test_samples_of_one_prompt_read_it_once(llm):
    results = llm.generate([LONG], greedy(3, n=4, temperature=1))
    assert [result.stats.cached_tokens for result in results] == [0, 199, 199, 199]


@pytest.mark.parametrize("settings", [{}, {"kv_cache_dtype": "int8"}, {"cache_tokens": 96}, {"max_batch": 2}])
def test_samples_that_copy_a_prompts_tail_are_those_that_compute_it(target, settings):
    prompts, params = [LONG[:length] for length in (1, 9, 16, 17, 30, 32)], greedy(20, n=5, temperature=1, seed=1)
    with LLM(target, method="tree", draft=target, draft_tokens=3, **settings) as llm:
        copied = [result for prompt in prompts * 2 for result in llm.generate([prompt], params)]
        assert_idle(llm)
        engine_of(llm).scheduler.pool.tails = None
        computed = llm.generate(prompts * 2, params)
    assert [result.stats.cached_tokens for result in copied[1:30:5]] == [0, 8, 15, 16, 29, 31]
    assert list(map(outcome, copied)) == list(map(outcome, computed))


def test_many_rejections_leak_no_pages(target, stranger):
    llm = LLM(target, method="tree", draft=stranger, draft_tokens=6, cache_tokens=256)
    results = llm.generate([LONG[i : i + 1 + i % 40] for i in range(100)], greedy(20))
    assert sum(result.stats.drafted - result.stats.accepted for result in results) > 1000
    assert engine_of(llm).scheduler.preemptions > 0
    assert_idle(llm)


def test_an_abandoned_stream_frees_its_pages(llm):
    for abandon in (lambda stream: stream.close(), lambda stream: None):
        stream = llm.stream(LONG, greedy(200, n=20))
        next(stream)
        assert engine_of(llm).scheduler.running
        abandon(stream)
        del stream
        gc.collect()
        assert_idle(llm)


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
def test_a_broken_step_harms_only_the_call_that_met_it(llm, monkeypatch, error):
    [expected] = llm.generate("a", greedy(60))
    other = llm.stream("a", greedy(60))
    next(other)
    with monkeypatch.context() as patch:
        patch.setattr(engine_of(llm).target.cache, "move", lambda *_: (_ for _ in ()).throw(error))
        with pytest.raises(error):
            llm.generate([LONG] * 3, greedy(60))
    assert outcome(list(other)[-1].result) == outcome(expected)
    assert outcome(llm.generate("a", greedy(60))[0]) == outcome(expected)


def test_a_request_that_cannot_go_on_fails_alone(llm):
    other = llm.stream("a", greedy(30))
    next(other)
    with pytest.raises(ForedraftError, match="No token can come next"):
        llm.generate("a", greedy(9, min_tokens=9, stop_token_ids=list(range(259))))
    assert len(list(other)[-1].result.token_ids) == 30


@pytest.mark.parametrize("fields", [{}, {"temperature": 1, "top_p": 0.5}], ids=str)
def test_nan_logits_are_an_error_and_not_a_token(llm, monkeypatch, fields):
    monkeypatch.setattr(engine_of(llm).target, "forward", lambda rows: [np.full((1, 259), np.nan, np.float32)])
    with pytest.raises(ForedraftError, match="NaN"):
        llm.generate("a", greedy(5, **fields))


def test_threads_share_the_batch_and_get_their_own_text(llm):
    prompts = [LONG[i:] for i in range(0, 200, 10)]
    expected = [outcome(result) for result in llm.generate(prompts, greedy(30))]

    def ask(prompt):
        llm.reset_prefix_cache()
        return outcome(list(llm.stream(prompt, greedy(30)))[-1].result)

    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(ask, prompts)) == expected


def test_closing_ends_the_calls_of_other_threads(target, monkeypatch):
    llm, started = LLM(target, method="plain"), threading.Event()
    monkeypatch.setattr(engine_of(llm), "step", started.set)  # never finishes
    with ThreadPoolExecutor(3) as threads:
        calls = [threads.submit(llm.generate, "a") for _ in range(3)]
        started.wait()
        llm.close()
    for call in calls:
        with pytest.raises(ForedraftError, match="closed"):
            call.result()
    llm.close()
