"""Reasoning ends when its budget is spent, and suppressed tokens never come, under every method."""

import json
from dataclasses import replace

import pytest
import templates
from engines import assert_idle, greedy, outcome
from padding import pad_like_a_gpu
from scripts import save_model_with_markers
from tiny import save_tiny_model

from foredraft import LLM, FlexDraftSettings, SamplingParams, SMCParams, StructuredOutputsParams
from foredraft.sampling.sampler import Sampler
from foredraft.text.reply_formats import GEMMA_TAGS, GLIMMER_TAGS, HARMONY_TAGS, TOOL_FORMATS, Function, ReplyLayout

PROMPT = "the cat and the dog <think>"
LETTERS = dict.fromkeys(b"abc", 30)
CASES = [
    greedy(40, thinking_token_budget=budget, logit_bias=LETTERS, logprobs=1, **fields)
    for budget in (0, 1, 13)
    for fields in ({}, {"temperature": 1, "seed": budget, "top_k": 5})
]
WITH_GRAMMAR = StructuredOutputsParams(regex="[a-c]*</think>[0-9]{3}")
CASES.append(replace(CASES[-1], structured_outputs=WITH_GRAMMAR, ignore_eos=False))


def assert_budgets_hold(results):
    assert [result.text.index("</think>") for result in results] == [each.thinking_token_budget for each in CASES]


@pytest.mark.parametrize(
    ("model", "draft", "settings"),
    [
        ("target", None, {"method": "lookup"}),
        ("target", "target", {"method": "tree", "draft_tokens": 5}),
        ("target", "target", {"method": "minedraft", "draft_tokens": 3}),
        ("target", "trained", {"method": "d2sd", "draft_tokens": 4}),
        ("deep", "flexed", {"method": FlexDraftSettings(mode="parallel"), "draft_tokens": 3}),
    ],
    ids=["lookup", "tree", "minedraft", "d2sd", "flexdraft"],
)
def test_every_exact_method_gives_plains_text(request, model, draft, settings):
    model, draft = request.getfixturevalue(model), draft and request.getfixturevalue(draft)
    with LLM(model, method="plain") as plain, LLM(model, draft=draft, **settings) as llm:
        expected, results = (each.generate([PROMPT] * len(CASES), CASES) for each in (plain, llm))
        assert_idle(llm)
    assert list(map(outcome, results)) == list(map(outcome, expected))
    assert_budgets_hold(results)


def test_it_holds_while_the_host_runs_a_step_ahead(target, monkeypatch):
    expected = LLM(target, method="plain").generate([PROMPT] * len(CASES), CASES)
    pad_like_a_gpu(monkeypatch)
    with LLM(target, method="chain", draft=target, draft_tokens=3) as llm:
        assert [outcome(llm.generate(PROMPT, each)[0]) for each in CASES] == list(map(outcome, expected))


@pytest.mark.parametrize("smc", [None, SMCParams(), SMCParams(guard=0)], ids=["rejection", "guarded", "unguarded"])
def test_it_holds_for_rejection_sampling_and_for_particles(target, stranger, smc):
    settings = {"method": "smc"} if smc else {"method": "chain", "acceptance": "rejection"}
    with LLM(target, draft=stranger, draft_tokens=3, **settings) as llm:
        assert_budgets_hold(llm.generate([PROMPT] * len(CASES), [replace(each, smc=smc) for each in CASES]))


def test_a_budget_that_does_not_bind_changes_neither_the_text_nor_the_steps(target):
    first, second = (LLM(target, method="tree", draft=target, draft_tokens=4) for _ in range(2))
    [free], [held] = first.generate(PROMPT, greedy(60)), second.generate(PROMPT, greedy(60, thinking_token_budget=60))
    [request] = first._runtime.make_requests(list(PROMPT.encode()), CASES[4], continues=True)
    assert (held.token_ids, held.stats.steps) == (free.token_ids, free.stats.steps)
    assert [request.sampler.is_constrained(depth) for depth in (12, 13)] == [False, True]


@pytest.fixture(scope="module")
def runtime(tmp_path_factory):
    with LLM(save_model_with_markers(tmp_path_factory.mktemp("markers"), templates.QWEN3), method="plain") as llm:
        yield llm._runtime


def steered(runtime, wish, budget, structure=None, **layout):
    """The text of a model that writes `wish`, except where a mask allows one token. A "|" stands for a refused one."""
    params = SamplingParams(thinking_token_budget=budget, structured_outputs=structure)
    [request] = runtime.make_requests([0], params, continues=False, layout=ReplyLayout(**layout))
    sampler: Sampler = request.sampler
    wishes, tokens = runtime.tokenizer.encode_reply(wish), []
    while wishes:
        allowed, _ = sampler.constraints(())
        is_forced = allowed is not None and allowed.sum() == 1 and not allowed[wishes[0]]
        tokens.append(int(allowed.argmax()) if is_forced else wishes.pop(0))
        if allowed is not None and not allowed[tokens[-1]]:
            return runtime.tokenizer.decode(tokens[:-1]) + "|"
        sampler.advance(tokens[-1])
    return runtime.tokenizer.decode(tokens)


TIME = [Function(name="time")]
NEXT = "<|start|>assistant"


@pytest.mark.parametrize("tools", [{}, {"functions": TIME, "callable": TIME}], ids=["alone", "with tools"])
@pytest.mark.parametrize(
    ("form", "tags", "thinking", "wish", "text"),
    [
        ("hermes", None, "may", "<think>abcd", "<think>abc</think>d"),
        ("hermes", None, "never", "<think>abcd", "<think>abc</think>d"),
        ("hermes", None, "begun", "abéd", "abé</think>d"),
        ("hermes", None, "begun", "abc<think>", "abc</think>|"),
        ("hermes", None, "may", "Say <think>abcd", "Say <think>abcd"),
        ("hermes", None, "begun", "a</think>bcde", "a</think>bcde"),
        ("gemma4", GEMMA_TAGS, "may", "<|channel>thought\nabc", "<|channel>thought\nab<channel|>c"),
        ("harmony", HARMONY_TAGS, "may", f"{HARMONY_TAGS[0]}abc{NEXT}", f"{HARMONY_TAGS[0]}abc<|end|>{NEXT}"),
        ("harmony", HARMONY_TAGS, "begun", f"abc{NEXT}<|channel|>final", f"abc<|end|>{NEXT}<|channel|>final"),
        ("muse-glimmer", GLIMMER_TAGS, "may", f"{GLIMMER_TAGS[0]}abc{NEXT}", f"{GLIMMER_TAGS[0]}abc<|eom|>{NEXT}"),
    ],
)
def test_each_familys_reasoning_is_closed(runtime, form, tags, thinking, wish, text, tools):
    fields = {"tags": tags} if tags else {}
    assert steered(runtime, wish, 3, format=TOOL_FORMATS[form], thinking=thinking, **fields, **tools) == text


def test_a_structure_or_a_call_follows_and_a_call_that_has_begun_is_not_cut(runtime):
    form, call = TOOL_FORMATS["qwen-xml"], TOOL_FORMATS["qwen-xml"].write([("time", {})])
    begun, choice = {"format": form, "thinking": "begun"}, StructuredOutputsParams(choice=["Yes"])
    forced = begun | {"functions": TIME, "callable": TIME, "must_call": True}
    assert steered(runtime, "abcYes", 3, choice, **begun) == "abc</think>Yes"
    assert steered(runtime, f"abc{call}", 3, **forced) == f"abc</think>{call}"
    assert steered(runtime, f"abc{call}", 16, **forced) == f"abc{call}"


def test_suppressed_tokens_never_come(target, tmp_path):
    params = [greedy(30), greedy(30, temperature=1, seed=0, top_k=3)]
    usual = {token for each in LLM(target, method="plain").generate(["a"] * 2, params) for token in each.token_ids}
    model = save_tiny_model(tmp_path)
    (model / "generation_config.json").write_text(json.dumps({"suppress_tokens": sorted(usual)}))
    params.append(greedy(3, logit_bias=dict.fromkeys(usual, 100)))
    with LLM(model, method="plain") as plain, LLM(model, method="tree", draft=target, draft_tokens=3) as llm:
        expected, results = (each.generate(["a"] * 3, params) for each in (plain, llm))
    assert list(map(outcome, results)) == list(map(outcome, expected))
    assert usual.isdisjoint(token for result in results for token in result.token_ids)
