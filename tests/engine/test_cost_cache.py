"""Cost curves are remembered between starts. The timings here are made up, so no test reads a clock."""

import json
import os

import pytest
from engines import engine_of
from flex import save_flex_drafter

from foredraft import LLM
from foredraft.engine.costs import row_counts
from foredraft.runtime import cost_cache


@pytest.fixture
def timed(tmp_path, monkeypatch):
    """The names of the passes that have been timed. The nth takes n seconds a row."""
    names = []

    def time_pass(each):
        names.append(each.name)
        return {rows: float(len(names) * rows) for rows in row_counts(each.backend)}

    monkeypatch.setenv("FOREDRAFT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(cost_cache, "_FEWEST_BYTES", 0)
    monkeypatch.setattr(cost_cache, "time_pass", time_pass)
    return names


def planner(model, **settings):
    return engine_of(LLM(model, **{"method": "lookup", "threads": 2} | settings)).speculation.in_turn.planner


def test_a_second_start_times_nothing(deep, tmp_path, timed):
    for _ in range(2):
        curves = planner(deep, method="flexdraft", draft=save_flex_drafter(tmp_path / "flex", deep))
        assert timed == ["decoder", "flexdraft", "flexdraft-masks"]
        assert (curves.target(3), curves.drafter(3)) == (3, 6)


def test_whatever_changes_the_cost_has_a_curve_of_its_own(target, deep, timed, monkeypatch):
    starts = [(target, {}), (deep, {}), *((target, s) for s in ({"threads": 1}, {"quantize": "int8"}))]
    starts += [(target, {"device": "reference"}), (target, {"kv_cache_dtype": "int8"})]
    for _ in range(2):
        assert [planner(model, **settings).target(1) for model, settings in starts] == [1, 2, 3, 4, 5, 6]
    monkeypatch.setattr(cost_cache, "_cpu_name", lambda: "another")
    assert planner(target).target(1) == 7


@pytest.mark.parametrize(
    "damage",
    [
        lambda stored: b"\xff{",
        lambda stored: b"[]",
        lambda stored: {"key": stored["key"]},
        lambda stored: stored | {"key": stored["key"] | {"format": 2}},
        lambda stored: stored | {"seconds": stored["seconds"][1:]},
        lambda stored: stored | {"seconds": stored["seconds"][::-1]},
        lambda stored: stored | {"attention": [0, -1]},
        lambda stored: stored | {"seconds": [0, *stored["seconds"][1:]]},
        lambda stored: stored | {"seconds": [float("nan"), *stored["seconds"][1:]]},
    ],
)
def test_a_damaged_file_is_made_again(target, tmp_path, timed, damage):
    planner(target)
    [path] = (tmp_path / "cache/costs").iterdir()
    damaged = damage(json.loads(path.read_text()))
    path.write_bytes(damaged if isinstance(damaged, bytes) else json.dumps(damaged).encode())
    assert [planner(target).target(1) for _ in range(2)] == [2, 2]


def test_an_old_file_is_made_again(target, tmp_path, timed):
    planner(target)
    os.utime(*(tmp_path / "cache/costs").iterdir(), (0, 0))
    assert planner(target).target(1) == 2


@pytest.mark.parametrize(
    ("ratios", "refuted"), [([0.5] * 8, True), ([0.5] * 7 + [1], False), ([0.9] * 30, False), ([3] * 30, False)]
)
def test_only_steadily_faster_passes_refute_the_timings(target, timed, ratios, refuted):
    curve = planner(target, method="chain", draft=target).target
    for ratio in ratios * (1 if refuted else 2):
        curve.observe(4, 4 * ratio)
    planner(target, method="chain", draft=target)
    assert len(timed) == (4 if refuted else 2)


def test_timing_again_keeps_the_faster_figure_for_each_size(target, timed, monkeypatch):
    curve = planner(target).target
    for _ in range(8):
        curve.observe(4, 1)
    monkeypatch.setattr(cost_cache, "time_pass", lambda each: dict.fromkeys(row_counts(each.backend), 2.5))
    assert [planner(target).target(rows) for rows in (1, 2, 3, 24)] == [1, 2, 2.5, 2.5]


@pytest.mark.parametrize("folder", ["off", "file/cache"])
def test_without_a_usable_cache_every_start_times(target, tmp_path, timed, monkeypatch, folder):
    (tmp_path / "file").touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FOREDRAFT_CACHE", folder)
    assert [planner(target).target(1) for _ in range(2)] == [1, 2]
    assert os.listdir(tmp_path) == ["file"]
