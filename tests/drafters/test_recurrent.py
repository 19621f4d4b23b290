"""A small model with recurrent states. When it drafts for itself in 8 bits, one wrong state shows as a rejection."""

import random

import pytest
from engines import assert_idle, engine_of, greedy, outcome
from padding import pad_like_a_gpu
from tiny import save_tiny_model
from vocabularies import save_model_with_tokenizer

from foredraft import LLM, ForedraftError, SMCParams
from foredraft.drafters.small.kind import SmallModelKind
from foredraft.drafters.small.runner import DraftModelRunner


def text(length, seed=0):
    return "".join(random.Random(seed).choices("abcdefg ", k=length))


PROMPTS = ["a", text(15), text(16), text(17), text(300), text(300) + text(40, 1), text(330, 2)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("hybrid"), "qwen3_5_text", max_position_embeddings=2048)


def drafting_for_itself(model, **settings):
    return LLM(model, draft=model, quantize="int8", **{"method": "chain", "draft_tokens": 4} | settings)


@pytest.mark.slow_unless(as_on_a_gpu=[False])
@pytest.mark.parametrize("as_on_a_gpu", [False, True])
@pytest.mark.parametrize(
    ("settings", "temperature"),
    [({}, 0), ({"cache_tokens": 480}, 0), ({"method": "minedraft"}, 1), ({"acceptance": "rejection"}, 1)],
    ids=["batched", "preempted", "minedraft", "rejection"],
)
def test_every_draft_token_is_accepted(model, monkeypatch, caplog, settings, temperature, as_on_a_gpu):
    if as_on_a_gpu:
        pad_like_a_gpu(monkeypatch)
    llm = drafting_for_itself(model, max_batch=4, **settings)
    for _ in ("cold", "warm"):
        for result in llm.generate(PROMPTS, greedy(120, temperature=temperature, seed=1)):
            assert result.stats.accepted == result.stats.drafted > 60
    assert engine_of(llm).scheduler.preemptions > 0 or "cache_tokens" not in settings
    assert not caplog.records
    assert_idle(llm)


@pytest.mark.slow_unless(as_on_a_gpu=[False])
@pytest.mark.parametrize("as_on_a_gpu", [False, True])
@pytest.mark.parametrize("guard", [0, 0.1])
def test_particles_are_those_of_a_drafter_that_replays_its_whole_text(model, monkeypatch, caplog, guard, as_on_a_gpu):
    def outcomes():
        llm = drafting_for_itself(model, method="smc", draft_tokens=None, max_batch=4)
        params = greedy(60, temperature=1.5, seed=1, logprobs=1, smc=SMCParams(particles=3, guard=guard))
        return [outcome(result) for _ in ("cold", "warm") for result in llm.generate(PROMPTS[:-1], params)]

    if as_on_a_gpu:
        pad_like_a_gpu(monkeypatch)
    with_states, load = outcomes(), SmallModelKind.load_decoder
    monkeypatch.setattr(SmallModelKind, "load_decoder", lambda self, backend, pages, _: load(self, backend, pages))
    assert with_states == outcomes()
    assert not caplog.records


def test_it_reuses_a_prefix_from_its_own_checkpoints(model, monkeypatch):
    llm, rows, forward = drafting_for_itself(model), [], DraftModelRunner.forward
    llm.generate(text(1500) + text(100, 1), greedy(20))
    monkeypatch.setattr(DraftModelRunner, "forward", lambda *args: rows.append(len(args[1].tokens)) or forward(*args))
    [result] = llm.generate(text(1500) + text(100, 2), greedy(20))
    assert result.stats.accepted == result.stats.drafted > 10
    assert sum(rows) < 256 + 100 + 40


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_it_drafts_for_a_target_without_states(model, tmp_path, caplog, family):
    target, params = save_tiny_model(tmp_path, family), greedy(50, logit_bias=dict.fromkeys(b"ab", 100))
    results = LLM(target, method="tree", draft=model, draft_tokens=4).generate(PROMPTS[:-1], params)
    assert all(result.stats.accepted for result in results)
    assert [*map(outcome, results)] == [*map(outcome, LLM(target, method="plain").generate(PROMPTS[:-1], params))]
    assert not caplog.records


def test_it_needs_the_tokenizer_of_its_target(model, tmp_path):
    with pytest.raises(ForedraftError, match=r"choose a drafter with the same tokenizer\.$"):
        LLM(save_model_with_tokenizer(tmp_path, "smollm"), method="tree", draft=model)
