"""Real weights, end to end: SmolLM2-360M-Instruct with the 135M model as its drafter."""

import pytest
import torch
from engines import assert_idle, outcome
from transformers import AutoModelForCausalLM, AutoTokenizer

from foredraft import LLM, FlexDraftSettings, SamplingParams

MODEL, DRAFT = "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ["Why is the sky blue?", "Write a Python function that reverses a string.", "用中文问好, with an emoji."]
CHATS = [[{"role": "user", "content": question}] for question in QUESTIONS for _ in range(2)]
PARAMS = [SamplingParams(max_tokens=40, temperature=temperature, seed=1, logprobs=1) for temperature in (0, 0.7)] * 3

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def plain():
    with LLM(MODEL, method="plain") as llm:
        return llm.chat(CHATS, PARAMS)


@pytest.fixture(scope="module")
def small_plain():
    with LLM(DRAFT, method="plain") as llm:
        return llm.chat(CHATS, PARAMS)


def test_greedy_text_is_that_of_transformers(plain):
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    prompt = tokenizer.apply_chat_template(CHATS[0], add_generation_prompt=True, return_tensors="pt")
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    reply = model.generate(**prompt, max_new_tokens=40, do_sample=False)[0, prompt["input_ids"].shape[1] :]
    assert plain[0].token_ids == reply.tolist()
    assert plain[0].text == tokenizer.decode(reply, skip_special_tokens=True)


def test_a_follow_up_reuses_a_reply_with_a_numbered_list():
    chat, params = (
        [{"role": "user", "content": "How do I make tea? Give steps."}],
        SamplingParams(temperature=0, max_tokens=48),
    )
    with LLM(MODEL) as llm:
        [first] = llm.chat(chat, params)
        chat += [{"role": "assistant", "content": first.text}, {"role": "user", "content": "Thanks."}]
        [second] = llm.chat(chat, params)
    assert "\n\n1." in first.text
    assert second.stats.cached_tokens >= first.stats.prompt_tokens + len(first.token_ids) - 16


@pytest.mark.parametrize(
    ("settings", "tokens_per_step"),
    [
        ({"max_batch": 1, "threads": 1}, 1),
        ({"method": "chain", "draft_tokens": 3, "cache_tokens": 256}, 1.8),
        ({"method": "tree", "draft_tokens": 3}, 2.2),
        ({"method": "minedraft", "draft_tokens": 3, "max_batch": 4}, 1.8),
    ],
    ids=["auto", "chain", "tree", "minedraft"],
)
def test_speculation_changes_nothing_but_the_steps(plain, settings, tokens_per_step):
    with LLM(MODEL, draft=DRAFT, **settings) as llm:
        results = llm.chat(CHATS, PARAMS)
        assert_idle(llm)
    assert list(map(outcome, results)) == list(map(outcome, plain))
    assert sum(len(r.token_ids) - 1 for r in results) >= tokens_per_step * sum(r.stats.steps for r in results)


@pytest.mark.parametrize(
    ("settings", "tokens_per_step"),
    [
        ({"method": "dflash", "draft_tokens": 5}, 1.4),
        ({"method": "d2sd", "draft_tokens": 5}, 1.6),
        ({}, 1),
        ({"method": "flexdraft", "draft_tokens": 5}, 1.35),
        ({"method": FlexDraftSettings(mode="parallel"), "draft_tokens": 3}, 1.35),
    ],
    ids=["dflash", "d2sd", "auto", "flexdraft", "parallel flexdraft"],
)
def test_the_bundled_drafters_need_no_flag(small_plain, settings, tokens_per_step, caplog):
    with LLM(DRAFT, **settings) as llm:
        results = llm.chat(CHATS, PARAMS)
        assert llm._runtime.describe()["draft"].removesuffix("-flexdraft") == "bundled SmolLM2-135M-Instruct"
        assert_idle(llm)
    assert "other weights" not in caplog.text
    assert list(map(outcome, results)) == list(map(outcome, small_plain))
    assert sum(len(r.token_ids) - 1 for r in results) >= tokens_per_step * sum(r.stats.steps for r in results)
