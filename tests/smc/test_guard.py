"""SMC-SD's default form, in which a guard keeps the text near the target's."""

import math
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from engines import assert_idle, engine_of, outcome
from tiny import save_context_free_model

from foredraft import LLM, SamplingParams, SMCParams, StructuredOutputsParams
from foredraft.engine.smc.drafter import spread
from foredraft.ops.arrays import Arrays
from foredraft.sampling.protocol import Ranked

PROMPTS = ["q", "a prompt that fills more than one page of the cache", "another, of middling length", "x" * 300]
LETTERS = {"temperature": 2.0, "seed": 1, "logit_bias": dict.fromkeys(b"abcd", 100), "max_tokens": 60}


@pytest.fixture(scope="module")
def llm(target, stranger):
    return LLM(target, method="smc", draft=stranger)


@pytest.fixture(scope="module")
def plain(target):
    return LLM(target, method="plain")


def test_particles_are_spread_in_proportion():
    probs = np.array([[0.98, 0.01, 0.01, 0], [0.6, 0.3, 0.1, 0], [0.3, 0.25, 0.25, 0.2]])
    known = SimpleNamespace(top_k=lambda rows, *_: Ranked(10 * rows[:, :, None] + np.arange(4), probs[rows]))
    tokens = spread(Arrays(), known, np.array([[0] * 4, [1] * 4, [2] * 4, [2, 1, 2, 1]]))
    assert tokens.tolist() == [[0, 0, 0, 0], [10, 11, 10, 10], [20, 21, 22, 23], [20, 10, 21, 11]]


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"stop": ["abc", "dd"], "min_tokens": 9, "logprobs": 2},
        {"top_k": 3, "frequency_penalty": 0.3, "stop_token_ids": [100]},
        {"logit_bias": None, "structured_outputs": StructuredOutputsParams(regex=r"\[(x|y)(,[0-9]{1,3}){2,4}\]")},
    ],
    ids=lambda fields: " ".join(fields),
)
def test_a_guard_of_one_gives_the_text_of_plain_decoding(llm, plain, fields):
    params = SamplingParams(**LETTERS | fields, n=3)
    results = llm.generate(PROMPTS, replace(params, smc=SMCParams(guard=1)))
    assert list(map(outcome, results)) == list(map(outcome, plain.generate(PROMPTS, params)))
    assert sum(result.stats.accepted for result in results) > 5
    assert {result.smc.replaced for result in results} == {0}
    assert_idle(llm)


def test_a_reply_leaves_plain_decodings_only_where_a_token_was_replaced(llm, plain):
    params = SamplingParams(**LETTERS | {"max_tokens": 12}, n=60)
    results, expected = (each.generate("q", params) for each in (llm, plain))
    same = [ours.token_ids == theirs.token_ids for ours, theirs in zip(results, expected, strict=True)]
    assert same == [result.smc.replaced == 0 for result in results]
    assert 0 < sum(same) < len(same)
    assert not any(result.exact for result in results)


@pytest.mark.parametrize(("guard", "expected"), [(0.7, [0.6, 0.2, 0.2]), (0.5, [1, 0, 0])])
def test_drafts_that_miss_the_targets_mass_are_kept_only_above_the_guard(tmp_path, guard, expected):
    """The drafter knows only token 0, which covers 0.6. The paper's method would keep it whatever it covered."""
    p, q = [0.6, 0.2, 0.2], [1 - 2e-9, 1e-9, 1e-9]
    target, draft = (save_context_free_model(tmp_path / name, probs) for name, probs in (("p", p), ("q", q)))
    params = SamplingParams(n=100, max_tokens=3, temperature=1, smc=SMCParams(guard=guard, draft_tokens=1))
    llm = LLM(target, method="smc", draft=draft, max_batch=128, threads=1)
    results = llm.generate([[0]] * 12, [replace(params, seed=seed) for seed in range(12)])
    shares = np.bincount([result.token_ids[1] for result in results], minlength=3) / len(results)
    assert shares == pytest.approx(expected, abs=4 * math.sqrt(0.24 / len(results)))


def test_a_replaced_token_is_drawn_among_the_drafts_by_the_targets_probabilities(tmp_path):
    """64 particles find both of the drafter's tokens almost always. The target weighs them 3 to 1, and it 1 to 1."""
    p, q = [0.6, 0.2, 0.2], [0.5, 0.5 - 1e-9, 1e-9]
    target, draft = (save_context_free_model(tmp_path / name, probs) for name, probs in (("p", p), ("q", q)))
    params = SamplingParams(n=100, max_tokens=3, temperature=1, smc=SMCParams(particles=64, draft_tokens=1, guard=0.7))
    llm = LLM(target, method="smc", draft=draft, max_batch=128, threads=1)
    results = llm.generate([[0]] * 12, [replace(params, seed=seed) for seed in range(12)])
    shares = np.bincount([result.token_ids[1] for result in results], minlength=3) / len(results)
    assert shares == pytest.approx([0.75, 0.25, 0], abs=4 * math.sqrt(0.19 / len(results)))


def test_more_particles_and_a_lower_guard_each_give_more_tokens_a_step(llm):
    def tokens_per_step(**smc):
        results = llm.generate(PROMPTS[:3], SamplingParams(**LETTERS, n=3, smc=SMCParams(**smc)))
        return np.mean([result.stats.tokens_per_step for result in results])

    chain, wide = (tokens_per_step(particles=particles, guard=1) for particles in (1, 8))
    assert 1.1 * chain < wide < tokens_per_step(particles=8, guard=0.01) / 1.1


@pytest.mark.parametrize("settings", [{"overlap": True}, {"cache_tokens": 448}], ids=str)
def test_a_seed_repeats_in_any_batch(llm, target, stranger, settings):
    params = SamplingParams(**LETTERS)
    alone = [llm.generate(prompt, params)[0] for prompt in PROMPTS[::-1]]
    other = LLM(target, method="smc", draft=stranger, **settings)
    together = other.generate(PROMPTS[::-1], params)
    assert [(outcome(each), each.smc) for each in together] == [(outcome(each), each.smc) for each in alone]
    assert (engine_of(other).scheduler.preemptions > 0) == ("cache_tokens" in settings)
    assert_idle(other)


def test_the_guard_is_on_unless_it_is_set_to_zero(llm):
    def replaced(**smc):
        return llm.generate("q", SamplingParams(**LETTERS, smc=SMCParams(**smc)))[0].smc.replaced

    assert replaced() is not None
    assert [replaced(guard=0), replaced(guard=0, power=2)] == [None] * 2
