"""The sweep of features runs, on a tiny model and with tiny inputs."""

import importlib

import pytest
from gpu_benchmark import ROOT


@pytest.fixture
def sweep(target, monkeypatch, capsys):
    """Runs the benchmark, and returns the lines that it prints."""
    monkeypatch.syspath_prepend(ROOT)
    main = importlib.import_module("benchmarks.features.__main__").main

    def run(*arguments):
        main(["--model", str(target), "--scale", "0.001", "--seconds", "0", "--threads", "1", *arguments])
        return capsys.readouterr().out.splitlines()

    return run


def test_each_chosen_case_gets_a_row_and_the_worst_comes_first(sweep):
    patterns = "^(?!family|weights).*/(python|chat)$", "^JSON schema/4", "^stop strings/1.*/[or]", "Q2_K|qwen3_moe"
    rows = [line[2:-2].split(" | ") for line in sweep(*patterns)[2:]]
    assert sorted(row[0] for row in rows) == sorted(sweep("--list", *patterns))
    worst = [max(float(cell[:-1]) for cell in row[1:3] if cell) for row in rows]
    assert worst == sorted(worst, reverse=True)


def test_the_summary_has_a_row_for_each_feature(sweep):
    rows = sweep("--summary", "^penalties/.*/python", "^batch file/4")[2:]
    assert [row.split(" | ")[0] for row in rows] == ["| penalties", "| batch file"]
    assert "x (4 lines)" in rows[1]
