"""Ways into an LLM's engine, and a drafter whose mistakes are chosen."""

import pytest

from foredraft import LLM, ForedraftError, SamplingParams
from foredraft.drafters.acceptance import AcceptanceRate, RateCorrection
from foredraft.drafters.base import Drafter
from foredraft.engine.costs import CostCurve
from foredraft.engine.speculation import Placement, Speculation
from foredraft.engine.step import Engine
from foredraft.runtime.cost_cache import CostCache


class ScriptedDrafter(Drafter):
    """Drafts chains along a known text, prompt included, and spoils the draft tokens at the depths in `wrong`."""

    def __init__(self, text, wrong=()):
        self.text = text
        self.wrong = wrong

    def propose(self, drafts, budget):
        for context, draft in drafts.items():
            node = draft.root
            for depth in range(draft.max_depth):
                position = len(context.tokens) + depth
                token = self.text[position] if position < len(self.text) else 0
                node = draft.add(
                    node, (token + 1) % 256 if depth in self.wrong else token, AcceptanceRate(0.9, RateCorrection())
                )


def engine_of(llm):
    return llm._runtime.driver.engine


def with_drafter(model, drafter, depth, overlap=False, **settings):
    llm = LLM(model, method="plain", **settings)
    schedule = {"overlapped": Placement(), "always_overlap": True} if overlap else {}
    speculation = Speculation(drafter=drafter, max_depth=depth, max_rows=depth, **schedule)
    llm._runtime.driver._engine = Engine(engine_of(llm).target, engine_of(llm).scheduler, speculation)
    return llm


def fix_costs(monkeypatch, *curves):
    """Give the next LLM these cost curves, the target's first, and keep real passes from changing them."""
    unused = iter(curves)
    monkeypatch.setattr(CostCache, "curve", lambda *_: next(unused))
    monkeypatch.setattr(CostCurve, "observe", lambda *_: None)


def scripted(model, text, depth, wrong=(), **settings):
    return with_drafter(model, ScriptedDrafter(text, wrong), depth, **settings)


def assert_idle(llm, *, drafter_failed=False):
    """Nothing runs or waits, and every page is accounted for."""
    llm._runtime.driver.between_steps(lambda: None)  # An interrupted call does not wait for the step under way.
    assert (engine_of(llm).drafting.failures.count > 0) == drafter_failed
    scheduler = engine_of(llm).scheduler
    assert not scheduler.running
    assert all(request.done for request in scheduler.waiting)
    assert scheduler.pool.available == scheduler.pool.size
    scheduler.pool.audit([])


def refusal(model):
    """Why the model does not load: one line, which names it."""
    with pytest.raises(ForedraftError) as caught:
        LLM(model, method="plain")
    assert "\n" not in str(caught.value)
    assert str(model) in str(caught.value)
    return str(caught.value)


def greedy(max_tokens, **fields):
    return SamplingParams(**{"temperature": 0, "max_tokens": max_tokens, "ignore_eos": True} | fields)


def outcome(result):
    """Everything about a result that speculation must not change."""
    return result.text, result.token_ids, result.finish_reason, result.logprobs
