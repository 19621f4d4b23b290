"""Stops, limits and settings hold at every position inside an accepted block."""

import json
import re

import pytest
import torch
from engines import assert_idle, greedy, outcome, scripted
from tiny import EOS_TOKEN_ID, save_tiny_model
from transformers import AutoModelForCausalLM

from foredraft import LLM, SamplingParams, StructuredOutputsParams

PROMPT = list(b"word word word word word")
LETTERS = dict.fromkeys(b"abcdefghijklmnopqrstuvwxyz", 100)  # a bias that makes a random model write text


@pytest.fixture(scope="module")
def plain(target):
    llm = LLM(target, method="plain")
    return lambda params: llm.generate([PROMPT], params)[0]


@pytest.fixture(scope="module")
def letters(plain):
    return plain(greedy(40, logit_bias=LETTERS))


def streamed(llm, params):
    """The result, once its pieces are seen to join to it."""
    pieces = list(llm.stream(PROMPT, params))
    result = pieces[-1].result
    assert "".join(piece.text for piece in pieces) == result.text
    assert [token for piece in pieces for token in piece.token_ids] == result.token_ids
    assert sum(len(piece.token_ids) for piece in pieces if piece.from_draft) == result.stats.accepted
    assert_idle(llm)
    return result


def test_an_end_of_text_inside_a_block_ends_the_reply(tmp_path, plain):
    tokens = plain(greedy(10)).token_ids
    assert tokens[2] not in tokens[:2]
    model = save_tiny_model(tmp_path, eos_token_id=[EOS_TOKEN_ID, tokens[2]])
    result = streamed(scripted(model, PROMPT + tokens, 5), greedy(10, ignore_eos=False))
    assert (result.token_ids, result.finish_reason) == (tokens[:3], "stop")
    assert (result.stats.accepted, result.stats.steps) == (2, 1)
    assert streamed(scripted(model, PROMPT + tokens, 5), greedy(10)).token_ids == tokens


@pytest.mark.parametrize("limit", [1, 2, 3, 4, 5])
def test_max_tokens_is_exact(target, limit):
    params = greedy(limit, logit_bias={ord("d"): 100})
    result = streamed(LLM(target, method="lookup", draft_tokens=3), params)
    assert (result.text, result.finish_reason) == ("d" * limit, "length")


@pytest.mark.parametrize("offset", range(20))
def test_a_stop_string_cuts_text_ids_and_logprobs_together(target, plain, letters, offset):
    stop = letters.text[offset : offset + 2]
    cut = letters.text.index(stop)
    params = greedy(40, logit_bias=LETTERS, stop=stop, logprobs=2)
    result = streamed(scripted(target, PROMPT + letters.token_ids, 8), params)
    assert (result.text, result.finish_reason) == (letters.text[:cut], "stop")
    assert result.token_ids == [entry.token_id for entry in result.logprobs] == letters.token_ids[: cut + 2]
    assert outcome(result) == outcome(plain(params))


@pytest.mark.parametrize("limit", [3, 5])
def test_a_stop_before_or_at_the_limit_wins(target, letters, limit):
    params = greedy(limit, logit_bias=LETTERS, stop=letters.text[:3])
    result = streamed(scripted(target, PROMPT + letters.token_ids, 6), params)
    assert (result.token_ids, result.finish_reason) == (letters.token_ids[:3], "stop")


@pytest.mark.parametrize("depth", [1, 2, 4])
def test_a_block_may_end_inside_a_character(target, depth):
    text = "a😀你好🎉é"
    params = SamplingParams(temperature=0, structured_outputs=StructuredOutputsParams(choice=[text]))
    result = streamed(scripted(target, PROMPT + list(text.encode()), depth), params)
    assert result.text == text
    assert result.stats.accepted > 5


def test_logprobs_are_the_targets_before_any_setting(target, plain):
    params = greedy(10, logprobs=3, presence_penalty=2, temperature=0.5, seed=0, logit_bias=LETTERS)
    result = streamed(scripted(target, PROMPT + plain(params).token_ids, 4), params)
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(target)(torch.tensor([PROMPT + result.token_ids])).logits
    for entry, expected in zip(result.logprobs, logits[0, len(PROMPT) - 1 : -1].log_softmax(-1), strict=True):
        assert entry.logprob == pytest.approx(expected[entry.token_id].item(), abs=0.05)
        assert list(entry.top.values()) == pytest.approx(expected.topk(3).values.tolist(), abs=0.05)


@pytest.mark.parametrize(
    "penalty",
    [{"frequency_penalty": -2}, {"frequency_penalty": 2}, {"presence_penalty": 2}, {"repetition_penalty": 1.5}],
    ids=str,
)
def test_penalties_count_the_drafts_before_each_position(target, plain, letters, penalty):
    params = greedy(40, logit_bias=LETTERS, **penalty)
    expected = plain(params)
    assert expected.text != letters.text
    for drafted in (expected, letters):
        assert streamed(scripted(target, PROMPT + drafted.token_ids, 6), params).text == expected.text


def test_a_banned_token_stays_out_however_often_it_is_drafted(target, letters):
    banned = max(set(letters.token_ids), key=letters.token_ids.count)
    params = greedy(40, logit_bias=LETTERS | {banned: -100})
    assert banned not in streamed(scripted(target, [banned] * 100, 4), params).token_ids


def test_min_tokens_counts_tokens(target, plain):
    params = SamplingParams(temperature=0, min_tokens=6, logit_bias={EOS_TOKEN_ID: 100})
    expected = plain(params)
    assert expected.token_ids.index(EOS_TOKEN_ID) == 6
    for drafted in (expected.token_ids, [EOS_TOKEN_ID] * 9):
        assert outcome(streamed(scripted(target, PROMPT + drafted, 4), params)) == outcome(expected)


def test_min_tokens_delays_stop_strings_and_stop_ids(plain):
    bias = {ord("x"): 100}
    assert plain(greedy(20, min_tokens=6, logit_bias=bias, stop="x")).text == "x" * 6
    assert plain(greedy(20, min_tokens=6, logit_bias=bias, stop_token_ids=[ord("x")])).token_ids.index(ord("x")) == 6


def test_a_schema_holds_against_illegal_drafts(target, plain):
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    form = StructuredOutputsParams(json=schema | {"additionalProperties": False})
    params = SamplingParams(seed=1, min_tokens=30, structured_outputs=form)
    expected = plain(params)
    assert json.loads(expected.text) in ({"ok": True}, {"ok": False})
    for wrong in [(), (0,), (2,)]:
        llm = scripted(target, PROMPT + list(expected.text.encode() + b"} and more"), 5, wrong)
        assert outcome(streamed(llm, params)) == outcome(expected)


def test_a_pattern_holds_under_rejection_sampling(target, stranger):
    llm = LLM(target, method="chain", draft=stranger, draft_tokens=3, acceptance="rejection")
    params = SamplingParams(n=8, seed=0, structured_outputs=StructuredOutputsParams(regex=r"[a-c]{9}-\d"))
    assert all(re.fullmatch(r"[a-c]{9}-\d", result.text) for result in llm.generate("a", params))


@pytest.mark.parametrize(
    ("wrong", "per_step", "by_position"), [((), 5, [12] * 4), ((0,), 1, [0] * 4), ((2,), 3, [20, 20, 0, 0])]
)
def test_figures(target, plain, wrong, per_step, by_position):
    stats = streamed(scripted(target, PROMPT + plain(greedy(61)).token_ids, 4, wrong), greedy(61)).stats
    assert (stats.tokens_per_step, stats.steps, stats.accepted) == (per_step, 60 // per_step, 60 - 60 // per_step)
    assert stats.accepted_by_position == by_position
    assert stats.drafted == sum(stats.drafted_by_position)
    assert (stats.drafted == stats.accepted) == (not wrong)
    assert stats.prompt_tokens == len(PROMPT)
    assert min(stats.prefill_seconds, stats.decode_seconds) > 0


def test_one_request_can_turn_speculation_off(target):
    llm = LLM(target, method="chain", draft=target, draft_tokens=3)
    on, off = llm.generate([PROMPT] * 2, [greedy(20), greedy(20, speculate=False)])
    assert on.token_ids == off.token_ids
    assert on.stats.drafted > off.stats.drafted == 0
