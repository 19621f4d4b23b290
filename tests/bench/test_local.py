"""Contenders in processes of their own, on tiny models."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from tiny import save_tiny_model

from foredraft.bench.settings import parse_method
from foredraft.ops.rows import PAGE_SIZE


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"))


def test_shared_options_go_to_the_methods_that_can_use_them():
    shared = {"model": "m", "draft": "d", "draft_tokens": 3, "acceptance": "rejection", "threads": None}
    assert parse_method("plain", shared).options == {"model": "m"}
    assert parse_method("lookup", shared).options == {"model": "m", "draft_tokens": 3}
    chain = parse_method("chain, draft=e, draft-tokens=5, name=c5", shared)
    assert (chain.name, chain.method) == ("c5", "chain")
    assert chain.options == {"model": "m", "draft": "e", "draft_tokens": 5, "acceptance": "rejection"}


@pytest.mark.parametrize("on", [True, False])
@pytest.mark.parametrize("switch", ["cuda_graphs", "row_invariant"])
def test_a_gpus_switches_are_passed_on_whether_they_were_switched_on_or_off(switch, on):
    shared = {"model": "m", "overlap": False, "kv_cache_dtype": None, switch: on}
    assert parse_method("chain", shared).options == {"model": "m", switch: on}
    assert parse_method("plain,kv_cache_dtype=int8", shared).options["kv_cache_dtype"] == "int8"


def test_a_method_can_switch_a_shared_overlap_off():
    shared = {"model": "m", "overlap": True, "draft_threads": 1, "draft_device": "cpu"}
    assert parse_method("plain", shared).options == {"model": "m"}
    assert parse_method("chain", shared).options == shared
    assert parse_method("chain,overlap=False,draft_threads=2", shared).options == shared | {
        "overlap": False,
        "draft_threads": 2,
    }


def test_a_backlog_with_a_timeline(bench, model):
    methods = ["--method", "chain,name=../in turn", "--method", "minedraft"]
    options = ["--model", model, "--draft", model, "--draft-tokens", 2, "--threads", 2, "--draft-threads", 1]
    options += ["--concurrency", 8, "--max-batch", 4, "--max-tokens", 40, "--timeline"]
    in_turn, overlapped = rows = bench.summary(*methods, *options)["rows"]
    assert [(row["backlog"], row["same_text"]) for row in rows] == [(True, in_turn["replies"])] * 2
    assert in_turn["pace"]["overlapped"] == 0
    assert overlapped["pace"]["steps"] > in_turn["pace"]["steps"]

    def events(name):
        trace = json.loads((bench.folder / name).read_text())
        return {event["name"] for event in trace["traceEvents"] if event.get("cat") in ("draft", "verify")}

    assert events("timeline-1--in-turn.json") == {"draft A", "verify A"}
    assert events("timeline-2-minedraft.json") == {"draft A", "verify A", "draft B", "verify B"}
    (bench.folder / "timeline.png").unlink()
    assert "max(t,V)" in bench(*methods, *options).out  # from the saved spans
    assert (bench.folder / "timeline.png").read_bytes().startswith(b"\x89PNG")


def test_a_run_is_not_reported_for_weights_that_were_replaced(bench, tmp_path):
    options = ["--model", save_tiny_model(tmp_path / "model"), "--method", "plain", "--max-tokens", 2, "--limit", 1]
    bench(*options)
    save_tiny_model(tmp_path / "model", seed=1)
    assert "in which plain was different (weights was" in bench.error(*options)
    shutil.rmtree(tmp_path / "model")
    assert bench.summary(*options)["rows"]


def test_a_new_run_does_not_lose_the_guard_unasked(bench):
    assert "guard=0" in bench.error("--model", "absent", "--method", "smc,max_lag=4")


def test_methods_are_compared(bench, model, prompt_file):
    records = [record | {"system": "Fill a few cache pages. " * 4} for record in json.loads(prompt_file.read_text())]
    prompt_file.write_text(json.dumps([*records, "too long " * 999]))
    methods = ["--method", "plain", "--method", f"chain,draft={model},draft_tokens=2,name=self"]
    before = psutil.Process().children()
    options = ["--model", model, "--threads", 1, "--max-tokens", 13, "--concurrency", "1,3", "--repeats", 2]
    summary = bench.summary(*methods, *options, "--temperature", 0.7)
    assert psutil.Process().children() == before

    plain, chain, *_ = summary["rows"]
    assert [(row["same_text"], row["replies"]) for row in summary["rows"]] == [(8, 8)] * 4
    assert plain["tokens"] == chain["tokens"] > 8
    assert (plain["tokens_per_step"], plain["acceptance_by_position"]) == (1, [])
    assert chain["tokens_per_step"] > 2
    assert len(chain["acceptance_by_position"]) == 2
    assert chain["memory"]["peak"] > chain["memory"]["weights"] > plain["memory"]["weights"]
    assert summary["notes"][0].startswith("Skipped 'too long")

    # A repeat finds nothing cached, and a second turn finds its first.
    attempts = [case["attempts"]["plain"]["replies"][0] for case in bench.cases() if case["concurrency"] == 1]
    assert [[reply["cached_tokens"] > 0 for reply in turns] for turns in attempts] == [[0], [0, 1], [0]] * 2


@pytest.mark.slow_unless(where=["mine.py"])
@pytest.mark.parametrize("where", ["mine.py", "mine"])
def test_a_researchers_own_drafter_is_compared(bench, model, tmp_path, monkeypatch, where):
    shutil.copy(Path(__file__).parents[2] / "examples/pairs.py", tmp_path / "mine.py")
    monkeypatch.chdir(tmp_path)
    methods = ["--method", "plain", "--method", f"{where}:PairDrafter,draft_tokens=2,name=mine"]
    summary = bench.summary("--model", model, "--threads", 1, "--max-tokens", 60, *methods)
    plain, mine = summary["rows"]
    assert summary["contenders"]["mine"]["method"] == "PairDrafter"
    assert (plain["acceptance"], mine["same_text"]) == (None, mine["replies"])
    assert len(mine["acceptance_by_position"]) == 2


@pytest.mark.slow
def test_a_drafter_that_raises_is_marked_with_its_line(bench, model, tmp_path):
    (code := tmp_path / "broken.py").write_text(
        "from foredraft.drafters.base import Drafter\n"
        "class Broken(Drafter):\n    def propose(self, drafts, budget):\n        1 / 0\n"
    )
    methods = ["--method", "plain", "--method", f"{code}:Broken,draft_tokens=2,name=mine", "--method", "lookup"]
    shown = " ".join(bench("--model", model, "--threads", 1, "--max-tokens", 60, *methods).out.split())
    assert "mine (drafter failed)" in shown
    assert f"mine: The drafter failed, and its drafts are dropped: ZeroDivisionError at {code}:4" in shown
    assert re.search(r"lookup: steps that drafted each position: \d[\d ]*\. (It is|These cases cannot tell)", shown)


def test_first_turns_share_no_prefix_and_a_later_turn_reuses_its_own(bench, model, prompt_file):
    system, opening = "Fill a few cache pages. " * 4, "And these are its own. " * 4
    records = [{"system": system, "turns": [f"{number} {opening}", "Go on."]} for number in range(3)]
    prompt_file.write_text(json.dumps(records))
    bench("--model", model, "--method", "plain", "--threads", 1, "--max-tokens", 4, "--concurrency", 3)
    [case] = bench.cases()
    firsts, seconds = zip(*case["attempts"]["plain"]["replies"], strict=True)
    assert [reply["cached_tokens"] for reply in firsts] == [0, 0, 0]
    for first, second in zip(firsts, seconds, strict=True):
        assert second["cached_tokens"] > first["prompt_tokens"] - PAGE_SIZE


def test_methods_that_do_not_fit_together_are_refused(bench, model, monkeypatch):
    monkeypatch.setattr("foredraft.bench.local.available_bytes", lambda: 700e6)
    assert "2 need about 1.0 GB where 0.7 GB are free" in bench.error("--model", model)


def test_a_method_that_cannot_load_is_named_and_leaves_nothing(bench, model):
    before = psutil.Process().children()
    assert "error: odd: " in bench.error("--model", model, "--method", "plain,device=abacus,name=odd")
    assert psutil.Process().children() == before
    assert not any(bench.folder.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize(("ending", "status"), [("interrupt", 130), ("kill", -9), ("kill the worker", 1)])
def test_no_process_is_left_and_finished_cases_are_kept(bench, model, ending, status):
    options = ["--model", str(model), "--method", "plain", "--threads", "1", "--max-tokens", "20", "--repeats", "999"]
    command = [sys.executable, "-m", "foredraft", *bench.command, *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, process_group=0) as parent:
        assert any(line.startswith("case 2 ") for line in parent.stderr)
        [worker] = psutil.Process(parent.pid).children()
        if ending == "interrupt":
            os.killpg(parent.pid, signal.SIGINT)
        else:
            (parent if ending == "kill" else worker).kill()
        _, said = parent.communicate(timeout=60)  # The worker shares this pipe, which closes only as it exits.
    assert parent.returncode == status
    assert "Traceback" not in said
    assert ("ended with status -9" in said) == (ending == "kill the worker")
    assert bench.cases()[0]["prompts"] == [0]
