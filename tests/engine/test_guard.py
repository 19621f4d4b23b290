"""Whichever hook of a drafter fails, and however, the text is that of plain decoding."""

import re

import pytest
from blocks import save_block_drafter
from engines import ScriptedDrafter, assert_idle, engine_of, fix_costs, greedy, outcome, with_drafter
from flex import save_flex_drafter

from foredraft import LLM, FlexDraftSettings
from foredraft.drafters.acceptance import AcceptanceRate, RateCorrection
from foredraft.drafters.block.flexdraft.parallel import MaskBranches
from foredraft.drafters.small.drafter import TreeDrafter
from foredraft.engine.costs import CostCurve

PROMPTS, PARAMS = [list(b"once upon"), list(b"a")], greedy(20)


def fail(*_):
    raise RuntimeError("broken")


def assert_survives(llm, model, caplog, cause="RuntimeError at .*test_guard.py"):
    expected = LLM(model, method="plain").generate(PROMPTS, PARAMS)
    assert list(map(outcome, llm.generate(PROMPTS, PARAMS))) == list(map(outcome, expected))
    [warning] = caplog.messages
    assert re.search(cause, warning)
    assert_idle(llm, drafter_failed=True)


@pytest.mark.parametrize("hook", ["read_prompts", "propose", "extend_pass", "learn", "accuracy", "scratch_slots"])
def test_a_hook_raises(target, monkeypatch, caplog, hook):
    llm = LLM(target, draft=target, draft_tokens=3, threads=2)
    monkeypatch.setattr(TreeDrafter, hook, fail if callable(getattr(TreeDrafter, hook)) else property(fail))
    assert_survives(llm, target, caplog)


def test_absorb_raises(target, tmp_path, caplog):
    llm = LLM(target, draft=save_block_drafter(tmp_path), draft_tokens=3)
    engine_of(llm).speculation.drafter.absorb = fail
    assert_survives(llm, target, caplog)


@pytest.mark.parametrize("hook", ["extra_seconds", "forward"])
def test_a_pass_extension_raises_after_doing_its_work(deep, tmp_path, monkeypatch, caplog, hook):
    fix_costs(monkeypatch, *(CostCurve({1: cost, 100: cost}) for cost in (1, 0.1, 0.1)))
    llm = LLM(deep, method=FlexDraftSettings(mode="parallel"), draft=save_flex_drafter(tmp_path, deep))
    original = getattr(MaskBranches, hook)
    monkeypatch.setattr(MaskBranches, hook, lambda *arguments: fail(original(*arguments)))
    assert_survives(llm, deep, caplog)


@pytest.mark.parametrize(
    ("token", "cause"), [(10**6, "1000000 is not in the target's vocabulary"), (-1, "-1 is not"), (1.5, "TypeError")]
)
def test_a_draft_token_is_not_a_token(target, caplog, token, cause):
    assert_survives(with_drafter(target, ScriptedDrafter([token] * 99), 3), target, caplog, cause)


def test_a_rate_above_one_is_refused():
    with pytest.raises(ValueError, match="from 0 to 1"):
        AcceptanceRate(1.5, RateCorrection())
