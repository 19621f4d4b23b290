"""The row budget against given costs. No test here reads a clock."""

import math

import numpy as np
import pytest
from engines import engine_of, fix_costs, greedy

from foredraft import LLM
from foredraft.engine.costs import AttentionCost, CostCurve, Load
from foredraft.engine.planner import MeasuredPlanner
from foredraft.ops.cuda.layout.buckets import bucket

CPU = {1: 1.0, 5: 1.0, 10: 2.0}
GPU = {1: 1.0, 100: 1.1}


def chain(*accept_probs):
    return np.cumprod(accept_probs)


def chosen(costs, chains):
    """How many tokens of each chain are verified."""
    path_probs = np.concatenate(chains)
    count = MeasuredPlanner(CostCurve(costs), None).begin(Load(len(chains)), len(chains)).select(path_probs)
    least = np.sort(path_probs)[-count] if count else math.inf
    return [np.count_nonzero(each >= least) for each in chains]


def test_rows_are_spent_while_they_pay():
    assert chosen(CPU, [chain(*[0.6] * 7)]) == [4]  # the fifth scores 0.08, and its row costs 0.2
    assert chosen(CPU, [chain(*[0.8] * 9)]) == [7]
    assert chosen(GPU, [chain(*[0.6] * 7)]) == [7]


def test_free_rows_go_to_the_likeliest_draft_tokens_in_the_batch():
    assert chosen(CPU, [chain(0.2, 0.2), chain(0.9, 0.5, 0.7, 0.5)]) == [0, 3]


def test_a_large_batch_verifies_nothing():
    assert chosen(CPU, [chain(0.95, 0.95) for _ in range(16)]) == [0] * 16


def test_a_padded_pass_is_filled_and_keeps_its_size_while_that_is_nearly_the_best():
    planner = MeasuredPlanner(CostCurve({1: 1.0, 16: 1.0, 32: 1.5}), None, bucket)

    def rows(*accept_probs):
        return planner.begin(Load(3), 3).select(np.tile(chain(*accept_probs), 3))

    assert rows(*[0.6] * 6) == 12  # Three sequences take four rows.
    assert rows(0.9) == 12
    assert rows(*[0.99] * 10) == 28
    assert rows(*[0.6] * 6) == 12
    assert rows(0.01) == 0


def test_one_load_does_not_change_the_prices_for_another():
    curve, loads = CostCurve(CPU), [Load(1, 100), Load(1, 5000), Load(4, 100), Load(128, 100)]
    for spoilt, load in enumerate(loads):
        for _ in range(50):
            curve.observe(2, 9.0, load)
        assert [curve(2, each) for each in loads] == pytest.approx([9] * (1 + spoilt) + [1] * (3 - spoilt), rel=0.05)


def test_a_price_that_no_pass_confirms_fades():
    planner, load = MeasuredPlanner(CostCurve(CPU), CostCurve({1: 0.1, 10: 0.1})), Load(1)
    for _ in range(20):
        planner.drafter.observe(1, 1.0, load)
    for _ in range(500):
        planner.target.observe(1, 2.0, load)
        planner.age(load)
    assert (planner.target(1, load), planner.drafter(1, load)) == pytest.approx((2, 0.2), rel=0.05)


def test_a_pass_that_was_not_timed_changes_nothing():
    planner = MeasuredPlanner(CostCurve(CPU), CostCurve({1: 0.1, 10: 0.1}))
    for _ in range(20):
        budget = planner.begin(Load(1), 1)
        budget.charge(1)
        budget.finish_drafting(math.nan)
        budget.finish(math.nan)
    assert (planner.target(1, Load(1)), planner.begin(Load(1), 1).pass_price(1)) == (1, 0.1)


def test_a_curve_interpolates_and_follows_a_lasting_change_only():
    curve = CostCurve(CPU)
    assert [curve(rows) for rows in (1, 3, 7.5, 20)] == [1, 1, 1.5, 4]
    curve.observe(1, 50.0)
    assert curve(1) == 1
    for _ in range(8):
        curve.observe(10, 6.0)
    assert curve(1) == pytest.approx(3, rel=0.02)  # The shape has taken one small step too.


def test_a_curve_learns_the_size_that_it_had_wrong():
    curve = CostCurve({1: 1.0, 4: 1.0, 8: 1.0})
    for _ in range(100):
        for rows, seconds in {1: 2.0, 4: 2.0, 8: 3.0}.items():
            curve.observe(rows, seconds)
    assert [curve(rows) for rows in (1, 4, 8)] == pytest.approx([2, 2, 3], rel=0.02)


def test_a_long_context_makes_rows_dearer():
    curve = CostCurve(CPU, attention=AttentionCost(per_sequence=1e-4, per_row=2e-4))
    assert curve(4, Load(2, 1000)) == pytest.approx(1 + 0.2 + 0.8)
    counts = [MeasuredPlanner(curve, None).begin(Load(1, n), 1).select(chain(*[0.6] * 7)) for n in (0, 3000)]
    assert counts == [4, 2]


def test_context_beyond_a_drafters_window_costs_nothing():
    curve = CostCurve(CPU, attention=AttentionCost(per_sequence=1e-4, per_row=2e-4), window=1000)
    assert curve(4, Load(2, 500)) < curve(4, Load(2, 1000)) == curve(4, Load(2, 16_000))
    assert curve.on_share(0.5)(4, Load(2, 1000)) == curve.on_share(0.5)(4, Load(2, 16_000))


def test_the_drafters_price_includes_the_time_between_its_passes():
    planner = MeasuredPlanner(CostCurve(CPU), CostCurve({1: 0.1, 10: 0.1}))
    for _ in range(10):
        budget = planner.begin(Load(1), 1)
        budget.charge(1, 0.1)
        budget.finish_drafting(0.25)
    assert planner.begin(Load(1), 1).pass_price(1) == pytest.approx(0.25)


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
            self.bill += curve(len(rows.tokens))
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
    metered.drafter.run = lambda rows: (passes.append((scheduler.load, len(rows.tokens))), run(rows))[1]
    metered.llm.generate([[i] * 200 for i in range(32)], greedy(2))
    assert all(load <= 5 for load, _ in passes)  # only for the last few, which leave rows free
    passes.clear()
    metered.llm.generate([[99] * 200], greedy(100))
    assert passes[0] == (1, 199)


def test_a_long_prompt_is_read_only_for_a_reply_that_repays_it(monkeypatch, target):
    metered, rows = Metered(monkeypatch, target, target), []
    metered.drafter.run = lambda each, run=metered.drafter.run: (rows.append(len(each.tokens)), run(each))[1]
    metered.llm.generate([[1] * 400], greedy(3))
    assert not rows
    metered.llm.generate([[2] * 400], greedy(60))
    assert sum(rows) > 400


def test_a_prompt_is_read_at_once_if_the_whole_drafts_will_repay_it(monkeypatch, target):
    """The first token of each draft would not repay it. It must not be left for the reply to wait on, either."""
    fix_costs(monkeypatch, CostCurve(CPU), CostCurve({1: 0.04, 10: 0.3}))
    llm = LLM(target, method="chain", draft=target)
    timeline, decoder, rows = llm._runtime.start_timeline(), engine_of(llm).speculation.drafter._model.decoder, []
    decoder.run = lambda each, run=decoder.run: (rows.append((len(timeline), len(each.tokens))), run(each))[1]
    llm.generate([[1] * 400], greedy(32))
    end_of_prefill = max(index for index, span in enumerate(timeline) if span.name == "prompt")
    assert sum(count for spans, count in rows if spans <= end_of_prefill) >= 399


def test_drafting_resumes_at_once_when_the_load_drops(monkeypatch, target):
    metered = Metered(monkeypatch, target, target)
    *_, last = metered.llm.generate([[i] * 300 for i in range(16)], [greedy(80)] * 15 + [greedy(200)])
    assert last.stats.steps < 80 + 120 / 3


def test_the_drafter_is_not_called_under_a_load_that_nothing_can_help(monkeypatch, target):
    metered, batches = Metered(monkeypatch, target, target), []
    engine_of(metered.llm).speculation.drafter.order = lambda batch, *_: batches.append(len(batch.drafting))
    metered.llm.generate([[i] for i in range(16)], [greedy(10)] * 15 + [greedy(20)])
    assert set(batches) == {1}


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
