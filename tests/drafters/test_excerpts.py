"""On a CPU, a small model with the target's tokenizer reads a window of a long sequence."""

import random

import numpy as np
import pytest
from engines import assert_idle, engine_of, greedy, outcome
from padding import pad_like_a_gpu
from tiny import save_tiny_model

from foredraft import LLM, SamplingParams, SMCParams
from foredraft.drafters.small import window
from foredraft.ops.rows import PAGE_SIZE, Rows

WINDOW = 64


@pytest.fixture(autouse=True)
def small_window(monkeypatch):
    monkeypatch.setattr(window, "CPU_WINDOW", WINDOW)


def text(length, seed=0):
    return "".join(random.Random(seed).choices("abcdefgh ", k=length))


def watch(llm):
    """List the rows and the longest prefix of each pass of the draft model."""
    runner, passes = engine_of(llm).speculation.drafter._model, []

    def forward(rows, *rest, forward=runner.forward):
        passes.append((len(rows.tokens), int(rows.prefixes.max())))
        return forward(rows, *rest)

    runner.forward = forward
    return passes


@pytest.mark.parametrize("method", ["chain", "tree", "minedraft"])
@pytest.mark.parametrize("requests", [3, 14])
def test_the_text_is_plains_whether_or_not_every_long_sequence_has_room(target, method, requests):
    prompts = [text([5, 50, 200][number % 3] + number, number) for number in range(requests)]
    settings = [greedy(70, temperature=number % 2, seed=number) for number in range(requests)]
    llm = LLM(target, method=method, draft=target, draft_tokens=3, cache_tokens=2048, threads=1)
    results, expected = llm.generate(prompts, settings), LLM(target, method="plain").generate(prompts, settings)
    assert list(map(outcome, results)) == list(map(outcome, expected))
    assert all(result.stats.drafted >= 2 * result.stats.steps for result in results)
    assert_idle(llm)
    cache = engine_of(llm).speculation.drafter._excerpts.cache
    cache.pool.audit([each.table for each in cache._holders])


def test_the_batch_may_be_padded_for_a_target_on_a_gpu(target, monkeypatch):
    prompts = [text(length) for length in (5, 100, 200)]
    expected = LLM(target, method="plain").generate(prompts, greedy(70))
    pad_like_a_gpu(monkeypatch)
    results = LLM(target, method="chain", draft=target, draft_tokens=3, threads=1).generate(prompts, greedy(70))
    assert list(map(outcome, results)) == list(map(outcome, expected))
    assert all(result.stats.drafted >= 2 * result.stats.steps for result in results)


def test_a_draft_follows_the_first_token_and_the_latest_ones(target):
    llm, prompt = LLM(target, method="chain", draft=target, draft_tokens=1, threads=1), text(200)
    runner, seen = engine_of(llm).speculation.drafter._model, []

    def forward(rows, *rest, forward=runner.forward):
        logits = forward(rows, *rest)
        seen.extend((int(rows.prefixes[row]), np.array(logits[0])) for row in rows.outputs)
        return logits

    runner.forward = forward
    [result] = llm.generate(prompt, greedy(90))
    tokens, plain = [*prompt.encode(), *result.token_ids], runner.decoder.some_layers(slice(None), 8)

    def after(excerpt):
        rows = Rows()
        rows.add_sequence(range(8), excerpt)
        rows.want_logits()
        return plain.run(rows)[0]

    assert len(seen) > 40
    end = len(prompt)
    for length, logits in seen:  # A step commits one token or two.
        assert WINDOW // 2 < length <= WINDOW
        [end] = [
            each
            for each in (end + 1, end + 2)
            if np.array_equal(logits, after([tokens[0], *tokens[each - length + 1 : each]]))
        ]


def test_the_next_turn_finds_the_window_cached_until_a_reset(target):
    llm = LLM(target, method="chain", draft=target, draft_tokens=1)
    passes = watch(llm)

    def computed(prompt):
        passes.clear()
        llm.generate(prompt, greedy(3))
        return sum(rows for rows, _ in passes)

    assert WINDOW // 2 < computed(text(290)) < WINDOW
    assert computed(text(290) + "abc") < PAGE_SIZE
    llm.reset_prefix_cache()
    assert computed(text(290)) > WINDOW // 2


def test_it_drafts_beyond_its_own_context(target, tmp_path):
    llm = LLM(target, method="chain", draft=save_tiny_model(tmp_path, max_position_embeddings=128), draft_tokens=2)
    passes = watch(llm)
    [result] = llm.generate(text(300), greedy(40))
    assert result.stats.drafted >= result.stats.steps > 0
    assert max(prefix for _, prefix in passes) <= WINDOW


def test_particles_read_the_whole_text_whatever_was_drafted_before(target):
    settings = SamplingParams(max_tokens=24, temperature=1, seed=1, ignore_eos=True, smc=SMCParams(guard=0))
    fresh, used = (LLM(target, method="chain", draft=target, draft_tokens=2) for _ in range(2))
    used.generate(text(200), greedy(20))
    passes = watch(used)
    assert outcome(used.generate(text(200), settings)[0]) == outcome(fresh.generate(text(200), settings)[0])
    assert max(prefix for _, prefix in passes) > 200
