"""Grammars and drafts together."""

import json
import threading

import pytest
from engines import ScriptedDrafter, assert_idle, engine_of, greedy, outcome, with_drafter

from foredraft import LLM, FlexDraftSettings, ForedraftError, SamplingParams, StructuredOutputsParams
from foredraft.drafters.acceptance import AcceptanceRate, RateCorrection
from foredraft.drafters.base import Drafter
from foredraft.drafters.draft import Draft
from foredraft.sampling import grammar

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 9},
        "score": {"type": "integer", "minimum": 0, "maximum": 999},
    },
    "required": ["name", "score"],
    "additionalProperties": False,
}
PARAMS = [
    SamplingParams(
        temperature=temperature, seed=seed, logprobs=1, structured_outputs=StructuredOutputsParams(json=SCHEMA)
    )
    for seed, temperature in enumerate([0, 0.7, 1.5])
]


def following(regex, **fields):
    return SamplingParams(seed=0, structured_outputs=StructuredOutputsParams(regex=regex), **fields)


@pytest.mark.parametrize(
    ("model", "draft", "settings"),
    [
        ("target", None, {"method": "lookup"}),
        ("target", "stranger", {"method": "tree", "draft_tokens": 5}),
        ("target", "target", {"method": "minedraft", "draft_tokens": 3}),
        ("target", "trained", {"method": "d2sd", "draft_tokens": 4}),
        ("deep", "flexed", {"method": FlexDraftSettings(mode="parallel"), "draft_tokens": 3}),
    ],
    ids=["lookup", "tree", "minedraft", "d2sd", "flexdraft"],
)
def test_any_drafter_gives_plains_text_in_fewer_steps(request, model, draft, settings):
    model, draft = request.getfixturevalue(model), draft and request.getfixturevalue(draft)
    with LLM(model, method="plain") as plain, LLM(model, draft=draft, **settings) as llm:
        expected, results = plain.generate(["a"] * 3, PARAMS), llm.generate(["a"] * 3, PARAMS)
        assert_idle(llm)
    assert list(map(outcome, results)) == list(map(outcome, expected))
    assert all(json.loads(result.text).keys() == {"name", "score"} for result in results)
    assert all(result.stats.accepted for result in results)


def test_rejection_sampling_stays_in_the_grammar(target, stranger):
    with LLM(target, method="chain", draft=stranger, draft_tokens=4, acceptance="rejection") as llm:
        assert all(json.loads(result.text).keys() == {"name", "score"} for result in llm.generate(["a"] * 3, PARAMS))
        assert_idle(llm)


def test_forced_tokens_need_no_drafter(target):
    with with_drafter(target, Drafter(), 8) as llm:
        [result] = llm.generate("a", following("[ab]12345678[ab]"))
    assert (result.stats.steps, result.stats.drafted, result.stats.accepted) == (2, 8, 8)


def test_the_mask_reaches_the_depths_of_a_draft(target, stranger):
    """Unmasked, a stranger would draft one of two letters about once in a hundred times."""
    with LLM(target, method="tree", draft=stranger, draft_tokens=3) as llm:
        [result] = llm.generate("a", following("([ab][cd]){40}"))
    assert result.stats.accepted_by_position[1] >= result.stats.steps / 4


def test_each_branch_has_its_own_place_in_the_grammar(target):
    with LLM(target, method="plain") as llm:
        spec = llm._runtime.grammar_spec(following("a1[xy]|b22[xy]!"), None, "")
        draft = Draft(4, 16, llm._runtime.grammars.start(spec))
    rate = AcceptanceRate(0.5, RateCorrection())
    a, b, c = (draft.add(draft.root, token, rate) for token in b"abc")
    draft.add(c, ord("1"), rate)
    draft.add(a, ord("2"), rate)
    assert draft.add(b, ord("2"), rate) is b.forced
    assert {bytes(node.path): node.path_prob for node in draft.best()} == dict.fromkeys(
        [b"a", b"a1", b"b", b"b2", b"b22"], 0.5
    )


def test_drafts_that_break_the_grammar_or_run_past_its_end_get_no_rows(target):
    with with_drafter(target, ScriptedDrafter([*b"a", *b"777x7777"]), 6) as llm:
        [result] = llm.generate("a", following("[0-9]{3}", logit_bias={ord("7"): 100}))
    assert (result.text, result.finish_reason, result.stats.drafted) == ("777", "stop", 2)


def test_a_costly_grammar_sits_out_until_its_mask_is_ready(target, monkeypatch):
    params, gate, make_mask = following("[a-z]{20}"), threading.Event(), grammar.Grammar._mask
    with LLM(target, method="lookup") as llm:
        [expected] = llm.generate("a", params)
        monkeypatch.setattr(grammar, "COSTLY_SECONDS", -1)
        costly = llm.stream("a", params)
        monkeypatch.setattr(grammar.Grammar, "_mask", lambda place: gate.wait(60) and make_mask(place))
        next(costly)
        [other] = llm.generate("b", greedy(30))
        assert (len(other.token_ids), engine_of(llm).scheduler.running[0].generated) == (30, 1)
        gate.set()
        assert list(costly)[-1].result.text == expected.text


def test_a_grammar_that_gives_up_in_mid_reply_fails_only_its_request(target):
    """After the first letters, more rules are open than llguidance will hold."""
    rules = [f'start: /[ab]/ /[cd]/ "e" ({" | ".join(f"r{i}" for i in range(3000))})']
    tangle = StructuredOutputsParams(grammar="\n".join([*rules, *(f'r{i}: "(" r{i}? "{i}"' for i in range(3000))]))
    with LLM(target, method="tree", draft=target, draft_tokens=3) as llm:
        other = llm.stream("b", greedy(400))
        next(other)
        doomed = llm.stream("a", SamplingParams(structured_outputs=tangle))
        with pytest.raises(ForedraftError, match="cannot be followed"):
            list(doomed)
        assert len(list(other)[-1].result.token_ids) == 400
        assert_idle(llm)
