"""The row budget against given costs. No test here reads a clock."""

import pytest
from engines import engine_of, fix_costs, greedy

from foredraft import LLM
from foredraft.drafters.acceptance import AcceptanceRate, RateCorrection
from foredraft.drafters.draft import Draft
from foredraft.engine.budget import MeasuredPlanner
from foredraft.engine.costs import CostCurve

CPU = {1: 1.0, 5: 1.0, 10: 2.0}
GPU = {1: 1.0, 100: 1.1}


def chain(*accept_probs):
    draft = Draft(16, 16)
    node = draft.root
    for accept_prob in accept_probs:
        node = draft.add(node, 0, AcceptanceRate(accept_prob, RateCorrection()))
    return draft


def chosen(costs, drafts):
    budget = MeasuredPlanner(CostCurve(costs), None).begin(len(drafts), len(drafts))
    return [len(nodes) for nodes in budget.select(drafts)]


def test_rows_are_spent_while_they_pay():
    assert chosen(CPU, [chain(*[0.6] * 7)]) == [4]  # the fifth scores 0.08, and its row costs 0.2
    assert chosen(CPU, [chain(*[0.8] * 9)]) == [7]
    assert chosen(GPU, [chain(*[0.6] * 7)]) == [7]


def test_free_rows_go_to_the_likeliest_draft_tokens_in_the_batch():
    assert chosen(CPU, [chain(0.2, 0.2), chain(0.9, 0.5, 0.7, 0.5)]) == [0, 3]


def test_a_large_batch_verifies_nothing():
    assert chosen(CPU, [chain(0.95, 0.95) for _ in range(16)]) == [0] * 16


def test_a_curve_interpolates_and_follows_a_lasting_change_only():
    curve = CostCurve(CPU)
    assert [curve(rows) for rows in (1, 3, 7.5, 20)] == [1, 1, 1.5, 4]
    curve.observe(1, 50.0)
    assert curve(1) == 1
    for _ in range(8):
        curve.observe(10, 6.0)
    assert curve(1) == 3


class Metered:
    """A chain whose target costs `CPU` and whose drafter a twentieth of that, with the bill for its passes."""

    def __init__(self, monkeypatch, target, draft):
        curves = [CostCurve(CPU), CostCurve({rows: cost / 20 for rows, cost in {1: 1, 10: 1, 20: 2}.items()})]
        fix_costs(monkeypatch, *curves)
        self.llm = LLM(target, method="chain", draft=draft, max_batch=32)
        engine = engine_of(self.llm)
        self.bill = 0
        self.drafter = engine.speculation.drafter._model.decoder
        for decoder, curve in zip((engine.target, self.drafter), curves, strict=True):
            decoder.forward = self._billed(decoder.forward, curve)

    def _billed(self, run, curve):
        def billed(rows):
            self.bill += curve(len(rows))
            return run(rows)

        return billed

    def speedup(self, batch, tokens=400):
        bills = []
        for speculate in (False, True):
            self.bill = 0
            self.llm.generate([[i] for i in range(batch)], greedy(tokens, temperature=1, seed=0, speculate=speculate))
            bills.append(self.bill)
        return bills[0] / bills[1]


def test_a_good_drafter_pays_alone_and_rests_under_load(monkeypatch, target):
    metered = Metered(monkeypatch, target, target)
    assert metered.speedup(1) > 3
    assert metered.speedup(32, 60) > 0.98
    assert metered.speedup(1) > 3


def test_the_drafter_leaves_alone_the_prompts_of_a_load_that_it_cannot_help(monkeypatch, target):
    metered, passes = Metered(monkeypatch, target, target), []
    scheduler, run = engine_of(metered.llm).scheduler, metered.drafter.run
    metered.drafter.run = lambda rows: (passes.append((scheduler.load, len(rows))), run(rows))[1]
    metered.llm.generate([[i] * 200 for i in range(32)], greedy(2))
    assert all(load <= 5 for load, _ in passes)  # only for the last few, which leave rows free
    passes.clear()
    metered.llm.generate([[99] * 200], greedy(1))
    assert passes == [(1, 199)]


@pytest.mark.parametrize("batch", [1, 4, 32])
def test_a_useless_drafter_costs_little(monkeypatch, target, stranger, batch):
    assert Metered(monkeypatch, target, stranger).speedup(batch) > 0.96


def test_drafting_resumes_when_the_drafter_recovers(monkeypatch, target):
    metered = Metered(monkeypatch, target, target)
    assert metered.speedup(1) > 3
    good = metered.drafter.run
    metered.drafter.run = lambda rows: -good(rows)
    assert metered.speedup(1) > 0.93
    assert metered.speedup(1) > 0.96
    metered.drafter.run = good
    assert metered.speedup(1) > 2
