"""Ways into an LLM's engine, and a drafter whose mistakes are chosen."""

from foredraft import LLM, SamplingParams
from foredraft.drafters.base import Drafter
from foredraft.drafters.hit_rates import Form, HitRate
from foredraft.engine.budget import FixedBudget
from foredraft.engine.step import Speculation


class ScriptedDrafter(Drafter):
    """Drafts chains along a known text, prompt included, and spoils the guesses at the depths in `wrong`."""

    def __init__(self, text, wrong=()):
        self.text = text
        self.wrong = wrong

    def propose(self, drafts, budget):
        for context, draft in drafts.items():
            node = draft.root
            for depth in range(draft.max_depth):
                position = len(context.tokens) + depth
                token = self.text[position] if position < len(self.text) else 0
                node = draft.add(node, (token + 1) % 256 if depth in self.wrong else token, HitRate(0.9, Form()))


def engine_of(llm):
    return llm._driver.engine


def scripted(model, text, depth, wrong=(), **settings):
    llm = LLM(model, method="plain", **settings)
    engine_of(llm).speculation = Speculation(ScriptedDrafter(text, wrong), FixedBudget(), depth, depth)
    return llm


def assert_idle(llm):
    """Nothing runs or waits, and every page is accounted for."""
    scheduler = engine_of(llm).scheduler
    assert not scheduler.running
    assert all(request.done for request in scheduler.waiting)
    assert scheduler.pool.available == scheduler.pool.size
    scheduler.pool.audit([])


def greedy(max_tokens, **fields):
    return SamplingParams(**{"temperature": 0, "max_tokens": max_tokens, "ignore_eos": True} | fields)


def outcome(result):
    """Everything about a result that speculation must not change."""
    return result.text, result.token_ids, result.finish_reason, result.logprobs
