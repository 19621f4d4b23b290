"""The planner, on a simulated clock."""

import random
from collections import Counter

import pytest

from foredraft.vllm_plugin.planner import MEMORY_STEPS, PLAIN, Plan, Planner


def flat(rows):
    return 0.050


def by_rows(rows):
    return 0.005 + 0.004 * rows


def mixed(rows):
    return 0.030 + 0.001 * rows


def simulate(planner, requests, verify, draft, accept_prob, steps=2 * MEMORY_STEPS):
    """The share of steps that each plan took."""
    dice, plans = random.Random(0), Counter()
    for _ in range(steps):
        plan = planner.plan(requests)
        plans[plan] += 1 / steps
        batch = requests // 2 if plan.overlap else requests
        planner.record_step(batch * (1 + plan.length), verify(batch * (1 + plan.length)))
        if plan.length:
            planner.record_pass(batch, draft(batch))
            accepted = [
                next((i for i in range(plan.length) if dice.random() > accept_prob), plan.length) for _ in range(batch)
            ]
            planner.record_acceptance([(plan.length, each) for each in accepted])
    return plans


@pytest.mark.parametrize(
    ("requests", "verify", "draft", "accept_prob", "best"),
    [
        pytest.param(8, flat, lambda n: 0.001, 0.8, Plan(4, False), id="cheap drafts need no halves"),
        pytest.param(32, mixed, lambda n: 0.0016 * n, 0.9, Plan(4, True), id="dear drafts are hidden"),
        pytest.param(32, mixed, lambda n: 0.0024 * n, 0.9, Plan(2, True), id="and cut to what can be hidden"),
        pytest.param(8, by_rows, lambda n: 0.001, 0.5, PLAIN, id="dear rows"),
        pytest.param(8, mixed, lambda n: 0.005, 0.05, PLAIN, id="wrong drafts"),
        pytest.param(8, flat, lambda n: 0.100, 0.8, PLAIN, id="slow drafter"),
        pytest.param(1, flat, lambda n: 0.002, 0.9, Plan(4, False), id="one request"),
    ],
)
def test_it_settles_on_the_fastest_plan(requests, verify, draft, accept_prob, best):
    assert simulate(Planner(4, adaptive=True, may_overlap=True), requests, verify, draft, accept_prob)[best] > 0.85


def test_drafts_return_when_they_pay_again():
    planner = Planner(4, adaptive=True, may_overlap=True)
    simulate(planner, 8, mixed, lambda n: 0.005, 0.05)
    simulate(planner, 8, mixed, lambda n: 0.005, 0.95)
    assert simulate(planner, 8, mixed, lambda n: 0.005, 0.95)[PLAIN] < 0.1


def test_a_slow_first_step_does_not_mislead():
    planner = Planner(4, adaptive=True, may_overlap=True)
    planner.record_step(8, 30.0)
    assert simulate(planner, 8, by_rows, lambda n: 0.001, 0.5, steps=100)[PLAIN] > 0.8


def test_a_fixed_plan_ignores_the_times_but_never_halves_one_request():
    planner = Planner(3, adaptive=False, may_overlap=True)
    assert list(simulate(planner, 8, by_rows, lambda n: 1.0, 0.1)) == [Plan(3, True)]
    assert planner.plan(1) == Plan(3, False)


@pytest.mark.parametrize(("verify", "min_path_prob"), [(flat, 0.0), (by_rows, 32 / 37)])
def test_min_path_prob_is_the_price_of_a_row_in_tokens(verify, min_path_prob):
    planner = Planner(4, adaptive=True, may_overlap=False)
    for rows in (8, 8, 40, 40):
        planner.record_step(rows, verify(rows))
    assert planner.min_path_prob(8) == pytest.approx(min_path_prob)
