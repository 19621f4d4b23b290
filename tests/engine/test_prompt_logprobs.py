"""The log-probabilities of a prompt's tokens, against transformers."""

import random

import pytest
import torch
from engines import assert_idle, engine_of
from transformers import AutoModelForCausalLM

from foredraft import LLM, FlexDraftSettings, SamplingParams
from foredraft.ops.cpu.backend import CpuBackend

PROMPTS = [random.Random(length).choices(range(256), k=length) for length in (1, 2, 300, 300, 77)]


@pytest.mark.parametrize(
    ("model", "draft", "settings", "max_tokens"),
    [
        ("target", None, {"method": "plain"}, 0),
        ("target", None, {"method": "plain", "device": "reference"}, 0),
        ("target", "trained", {"method": "dflash"}, 3),
        ("target", "target", {"method": "smc"}, 3),
        ("target", "target", {"method": "smc"}, 0),
        ("deep", "flexed", {"method": FlexDraftSettings(mode="parallel"), "draft_tokens": 3}, 3),
    ],
    ids=["plain", "reference", "dflash", "smc", "smc without a reply", "flexdraft"],
)
def test_they_are_those_of_transformers(request, model, draft, settings, max_tokens):
    model, draft = request.getfixturevalue(model), draft and request.getfixturevalue(draft)
    oracle = AutoModelForCausalLM.from_pretrained(model).requires_grad_(False)
    with LLM(model, draft=draft, **settings) as llm:
        results = llm.generate(PROMPTS, SamplingParams(max_tokens=max_tokens, prompt_logprobs=2, ignore_eos=True))
        assert_idle(llm)
    for prompt, result in zip(PROMPTS, results, strict=True):
        expected = oracle(torch.tensor([prompt])).logits[0, :-1].log_softmax(-1)
        first, *entries = result.prompt_logprobs
        assert (first, [entry.token_id for entry in entries]) == (None, prompt[1:])
        assert [entry.logprob for entry in entries] == pytest.approx(
            expected[range(len(entries)), prompt[1:]].tolist(), abs=0.05
        )
        assert [max(entry.top.values()) for entry in entries] == pytest.approx(expected.amax(-1).tolist(), abs=0.05)
        assert (len(result.token_ids), result.finish_reason) == (max_tokens, "length")


def test_a_pass_holds_the_logits_of_one_chunk_and_a_preemption_changes_nothing(target, monkeypatch):
    monkeypatch.setattr(CpuBackend, "prefill_rows", 32)
    params = SamplingParams(max_tokens=0, prompt_logprobs=0)
    with LLM(target, method="plain") as llm:
        [expected], engine, widest = llm.generate([PROMPTS[2]], params), engine_of(llm), []
        forward = engine.target.forward
        monkeypatch.setattr(engine.target, "forward", lambda rows: widest.append(len(rows.outputs)) or forward(rows))
        [request] = llm._runtime.make_requests(PROMPTS[2], params, continues=True)
        llm._runtime.driver.submit([request])
        for _ in range(3):
            engine.step()
        engine.scheduler.restart()
        piece = llm._runtime.driver.next_piece(request.outbox)
    assert piece.prompt_logprobs == piece.result.prompt_logprobs == expected.prompt_logprobs
    assert max(widest) == 32
